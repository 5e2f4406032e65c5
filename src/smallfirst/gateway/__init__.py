"""A cascade behind an OpenAI-compatible HTTP API."""

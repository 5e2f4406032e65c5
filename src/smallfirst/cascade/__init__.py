"""The runtime and its saved form."""

"""The plain types and the errors."""

"""The quality of an output."""

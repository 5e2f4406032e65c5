"""Curves, intervals and bounds on plain arrays."""

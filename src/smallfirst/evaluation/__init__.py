"""Comparisons and diagnostics."""

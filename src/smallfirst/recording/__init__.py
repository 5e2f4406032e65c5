"""Stored outputs."""

"""Flags in, tables out."""

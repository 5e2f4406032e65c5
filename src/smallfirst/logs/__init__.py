"""Logs of past calls. Each reader is one module, and a line in `formats.py`."""

"""The commands that work through many examples."""

"""Jobs over many examples."""

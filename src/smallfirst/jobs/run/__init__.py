"""`run`, and the jobs of a proxy: a line of output for each input."""

"""From text to numbers, for students and proxies: sentence encoders, their tuning, and n-grams."""

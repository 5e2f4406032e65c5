"""Encoders, pooling, heads and losses (Who Needs Decoders)."""

"""The transformers engine: any model that transformers loads, with entropies, runners-up and embeddings."""

from smallfirst.engines.transformers.engine import TransformersEngine

__all__ = ["TransformersEngine"]

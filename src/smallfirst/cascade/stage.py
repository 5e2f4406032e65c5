"""One model of a cascade, and when it defers."""

from dataclasses import dataclass

import numpy as np

from smallfirst.core.arrays import Floats, Mask
from smallfirst.core.prices import Prices
from smallfirst.core.signature import Signature
from smallfirst.rules.base import Rule


@dataclass(frozen=True)
class Threshold:
    """Of the outputs whose score equals it, the share `tie` defers, chosen by a hash of the input."""

    score: float
    tie: float = 0.0

    def defers(self, scores: Floats, ties: Floats) -> Mask:
        return np.asarray((scores < self.score) | ((scores == self.score) & (ties < self.tie)))


@dataclass(frozen=True)
class Stage:
    """The last stage has no rule. A model whose outputs were imported has no signature."""

    model: str
    signature: Signature | None = None
    prices: Prices | None = None
    rule: Rule | None = None
    threshold: Threshold | None = None

"""One model of a cascade, and when it defers."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from smallfirst.core.arrays import Floats, Mask
from smallfirst.core.prices import Prices
from smallfirst.core.signature import Signature
from smallfirst.rules.base import Rule
from smallfirst.rules.router import RouteOnly, Router


@dataclass(frozen=True)
class Threshold:
    """Of the outputs whose score equals it, the share `tie` defers, chosen by a hash of the input."""

    score: float
    tie: float = 0.0

    def defers(self, scores: Floats, ties: Floats) -> Mask:
        return np.asarray((scores < self.score) | ((scores == self.score) & (ties < self.tie)))


@dataclass(frozen=True)
class Skip:
    """An input that the router scores below the threshold goes on to the next stage unanswered."""

    router: Router
    threshold: Threshold


@dataclass(frozen=True)
class Stage:
    """The last stage has no rule. A model whose outputs were imported has no signature."""

    model: str
    signature: Signature | None = None
    prices: Prices | None = None
    rule: Rule | None = None
    threshold: Threshold | None = None
    skip: Skip | None = None

    def to_dict(self) -> dict[str, Any]:
        """A pure router's threshold is its proxy's."""
        cut = self.skip.threshold if self.skip and isinstance(self.rule, RouteOnly) else self.threshold
        found: dict[str, Any] = {"model": self.model, "rule": self.rule and self.rule.name}
        found |= {"threshold": cut and cut.score, "tie": cut.tie if cut else 0.0}
        if skip := self.skip:
            found["skip"] = {"target": skip.router.target, "threshold": skip.threshold.score, "tie": skip.threshold.tie}
        return found

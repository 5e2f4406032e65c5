"""What every metric offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from smallfirst.core.arrays import Floats

References = Sequence[str]


class Metric(ABC):
    """Scores texts against references, on a declared range."""

    worst = 0.0
    best = 1.0
    reads_inputs = False
    reads_fields = False  # and so is given tool calls too
    rewards_equality = True  # an output that equals its reference gets the best value, unasked

    @abstractmethod
    def score(self, texts: Sequence[str], references: Sequence[References]) -> list[float]:
        """The metric's own value for each text."""

    def given(self, inputs: Sequence[str], texts: Sequence[str], references: Sequence[References]) -> list[float]:
        """The same, knowing each text's input. NaN is a value that could not be had."""
        return self.score(texts, references)

    def weights(self, references: Sequence[References]) -> list[float | None]:
        """Each example's weight in the metric's mean over a corpus, where they are not equal."""
        return [None] * len(references)

    def quality(self, values: Sequence[float]) -> Floats:
        """Values mapped to [0, 1], which the promise's bound relies on."""
        return np.clip((np.asarray(values, dtype=np.float64) - self.worst) / (self.best - self.worst), 0, 1)


class PairMetric(Metric):
    """Compares a text with one reference at a time, and takes the best."""

    @abstractmethod
    def pair(self, text: str, reference: str) -> float: ...

    def score(self, texts: Sequence[str], references: Sequence[References]) -> list[float]:
        best = max if self.best > self.worst else min
        return [best(self.pair(text, one) for one in several) for text, several in zip(texts, references, strict=True)]

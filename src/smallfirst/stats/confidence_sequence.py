"""An interval for a mean in [0, 1] that holds at every moment at once, however often it is read.

For each candidate mean, gamblers with fixed stakes bet that the true one is higher, and others that it is lower. At
the true mean, either side's average wealth is a martingale, so by Ville's inequality it ever reaches 2/alpha with
probability at most alpha/2. The interval is the candidates against which neither side is that rich.
"""

import math

import numpy as np
from scipy.special import logsumexp

from smallfirst.core.arrays import Floats

MEANS = np.linspace(0, 1, 2001)
STAKES = np.array([0.003, 0.01, 0.03, 0.08, 0.2, 0.4, 0.7, 0.9])[:, None]  # shares of the most that cannot ruin


class ConfidenceSequence:
    def __init__(self, confidence: float) -> None:
        self.confidence, self.size, self._sum = confidence, 0, 0.0
        self._wealth = np.zeros((2, len(STAKES), len(MEANS)))  # logs, of those who bet on higher and on lower
        self._leverage = np.stack([1 / np.maximum(MEANS, 1e-9), -1 / np.maximum(1 - MEANS, 1e-9)])[:, None]

    def add(self, value: float) -> None:
        self._wealth = self._wealth + self._gain(value)
        self.size, self._sum = self.size + 1, self._sum + value

    def add_sum(self, size: int, total: float) -> None:
        """Values of which only the sum is known. Taking them for ones and zeros can only widen the interval."""
        self._wealth = self._wealth + total * self._gain(1) + (size - total) * self._gain(0)
        self.size, self._sum = self.size + size, self._sum + total

    def _gain(self, value: float) -> Floats:
        return np.asarray(np.log1p(STAKES * self._leverage * (value - MEANS)))

    @property
    def mean(self) -> float | None:
        return self._sum / self.size if self.size else None

    @property
    def interval(self) -> tuple[float, float]:
        """Each end is the nearest candidate that is ruled out, so the grid only widens it."""
        too_low, too_high = logsumexp(self._wealth, axis=1) >= math.log(2 * len(STAKES) / (1 - self.confidence))
        return float(MEANS[too_low].max(initial=0)), float(MEANS[too_high].min(initial=1))

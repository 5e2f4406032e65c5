"""A test by betting that the mean of a bounded quantity is above zero, which may be looked at after every draw.

It is valid for the reason that `betting_test` gives. Its stakes aim at the fastest growth, and not at a given size.
"""

import math
from collections.abc import Iterable

MAX_STAKE = 0.9
PRIOR_DRAWS = 100  # that the hoped-for mean and square count as
HOPELESS = 2  # standard errors


class SequentialTest:
    """Draws are at least -1. `mean` and `square` are what they are hoped to have, from other draws."""

    def __init__(self, alpha: float, mean: float, square: float) -> None:
        self.draws = 0
        self.passed = False
        self._to_go = -math.log(alpha)
        self._sum = PRIOR_DRAWS * mean
        self._squares = PRIOR_DRAWS * square

    def add(self, values: Iterable[float]) -> None:
        for value in values:
            # Kelly's stake, for small gains and rare losses of 1.
            stake = min(self._sum / (self._squares + self._sum), MAX_STAKE) if self._sum > 0 else 0.0
            self._to_go -= math.log1p(stake * value)
            self.passed |= self._to_go <= 0
            self.draws += 1
            self._sum += value
            self._squares += value * value

    def can_pass_within(self, draws: int) -> bool:
        """Whether so many more would do, if the mean were as high as it may well be."""
        size = self.draws + PRIOR_DRAWS
        square = self._squares / size
        mean = self._sum / size + HOPELESS * math.sqrt(square / size)
        return mean > 0 and draws * mean**2 / (2 * square) >= self._to_go

"""What keeping an answer loses, with less noise than the learning rows' own results have.

A line ends at its first failure, so one candidate that was lucky on the learning rows can cost all that stand behind
it. A smooth estimate has little such luck. It only orders the line, so a poor one cannot break the promise.
"""

from dataclasses import dataclass

import numpy as np

from smallfirst.core.arrays import Floats

ROWS_FOR_HALF = 1000  # with this many, the rows' own results count as much as the smooth estimate


@dataclass(frozen=True)
class Losses:
    """Each row's loss against the baseline."""

    observed: Floats
    expected: Floats
    square: Floats  # expected

    @classmethod
    def of(cls, observed: Floats, risk: Floats | None = None) -> "Losses":
        """The models differ in proportion to the risk, and a steady share of those differences is lost."""
        size = np.abs(observed)
        if not size.any():
            return cls(observed, observed, observed)
        typical = size[size > 0].mean()
        lost_share = (observed.sum() + typical) / (size.sum() + 2 * typical)
        relative = size / size.mean() if risk is None else risk / risk.mean()
        smooth = lost_share * size.mean() * relative
        if risk is not None:
            smooth = smooth + _clear_trend(risk, observed - smooth)
        trust = len(observed) / (len(observed) + ROWS_FOR_HALF)
        square = np.mean(observed**2) * relative
        return cls(observed, trust * observed + (1 - trust) * smooth, trust * observed**2 + (1 - trust) * square)

    @property
    def stacked(self) -> Floats:
        return np.stack([self.observed, self.expected, self.square])


def _clear_trend(risk: Floats, residual: Floats) -> Floats:
    """The residual's line on the risk, shrunk to nothing unless it is two standard errors from flat."""
    centred = risk - risk.mean()
    products = centred * residual
    if products.sum() ** 2 <= 4 * (products @ products):
        return np.zeros(len(risk))
    shrinkage = 1 - 4 * (products @ products) / products.sum() ** 2
    return np.asarray(shrinkage * products.sum() / (centred @ centred) * centred)

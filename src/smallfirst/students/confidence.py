"""From a score for each class to an answer, its margin, and the chance that it is right."""

from typing import Self

import numpy as np
from pydantic import Field
from scipy.special import expit, log_expit

from smallfirst.core.arrays import Floats, Ints, Mask
from smallfirst.core.files import Stored

DECIMALS = 6  # far above float64's rounding, which differs from one size of batch to another


def best_and_margin(scores: Floats) -> tuple[Ints, Floats]:
    """The best label, and its lead over the next class. The last class is the rare answers, and is never chosen."""
    rounded = np.round(scores.astype(np.float64), DECIMALS)
    rows = np.arange(len(rounded))
    best = rounded[:, :-1].argmax(axis=1)
    top = rounded[rows, best]
    rounded[rows, best] = -np.inf
    return best, top - rounded.max(axis=1)


class Calibration(Stored):
    """Platt scaling of the margin."""

    slope: float = Field(ge=0, allow_inf_nan=False)
    intercept: float = Field(allow_inf_nan=False)

    @classmethod
    def fit(cls, margins: Floats, right: Mask) -> Self:
        from scipy.optimize import minimize

        # Platt's targets stop short of 0 and 1, so that a few rows without an error do not claim certainty.
        hits = int(right.sum())
        targets = np.where(right, (hits + 1) / (hits + 2), 1 / (len(right) - hits + 2))

        def loss(parameters: Floats) -> float:
            logits = parameters[0] * margins + parameters[1]
            return float(-(targets @ log_expit(logits) + (1 - targets) @ log_expit(-logits)))

        slope, intercept = minimize(loss, np.array([1.0, 0.0]), bounds=[(0, None), (None, None)]).x
        return cls(slope=slope, intercept=intercept)

    def probability(self, margins: Floats) -> Floats:
        return np.asarray(expit(self.slope * margins + self.intercept))

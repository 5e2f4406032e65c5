"""From a rule's score to the chance that the answer which it kept is right."""

from typing import Self

import numpy as np
from scipy.special import expit, ndtri

from smallfirst.core.arrays import Floats
from smallfirst.core.files import Stored
from smallfirst.stats.curves import midranks
from smallfirst.stats.logistic import logistic

MIN_ROWS = 30
KNOTS = 17
PRECISION = np.array([0.1, 1.0, 1.0])  # of the intercept, the slope and the bend: enough that no answer is ever certain


class Calibration(Stored):
    """A curve through these points."""

    scores: tuple[float, ...]
    probabilities: tuple[float, ...]

    @classmethod
    def fit(cls, scores: Floats, quality: Floats) -> Self | None:
        """Platt's scaling of the scores' normal ranks, since each rule has a scale of its own.

        The curve may bend, since the surest answers are often wrong about as often as the fairly sure ones.
        """
        from scipy.optimize import isotonic_regression  # slow to import, and running a cascade does not need it

        if len(scores) < MIN_ROWS:
            return None
        ranks = ndtri(midranks(scores).clip(0.005, 0.995))
        features = np.c_[np.ones(len(scores)), ranks, ranks.clip(max=0)]
        fitted = expit(features @ logistic(features, quality, np.zeros(3), PRECISION))
        knots = np.unique(np.quantile(scores, np.linspace(0, 1, KNOTS), method="nearest"))
        order = np.argsort(scores)
        rising = isotonic_regression(fitted[order]).x
        return cls(scores=knots.tolist(), probabilities=np.interp(knots, scores[order], rising).tolist())

    def at(self, scores: Floats) -> Floats:
        return np.asarray(np.interp(scores, self.scores, self.probabilities).round(4))

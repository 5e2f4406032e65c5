"""From a score to the chance that an answer is right, by Platt's scaling."""

from typing import Self

import numpy as np
from pydantic import FiniteFloat
from scipy.special import expit, ndtri

from smallfirst.core.arrays import Floats
from smallfirst.core.files import Stored
from smallfirst.stats.deferral_curves import midranks
from smallfirst.stats.logistic import logistic

KNOTS = 17
ENDS = np.array([-16.0, 16.0])  # of a straight line, beyond any margin and any log-odds
WEAK = (1e-6, 1e-6)
OF_RANKS = (0.1, 1.0, 1.0)  # the intercept's precision, the slope's and the bend's


class Calibration(Stored):
    """The log-odds lie on a line through these points, which never falls."""

    scores: tuple[FiniteFloat, ...]
    log_odds: tuple[FiniteFloat, ...]

    @classmethod
    def fit(cls, scores: Floats, right: Floats, slope: float = 0.0, precision: tuple[float, ...] = WEAK) -> Self:
        """A straight line, drawn toward no intercept and this `slope`."""
        intercept, fitted = _weights(np.c_[np.ones(len(scores)), scores], right, (0.0, slope), precision)
        level = intercept + min(fitted, 0) * (scores.mean() if len(scores) else 0)
        return cls(scores=ENDS.tolist(), log_odds=(level + max(fitted, 0) * ENDS).tolist())

    @classmethod
    def fit_ranks(cls, scores: Floats, right: Floats) -> Self:
        """For scores on any scale. It may bend, as the surest answers often err as much as the fairly sure ones."""
        from scipy.optimize import isotonic_regression  # slow to import, and running a cascade does not need it

        ranks = ndtri(midranks(scores).clip(0.005, 0.995))
        features = np.c_[np.ones(len(scores)), ranks, ranks.clip(max=0)]
        order = np.argsort(scores)
        rising = isotonic_regression((features @ _weights(features, right, (0.0, 0.0, 0.0), OF_RANKS))[order]).x
        knots = np.unique(np.quantile(scores, np.linspace(0, 1, KNOTS), method="nearest"))
        return cls(scores=knots.tolist(), log_odds=np.interp(knots, scores[order], rising).tolist())

    def probability(self, scores: Floats) -> Floats:
        return np.asarray(expit(np.interp(scores, self.scores, self.log_odds)))


def _weights(features: Floats, right: Floats, prior: tuple[float, ...], precision: tuple[float, ...]) -> Floats:
    if precision == WEAK:  # Platt's targets then keep a few rows without an error from claiming certainty
        hits = right.sum()
        right = right * (hits + 1) / (hits + 2) + (1 - right) / (len(right) - hits + 2)
    return logistic(features, right, np.array(prior), np.array(precision))

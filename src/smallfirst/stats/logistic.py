"""Logistic regression drawn toward given weights."""

import numpy as np
from scipy.special import expit

from smallfirst.core.arrays import Floats

MAX_STEPS = 100
LONGEST_STEP = 1.0  # Newton's method overshoots where the data nearly separate
TOLERANCE = 1e-4


def logistic(features: Floats, targets: Floats, prior: Floats, precision: Floats) -> Floats:
    """The most probable weights under independent normal priors. The targets lie in [0, 1]."""
    weights = prior.copy()
    for _ in range(MAX_STEPS):
        predicted = expit(features @ weights)
        gradient = features.T @ (targets - predicted) - precision * (weights - prior)
        curvature = (features.T * (predicted * (1 - predicted))) @ features + np.diag(precision)
        step = np.linalg.solve(curvature, gradient)
        length = np.abs(step).max()
        weights += step / max(length / LONGEST_STEP, 1)
        if length < TOLERANCE:
            break
    return weights

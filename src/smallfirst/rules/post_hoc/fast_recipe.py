"""The default training of post-hoc rules: a random hidden layer, and a penalised output layer over it.

The problem is convex, so there is no learning rate or epoch count to get wrong, and it needs no torch.
"""

import warnings

import numpy as np

from smallfirst.core.arrays import Floats
from smallfirst.rules.output_features import spread
from smallfirst.rules.post_hoc.network import TrainingSet, Weights
from smallfirst.stats.ridge import ridge

HIDDEN = 64
# The inverse of the penalty, for blocks of features that each have unit variance in all.
LOOSENESS = (0.03, 0.3, 3.0)
MAX_STEPS = 60


def train(features: Floats, own: int, problem: TrainingSet) -> Weights:
    """`features` are standardised. The first `own` come from log-probs, and the rest are embeddings."""
    random = np.random.default_rng(problem.seed)
    w0, b0 = random.normal(size=(own, HIDDEN)) / np.sqrt(own), random.normal(size=HIDDEN) / 2
    hidden = np.maximum(features[:, :own] @ w0 + b0, 0)
    embedded = features.shape[1] - own
    # Each block gets one share of the penalty, so that hundreds of dimensions do not drown 22 features.
    scale = np.r_[HIDDEN**-0.5 / spread(hidden), np.full(own, own**-0.5), np.full(embedded, max(embedded, 1) ** -0.5)]
    design = np.hstack([hidden, features], dtype=np.float32)
    design *= scale.astype(np.float32)
    solved, intercept = _logistic(design, problem) if problem.binary else _squared(design, problem)
    solved = solved * scale
    return {"w0": w0, "b0": b0, "w1": solved[:HIDDEN, None], "b1": np.array([intercept]), "linear": solved[HIDDEN:]}


def _squared(design: Floats, problem: TrainingSet) -> tuple[Floats, float]:
    fitted = ridge(design, problem.targets.astype(np.float32))
    return fitted.weights, fitted.intercept


def _logistic(design: Floats, problem: TrainingSet) -> tuple[Floats, float]:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    if np.ptp(problem.targets) == 0:
        return np.zeros(design.shape[1]), 0.0
    model = LogisticRegression(C=LOOSENESS[0], warm_start=True, max_iter=MAX_STEPS, tol=1e-3)
    learn, held = design[~problem.validation], design[problem.validation]
    targets = problem.targets[~problem.validation]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        if len(held) and np.ptp(targets):
            losses = [
                problem.loss(model.set_params(C=c).fit(learn, targets).decision_function(held)) for c in LOOSENESS
            ]
            model.set_params(C=LOOSENESS[int(np.argmin(losses))])
        model.fit(design, problem.targets)
    return model.coef_[0], float(model.intercept_[0])

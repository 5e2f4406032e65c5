"""Ridge regression whose penalty is the one under which the data are most likely."""

from dataclasses import dataclass

import numpy as np
import scipy.linalg

from smallfirst.core.arrays import Floats

PENALTIES = np.logspace(-1, 7, 33)


@dataclass(frozen=True)
class Ridge:
    weights: Floats
    intercept: float
    evidence: float  # log-likelihood gained over predicting the mean


def ridge(features: Floats, targets: Floats, caution: float = 0.0) -> Ridge:
    """Takes the largest penalty whose log marginal likelihood is within `caution` of the best."""
    centre, mean = features.mean(axis=0), float(targets.mean())
    x, y = features - centre, targets - mean
    total = float(y @ y)
    if total < 1e-12 or not x.shape[1]:
        return Ridge(np.zeros(x.shape[1]), mean, 0.0)
    wide = x.shape[1] > len(x)
    spectrum, basis = scipy.linalg.eigh(x @ x.T if wide else x.T @ x, driver="evd")  # unlike NumPy's, keeps float32
    spectrum = np.maximum(spectrum, 0)
    projected = basis.T @ (y if wide else x.T @ y)
    shrunk = spectrum + PENALTIES[:, None]
    explained = (projected**2 * (spectrum if wide else 1) / shrunk).sum(axis=1)
    left = np.maximum(1 - explained / total, 1e-12)
    evidence = -0.5 * (len(y) - 1) * np.log(left) - 0.5 * np.log(shrunk / PENALTIES[:, None]).sum(axis=1)
    chosen = int(np.flatnonzero(evidence >= evidence.max() - caution)[-1])
    solved = basis @ (projected / shrunk[chosen])
    weights = x.T @ solved if wide else solved
    return Ridge(weights, mean - float(centre @ weights), float(evidence[chosen]))

"""Kernel ridge regression on one-hot classes, with exact out-of-fold scores, and the choice of its settings."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.linalg

from smallfirst.core.arrays import Floats, Ints, Mask
from smallfirst.students.kernel import Kernel, sharpness_for
from smallfirst.students.predictions import best_and_margin
from smallfirst.students.student_features import Features

NGRAM_SHARES = (0.0, 0.25, 0.5, 0.8)
PENALTIES = (0.1, 0.3, 1.0)
MAX_ROWS = 2000  # each trial takes their cube


@dataclass(frozen=True)
class KernelRidge:
    weights: Floats  # for each row and class
    out_of_fold: Floats  # each row's scores from a fit to the rows of all other groups


def kernel_ridge(matrix: Floats, targets: Floats, groups: Ints, penalty: float) -> KernelRidge:
    """Overwrites the kernel `matrix`.

    With A the inverse of the penalised matrix, leaving out the rows g changes their residuals to inv(A[g, g]) @
    weights[g]: Rasmussen and Williams, Gaussian Processes for Machine Learning, section 5.4.2, for a block of rows.
    """
    matrix[np.diag_indices_from(matrix)] += penalty
    # The transpose is the same matrix in LAPACK's order, which spares a copy.
    factor = scipy.linalg.cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False)
    weights = scipy.linalg.cho_solve((factor, True), targets, check_finite=False)
    invert_triangle = scipy.linalg.get_lapack_funcs("trtri", (factor,))
    root, _ = invert_triangle(factor, lower=True, overwrite_c=True)  # A is root.T @ root
    residuals = weights / np.einsum("ij,ij->j", root, root)[:, None]
    for rows in _groups_of_several(groups):
        columns = root[:, rows].astype(np.float64)
        residuals[rows] = np.linalg.solve(columns.T @ columns, weights[rows])
    return KernelRidge(np.ascontiguousarray(weights), targets - residuals)


def _groups_of_several(groups: Ints) -> list[Ints]:
    order = np.argsort(groups, kind="stable")
    members = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
    return [rows for rows in members if len(rows) > 1]


def one_hot(classes: Ints, count: int) -> Floats:
    return np.asarray(classes[:, None] == np.arange(count), dtype=np.float32)


def choose_settings(
    features: Features, targets: Floats, loss: Callable[[Floats, Floats], float], groups: Ints, honest: Mask, seed: int
) -> tuple[Kernel, float]:
    """By the out-of-fold scores of the `honest` rows, which are those that the encoder was not tuned on."""
    shuffled = np.random.default_rng(seed).permutation(len(features))
    honest_first = shuffled[np.argsort(~honest[shuffled], kind="stable")]
    # Where the encoder was tuned, half of the sample is left for the rows that it was tuned on, as in the full fit.
    honest_count = min(int(honest.sum()), MAX_ROWS if honest.mean() > 0.5 else MAX_ROWS // 2)
    rows = np.concatenate([honest_first[:honest_count], honest_first[honest.sum() :]])[:MAX_ROWS]
    sample = features.take(rows)
    targets = targets[rows]
    sharpness = sharpness_for(features)
    trials = []
    for share in (1.0,) if features.vectors is None else NGRAM_SHARES:
        kernel = Kernel(sharpness=sharpness, ngram_share=share)
        matrix = kernel.matrix(sample)
        for penalty in PENALTIES:
            scores = kernel_ridge(matrix.copy(), targets, groups[rows], penalty).out_of_fold
            trials.append((loss(scores[:honest_count], targets[:honest_count]), kernel, penalty))
    _, kernel, penalty = min(trials, key=lambda trial: trial[0])
    return kernel, penalty


def mean_loss(scores: Floats, targets: Floats) -> float:
    """The share of all rows that a cascade gets wrong, as a mean over every share that it might defer."""
    best, margins = best_and_margin(scores)
    wrong = (best != targets.argmax(axis=1))[np.argsort(-margins, kind="stable")]
    return float(wrong.cumsum().mean() / len(wrong))

"""Kernel ridge regression on one-hot classes, with exact out-of-fold scores at no further fit."""

from dataclasses import dataclass

import numpy as np
import scipy.linalg

from smallfirst.core.arrays import Floats, Ints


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

"""A test by betting that the mean of a bounded quantity is above zero.

A gambler stakes a share of their wealth on each row in turn, knowing only the rows before it. If the mean is not
above zero, the wealth is a non-negative supermartingale, so by Ville's inequality it reaches 1/alpha with
probability at most alpha. That holds for any stakes. Ours are sized to reach 1/alpha in the rows that are left.
"""

import math
from statistics import NormalDist

import numpy as np

from smallfirst.core.arrays import Floats, Mask

MAX_STAKE = 0.9
BOLDNESS = 0.85  # of the stake that would just reach the goal; less leaves room to recover from a loss
PRIOR_SQUARE = 1.0  # one worst loss, counted in the running second moment before any row
MAX_ROUNDS = 200  # stakes are resized this often at most
POWER = 0.8


def above_zero(values: Floats, alpha: float) -> Mask:
    """One verdict for each row of `values`, whose entries are independent draws of at least -1."""
    tests, size = values.shape
    goal = -math.log(alpha)
    wealth, squares = np.zeros(tests), np.full(tests, PRIOR_SQUARE)
    step = math.ceil(size / MAX_ROUNDS) or 1
    for done in range(0, size, step):
        # Whoever has reached the goal stakes nothing more.
        to_go = np.maximum(goal - wealth, 0)
        stake = np.minimum(BOLDNESS * np.sqrt(2 * to_go * (done + 1) / ((size - done) * squares)), MAX_STAKE)
        block = values[:, done : done + step]
        wealth += np.log1p(stake[:, None] * block).sum(axis=1)
        squares += (block * block).sum(axis=1)
    return wealth >= goal


def rows_to_pass(mean: float, variance: float, alpha: float, power: float = POWER) -> float:
    """About how many draws let a quantity with this mean and variance pass: by default, about three times in four."""
    if mean <= 0:
        return math.inf
    normal = NormalDist()
    by_spread = (max(normal.inv_cdf(1 - alpha), 0) + normal.inv_cdf(power)) ** 2 * variance / mean**2
    # Even a quantity that never loses needs time to grow the wealth.
    return by_spread + -math.log(alpha) / math.log1p(MAX_STAKE * mean)

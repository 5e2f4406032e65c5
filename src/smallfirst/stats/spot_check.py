"""Bounding the errors that a spot check leaves among the rows that it passes.

Rows stand in a fixed order, and each is checked with the same probability. They pass up to the first checked error
that is one too many. Whichever rows are wrong, each error is checked by its own toss of the coin, so the number of
checked errors before the first unchecked one that is too many has a negative binomial distribution.
"""

import numpy as np
from scipy.stats import nbinom

from smallfirst.core.arrays import Ints


def errors_to_find(budget: int, rate: float, alpha: float) -> int:
    """Stop at this many checked errors. Over `budget` unchecked ones then pass with probability `alpha` at most."""
    stop = int(nbinom.ppf(alpha, budget + 1, 1 - rate))
    return stop + 1 if nbinom.cdf(stop, budget + 1, 1 - rate) <= alpha else stop


def passing(checked_errors: Ints, stop: int) -> int:
    """How many rows pass, given each one's checked errors."""
    return int(np.searchsorted(np.cumsum(checked_errors), stop))

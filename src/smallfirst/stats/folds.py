"""Cutting rows into parts without parting the rows of a group."""

import numpy as np

from smallfirst.core.arrays import Floats, Ints, Mask


def _places(groups: Ints, seed: int) -> Floats:
    """Where the middle of each row's group falls, in (0, 1), once the groups are shuffled."""
    _, members, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order = np.random.default_rng(seed).permutation(len(sizes))
    middles = np.empty(len(sizes))
    middles[order] = sizes[order].cumsum() - sizes[order] / 2
    return np.asarray(middles[members] / len(groups))


def folds(groups: Ints, number: int, seed: int) -> list[Mask]:
    """Up to `number` parts of about equal size. None is empty."""
    fold = (_places(groups, seed) * number).astype(np.int64)
    return [fold == index for index in np.unique(fold)]


def portion(groups: Ints, share: float, seed: int) -> Mask:
    """About `share` of the rows. Given two groups, neither side is empty."""
    places = _places(groups, seed)
    return np.asarray(((places < share) | (places == places.min())) & (places < places.max()))


def joined(first: Ints, second: Ints) -> Ints:
    """Groups in which rows that share either label stay together."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    offset = int(first.max()) + 1
    size = offset + int(second.max()) + 1
    links = coo_array((np.ones(len(first), dtype=bool), (first, second + offset)), shape=(size, size))
    return np.asarray(connected_components(links, directed=False)[1][first])

"""Cutting rows into parts without parting the rows of a group."""

import numpy as np

from smallfirst.core.arrays import Floats, Ints, Mask

CHAIN_SHARE = 0.1  # of the rows
CHAIN_GROUPS = 5  # fewer may be versions of one document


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


def joined(inputs: Ints, groups: Ints) -> Ints:
    """Labels under which the rows that share an input or a group stay together.

    A stock phrase would chain most groups into one, which leaves nothing to cut or to resample. In such a chain the
    groups stay apart, and each input that several of them hold is set apart from them all.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    offset = int(inputs.max()) + 1
    size = offset + int(groups.max()) + 1
    links = coo_array((np.ones(len(inputs), dtype=bool), (inputs, groups + offset)), shape=(size, size))
    labels = connected_components(links, directed=False)[1][inputs]
    chained = (np.bincount(labels)[labels] > CHAIN_SHARE * len(labels)) & (_spread(labels, groups) >= CHAIN_GROUPS)
    apart = size + np.where(_spread(inputs, groups) > 1, inputs, groups + offset)
    return np.asarray(np.where(chained, apart, labels))


def _spread(labels: Ints, groups: Ints) -> Ints:
    """In how many groups each row's label occurs."""
    width = int(groups.max()) + 1
    return np.asarray(np.bincount(np.unique(labels.astype(np.int64) * width + groups) // width)[labels])

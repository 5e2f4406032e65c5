"""Bootstrap intervals for areas under deferral curves."""

from collections.abc import Sequence

import numpy as np

from smallfirst.core.arrays import Floats, Ints
from smallfirst.stats.deferral_curves import segments

CELLS = 500_000  # resamples times rows held at once


def resampled_areas(rankings: Sequence[Floats], small: Floats, large: Floats, groups: Ints, seed: int) -> Floats:
    """AUC-DF for each ranking in each resample. All rankings share the resamples, so differences are paired.

    Whole groups are drawn, because their rows are not independent.
    """
    resamples = 1000 if len(small) <= 20_000 else 200
    random = np.random.default_rng(seed)
    _, members = np.unique(groups, return_inverse=True)
    units = int(members.max()) + 1
    cuts = [segments(scores) for scores in rankings]
    gain = large - small
    areas = np.empty((len(rankings), resamples))
    step = max(1, CELLS // len(small))
    for first in range(0, resamples, step):
        draws = random.integers(units, size=(min(step, resamples - first), units))
        weights = np.stack([np.bincount(draw, minlength=units) for draw in draws])[:, members].astype(np.float64)
        weights /= weights.sum(axis=1, keepdims=True)
        floor, gains = weights @ small, weights * gain
        for index, (order, starts) in enumerate(cuts):
            widths, rises = weights.take(order, axis=1), gains.take(order, axis=1)
            if len(starts) < len(order):
                widths, rises = np.add.reduceat(widths, starts, axis=1), np.add.reduceat(rises, starts, axis=1)
            # A segment's rise counts from its middle to the right edge.
            remaining = 1 - widths.cumsum(axis=1) + widths / 2
            areas[index, first : first + len(draws)] = floor + np.einsum("ij,ij->i", rises, remaining)
    return areas


def interval(resampled: Floats) -> tuple[float, float]:
    """The central 95%."""
    low, high = np.quantile(resampled, [0.025, 0.975])
    return float(low), float(high)

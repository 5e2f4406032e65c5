"""The promise: candidates are lined up from safest to cheapest, and tested in that order until one fails.

A wrong promise needs the first candidate that breaks it to pass its test, which has probability at most
1 - confidence. So the whole line needs no correction for its length, provided that the test rows did not order it.
"""

import math
from collections.abc import Sequence

import numpy as np

from smallfirst.cascade.replayed import Replayed
from smallfirst.cascade.target import Target
from smallfirst.core.arrays import Floats
from smallfirst.fitting.chain import Chain, Gate
from smallfirst.fitting.search import Trials, frontier
from smallfirst.recording.replay import Replay
from smallfirst.stats.betting import above_zero, rows_to_pass

MIN_SAVING = 0.02  # less is within the noise of measured costs
WORTH_MORE_ROWS = 0.05  # a saving
MAX_ROWS_NEEDED = 1_000_000
CELLS = 2_000_000  # candidates times rows tested at once
UNSEEN_LOSSES = 1.0  # the variance is raised by this many total losses, which few rows may happen to lack
STAGE_PENALTY = 0.3  # in standard errors: a longer chain has had more chances to look good by luck


def _alpha(target: Target) -> float:
    assert target.confidence is not None
    return 1 - target.confidence


def _worst_loss(target: Target) -> float:
    return target.factor - target.allowance


def _moments(trials: Trials, replay: Replay, target: Target) -> tuple[Floats, Floats]:
    """The mean and variance of each trial's margin over the promise, in units of the worst loss."""
    large, factor = replay.quality[-1], target.factor
    mean = trials.quality - factor * large.mean()
    variance = trials.square - 2 * factor * trials.product + factor**2 * np.mean(large**2) - mean**2
    return (mean + target.allowance) / _worst_loss(target), np.maximum(variance, 0) / _worst_loss(target) ** 2


def line_up(trials: Trials, learning: Replay, target: Target) -> list[Chain]:
    """By standardised margin, which is what decides a test, leaving out whatever a safer candidate undercuts."""
    mean, variance = _moments(trials, learning, target)
    spread = np.sqrt(variance + UNSEEN_LOSSES * _typical_loss(learning) ** 2 / len(learning))
    thresholds = np.array([chain.thresholds for chain in trials.chains])
    safety = mean / spread * math.sqrt(len(learning)) - STAGE_PENALTY * np.maximum(thresholds - 1, 0)
    cheaper = np.flatnonzero(trials.cost < (1 - MIN_SAVING) * learning.cost[-1].mean())
    return [trials.chains[index] for index in cheaper[frontier(safety[cheaper], trials.cost[cheaper])]]


def every_cut(gates: Sequence[Gate], large: Chain) -> list[Chain]:
    """The line for a fixed rule on two models.

    A test's result changes only where a threshold passes a row, so this equals testing every possible threshold in
    turn, and the rows have chosen nothing.
    """
    return [*(Chain(0, gate, cut, large) for gate in gates for cut in gate.ladder.cuts[::-1].tolist()), Chain(0)]


def _typical_loss(replay: Replay) -> float:
    differences = np.abs(replay.quality[:-1] - replay.quality[-1])
    return float(differences[differences > 0].mean()) if differences.any() else 1.0


def cheapest_that_passes(line: Sequence[Chain], source: Replayed, target: Target, seed: int) -> Chain | None:
    replay = source.replay
    sizes = np.bincount(replay.clusters)
    # The file's order may follow topic or difficulty, and the bound needs a random one.
    shuffled = np.random.default_rng(seed).permutation(len(sizes))
    best, lowest = None, (1 - MIN_SAVING) * replay.cost[-1].mean()
    step = max(1, min(CELLS // len(replay), 256))
    for first in range(0, len(line), step):
        chains = line[first : first + step]
        draws, costs = [], []
        for chain in chains:
            outcome = source.outcome(chain.stages(replay))
            margins = (outcome.quality - target.factor * replay.quality[-1] + target.allowance) / _worst_loss(target)
            draws.append(np.bincount(replay.clusters, margins)[shuffled] / sizes.max())
            costs.append(outcome.decisions.cost.mean())
        for chain, cost, passed in zip(chains, costs, above_zero(np.stack(draws), _alpha(target)), strict=True):
            if not passed:
                return best
            if cost <= lowest:
                best, lowest = chain, cost
    return best


def rows_without_losses(replay: Replay, target: Target, large_quality: float) -> float:
    """The rows that it takes to certify a cascade which never loses anything."""
    margin = ((1 - target.factor) * large_quality + target.allowance) / _worst_loss(target)
    return rows_to_pass(margin, 0, _alpha(target)) * float(np.bincount(replay.clusters).max())


def rows_needed(trials: Trials, replay: Replay, target: Target, tested_share: float, rows: int) -> int | None:
    """About how many rows would certify half of the saving that these suggest. None where they suggest none."""
    mean, variance = _moments(trials, replay, target)
    saving = 1 - trials.cost / replay.cost[-1].mean()
    if saving.max() < WORTH_MORE_ROWS:
        return None
    least = rows_without_losses(replay, target, float(replay.quality[-1].mean()) or 1.0)
    likely = saving[mean > 0].max(initial=0)
    if likely >= WORTH_MORE_ROWS:
        options = np.flatnonzero((mean > 0) & (saving >= likely / 2))
        needed = max(least, min(rows_to_pass(mean[index], variance[index], _alpha(target)) for index in options))
    elif len(replay) < min(least, 100):
        needed = 4 * least  # so few rows can show neither that it pays nor that it does not
    else:
        return None
    needed = max(needed / tested_share, 1.5 * rows)
    return int(float(f"{needed:.2g}")) if needed <= max(MAX_ROWS_NEEDED, 2 * rows) else None

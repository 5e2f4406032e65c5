"""Lining the candidates up, from the one most likely to pass its test to the cheapest."""

import numpy as np

from smallfirst.cascade.replay_runner import ReplayRunner, kept_quality
from smallfirst.core.arrays import Floats, Ints
from smallfirst.fitting.candidate_chains import Chain, Gate, spaced
from smallfirst.fitting.certification import MIN_SAVING
from smallfirst.fitting.chain_trials import Trials
from smallfirst.fitting.promise_margins import Margins, baseline
from smallfirst.recording.replay import Replay

THRESHOLDS = 200
UNSEEN_LOSSES = 1.0  # the variance is raised by this many total losses, which few rows may happen to lack
STEP = 0.01  # of the cost; a candidate that saves less over the one before it is not worth the risk of its test


def moments(trials: Trials, margins: Margins, smoothed: bool = True) -> tuple[Floats, Floats]:
    """The mean and variance of each trial's margin."""
    loss = trials.expected_loss if smoothed else trials.loss
    slack = baseline(margins.replay) - margins.floor
    variance = np.maximum(trials.expected_square - loss**2, 0) + slack.var()
    return (slack.mean() - loss) / margins.worst_loss, variance / margins.worst_loss**2


def line_up(trials: Trials, margins: Margins, tested_rows: int) -> list[Chain]:
    """By standardised margin, which is what decides a test, leaving out whatever a safer candidate undercuts."""
    learning = margins.replay
    # Where losing nothing is not enough, only chains that beat the last model can pass, and smoothing would hide them.
    mean, variance = moments(trials, margins, smoothed=margins.rows_without_losses() <= tested_rows)
    unseen = UNSEEN_LOSSES * (_typical_loss(learning) / margins.worst_loss) ** 2 / len(learning)
    safety = mean / np.sqrt(variance + unseen)
    cheaper = np.flatnonzero(trials.cost < (1 - MIN_SAVING) * learning.cost[-1].mean())
    line = cheaper[_frontier(safety[cheaper], trials.cost[cheaper])]
    return [trials.chain(index) for index in _in_steps(line, trials.cost)]


def _frontier(merit: Floats, cost: Floats) -> Ints:
    """From the highest merit down, each trial that is cheaper than all before it."""
    order = np.lexsort((cost, -merit))
    cheapest = np.minimum.accumulate(cost[order])
    return order[np.r_[True, cheapest[1:] < cheapest[:-1]]] if len(order) else order


def _in_steps(line: Ints, cost: Floats) -> list[int]:
    chosen: list[int] = []
    for index in line.tolist():
        if not chosen or cost[index] < (1 - STEP) * cost[chosen[-1]] or index == line[-1]:
            chosen.append(index)
    return chosen


def _typical_loss(replay: Replay) -> float:
    differences = np.abs(replay.credit[:-1] - replay.credit[-1])
    return float(differences[differences > 0].mean()) if differences.any() else 1.0


def every_threshold(gate: Gate, tested: ReplayRunner) -> list[Chain]:
    """The line for one rule between two models, where few rows or none have learned.

    A test's result changes only where a threshold passes a row on which the models differ. So this equals testing
    every possible threshold in turn, and the rows have chosen nothing.
    """
    gate = gate.ranking_by(tested.scores(gate.rule, 0, 1), tested.ties)
    ranking = gate.ranking
    kept = tested.replay.credit_for(*kept_quality(gate.rule, tested.replay, 0))
    differing = np.r_[0, np.cumsum((kept != tested.replay.credit[1])[ranking.order])]
    _, lowest = np.unique(differing[ranking.cuts], return_index=True)
    return _descending(gate, ranking.cuts[lowest].tolist())


def learned_thresholds(gate: Gate) -> list[Chain]:
    """The same line, at thresholds between the learning rows."""
    return _descending(gate, spaced(gate.ranking.cuts, THRESHOLDS))


def _descending(gate: Gate, cuts: list[int]) -> list[Chain]:
    return [Chain(0, gate, cut, Chain(1)) for cut in reversed(cuts)]

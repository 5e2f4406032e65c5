"""Lining the candidates up, from the one most likely to pass its test to the cheapest."""

import math
from dataclasses import replace

import numpy as np

from smallfirst.cascade.replayed import Replayed
from smallfirst.core.arrays import Floats
from smallfirst.fitting.chain import Chain, Gate, Ranking
from smallfirst.fitting.margins import Margins, baseline
from smallfirst.fitting.promise import MIN_SAVING
from smallfirst.fitting.search import Trials, frontier, spaced
from smallfirst.recording.replay import Replay

THRESHOLDS = 200
UNSEEN_LOSSES = 1.0  # the variance is raised by this many total losses, which few rows may happen to lack
STAGE_PENALTY = 0.3  # in standard errors: a longer chain has had more chances to look good by luck


def moments(trials: Trials, margins: Margins) -> tuple[Floats, Floats]:
    """The mean and variance of each trial's margin."""
    large = baseline(margins.replay)
    factor = margins.target.factor
    mean = trials.quality - factor * large.mean()
    variance = trials.square - 2 * factor * trials.product + factor**2 * np.mean(large**2) - mean**2
    return (mean + margins.target.allowance) / margins.worst_loss, np.maximum(variance, 0) / margins.worst_loss**2


def line_up(trials: Trials, margins: Margins) -> list[Chain]:
    """By standardised margin, which is what decides a test, leaving out whatever a safer candidate undercuts."""
    learning = margins.replay
    mean, variance = moments(trials, margins)
    unseen = UNSEEN_LOSSES * (_typical_loss(learning) / margins.worst_loss) ** 2 / len(learning)
    thresholds = np.array([chain.thresholds for chain in trials.chains])
    safety = mean / np.sqrt(variance + unseen) * math.sqrt(len(learning))
    safety -= STAGE_PENALTY * np.maximum(thresholds - 1, 0)
    cheaper = np.flatnonzero(trials.cost < (1 - MIN_SAVING) * learning.cost[-1].mean())
    return [trials.chains[index] for index in cheaper[frontier(safety[cheaper], trials.cost[cheaper])]]


def _typical_loss(replay: Replay) -> float:
    differences = np.abs(replay.credit[:-1] - replay.credit[-1])
    return float(differences[differences > 0].mean()) if differences.any() else 1.0


def every_threshold(gate: Gate, tested: Replayed) -> list[Chain]:
    """The line for one rule between two models, where few rows or none have learned.

    A test's result changes only where a threshold passes a row on which the models differ. So this equals testing
    every possible threshold in turn, and the rows have chosen nothing.
    """
    ranking = Ranking(tested.scores(gate.rule, gate.model, gate.last), tested.ties)
    credit = tested.replay.credit
    differing = np.r_[0, np.cumsum((credit[gate.model] != credit[gate.last])[ranking.order])]
    _, lowest = np.unique(differing[ranking.cuts], return_index=True)
    return _descending(replace(gate, ranking=ranking), ranking.cuts[lowest].tolist())


def learned_thresholds(gate: Gate) -> list[Chain]:
    """The same line, at thresholds between the learning rows."""
    return _descending(gate, spaced(gate.ranking.cuts, THRESHOLDS))


def _descending(gate: Gate, cuts: list[int]) -> list[Chain]:
    return [*(Chain(gate.model, gate, cut, Chain(gate.last)) for cut in reversed(cuts)), Chain(gate.model)]

"""The one piece of code that decides to defer, for a replay and a live run alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from smallfirst.cascade.stage import Stage
from smallfirst.core.arrays import Floats, Ints


class Source(Protocol):
    """Where outputs come from: a recording, or the models themselves."""

    ties: Floats

    def run(self, stage: Stage, rows: Ints) -> Floats:
        """Have the stage's model answer these rows, and give each one's cost."""

    def score(self, stage: Stage, following: Stage, rows: Ints) -> tuple[Floats, Floats]:
        """The scores of those answers, and the cost of whatever part of the following model the rule read."""


@dataclass(frozen=True)
class Decisions:
    stage: Ints  # which stage answered each row
    score: Floats  # the last score that each row was given; NaN for none
    costs: Floats  # shaped [stages, rows]
    missing: int  # how often an output deferred for want of a signal

    @property
    def cost(self) -> Floats:
        return np.asarray(self.costs.sum(axis=0))


def decide(stages: Sequence[Stage], source: Source) -> Decisions:
    """Pass the rows down the stages. Each model sees only what the one before it deferred."""
    size = len(source.ties)
    answered, score, costs = np.zeros(size, dtype=np.int64), np.full(size, np.nan), np.zeros((len(stages), size))
    rows, missing = np.arange(size), 0
    for index, stage in enumerate(stages):
        if not len(rows):
            break
        answered[rows] = index
        costs[index, rows] = source.run(stage, rows)
        if stage.threshold:
            scores, started = source.score(stage, stages[index + 1], rows)
            deferred = stage.threshold.defers(scores, source.ties[rows])
            # A deferred row pays for the start as a part of the following model's whole run.
            costs[index + 1, rows] = started
            score[rows] = np.where(scores == -np.inf, np.nan, scores)
            missing += int((scores == -np.inf).sum())
            rows = rows[deferred]
    return Decisions(answered, score, costs, missing)

"""The one piece of code that decides to defer, for a replay, a live run and the gateway alike."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from operator import methodcaller
from typing import Any, Protocol

import numpy as np

from smallfirst.cascade.stage import Stage
from smallfirst.core.arrays import Floats, Ints
from smallfirst.rules.router import RouteOnly


class Source(Protocol):
    """Where outputs come from: a recording, or the models themselves."""

    ties: Floats

    def route(self, stage: Stage, rows: Ints) -> tuple[Floats, Floats]:
        """The scores that the stage's proxy gives these rows' inputs, and each one's cost."""

    def run(self, stage: Stage, rows: Ints) -> Floats:
        """Have the stage's model answer these rows, and give each one's cost."""

    def score(self, stage: Stage, following: Stage, rows: Ints) -> tuple[Floats, Floats]:
        """The scores of those answers, and the cost of whatever part of the following model the rule read."""


@dataclass(frozen=True)
class Decisions:
    stage: Ints  # which stage answered each row
    score: Floats  # the last score that each row was given; NaN for none
    costs: Floats  # of the models, shaped [stages, rows]
    routing: Floats  # the proxy's cost for each row
    seen: Ints  # how many rows each stage's model ran on
    missing: int  # how often a row deferred for want of a signal

    @property
    def cost(self) -> Floats:
        return np.asarray(self.costs.sum(axis=0) + self.routing)


def decide(stages: Sequence[Stage], source: Source) -> Decisions:
    steps, result = deciding(stages, source.ties), None
    try:
        while True:
            result = steps.send(result)(source)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


def deciding(stages: Sequence[Stage], ties: Floats) -> Generator[Callable[[Any], Any], Any, Decisions]:
    """Pass the rows down the stages. Each model sees only what the one before it deferred.

    It yields each call that it wants made on a source, so that the gateway can await it.
    """
    size = len(ties)
    answered, score, costs = np.zeros(size, dtype=np.int64), np.full(size, np.nan), np.zeros((len(stages), size))
    routing, seen = np.zeros(size), np.zeros(len(stages), dtype=np.int64)
    rows, missing = np.arange(size), 0

    def note(scored: Ints, scores: Floats) -> int:
        score[scored] = np.where(scores == -np.inf, np.nan, scores)
        return int((scores == -np.inf).sum())

    for index, stage in enumerate(stages):
        if not len(rows):
            break
        answered[rows], onward = index, np.zeros(len(rows), dtype=bool)
        if stage.skip:
            scores, routing[rows] = yield methodcaller("route", stage, rows)
            onward = stage.skip.threshold.defers(scores, ties[rows])
            missing += note(rows, scores)
        own = rows[~onward]
        seen[index] = len(own)
        if len(own):
            costs[index, own] = yield methodcaller("run", stage, own)
        if len(own) and stage.threshold:
            # A deferred row pays for the start as a part of the following model's whole run.
            scores, costs[index + 1, own] = yield methodcaller("score", stage, stages[index + 1], own)
            onward[~onward] = stage.threshold.defers(scores, ties[own])
            told = scores == -np.inf if isinstance(stage.rule, RouteOnly) else slice(None)
            missing += note(own[told], scores[told])
        rows = rows[onward]
    return Decisions(answered, score, costs, routing, seen, missing)

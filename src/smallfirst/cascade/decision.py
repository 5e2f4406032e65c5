"""The one piece of code that decides to defer, for a replay, a live run and the gateway alike."""

from collections.abc import Awaitable, Callable, Generator, Sequence
from dataclasses import dataclass, field

import numpy as np

from smallfirst.cascade.decision_steps import Done, FetchStep, GenerateStep, RouteStep, ScoreStep, Step
from smallfirst.cascade.stage import Stage
from smallfirst.core.arrays import Floats, Ints, Mask
from smallfirst.rules.proxy_router import RouteOnly
from smallfirst.rules.signals import StartOfNext


@dataclass(frozen=True)
class Bypass:
    """The rows that the rules were not fitted for, and the model that answers them instead."""

    rows: Mask
    model: str


@dataclass
class Decisions:
    """Filled in as the steps are done, so that it also tells what an abandoned request has cost."""

    models: tuple[str, ...]  # the stages', and then any that only a bypass uses
    size: int
    stage: Ints = field(init=False)  # which model answered each row
    score: Floats = field(init=False)  # the last score that each row was given; NaN for none
    first_score: Floats = field(init=False)  # and the first; minus infinity where that lacked a signal
    costs: Floats = field(init=False)  # of the models, shaped [models, rows]
    routing: Floats = field(init=False)  # the proxy's cost for each row
    seen: Ints = field(init=False)  # how many rows each model ran on
    missing: int = 0  # how often a row deferred without a score
    bypassed: int = 0

    def __post_init__(self) -> None:
        self.stage = np.zeros(self.size, dtype=np.int64)
        self.score = np.full(self.size, np.nan)
        self.first_score = np.full(self.size, np.nan)
        self.costs = np.zeros((len(self.models), self.size))
        self.routing = np.zeros(self.size)
        self.seen = np.zeros(len(self.models), dtype=np.int64)

    @property
    def cost(self) -> Floats:
        return np.asarray(self.costs.sum(axis=0) + self.routing)

    def probability(self, stages: Sequence[Stage]) -> Floats:
        """That each row's answer is right. NaN where its stage has no calibration, as the last has not."""
        probability = np.full(self.size, np.nan)
        for index, stage in enumerate(stages):
            if stage.calibration:
                kept = self.stage == index
                probability[kept] = stage.calibration.probability(self.score[kept]).round(4)
        return probability

    def note(self, rows: Ints, scores: Floats, first: bool) -> None:
        unscored = scores == -np.inf
        self.score[rows] = np.where(unscored, np.nan, scores)
        self.missing += int(unscored.sum())
        if first:
            self.first_score[rows] = scores


class DecisionProcess:
    """Passes rows down the stages. Each model sees only what the one before it deferred."""

    def __init__(self, stages: Sequence[Stage], ties: Floats, bypass: Bypass | None = None) -> None:
        self._stages = stages
        self._ties = ties
        self._bypass = bypass
        models = [stage.model for stage in stages] + ([bypass.model] if bypass else [])
        self.decisions = Decisions(tuple(dict.fromkeys(models)), len(ties))

    def by(self, perform: Callable[[Step], Done]) -> Decisions:
        steps = self._steps()
        step = next(steps, None)
        while step:
            step = _after(steps, perform(step))
        return self.decisions

    async def awaiting(self, perform: Callable[[Step], Awaitable[Done]]) -> Decisions:
        steps = self._steps()
        step = next(steps, None)
        while step:
            step = _after(steps, await perform(step))
        return self.decisions

    def _steps(self) -> Generator[Step, Done, None]:
        rows = np.flatnonzero(~self._bypass.rows) if self._bypass else np.arange(len(self._ties))
        for index, stage in enumerate(self._stages):
            if not len(rows):
                break
            self.decisions.stage[rows] = index
            onward = (yield from self._skipping(index, rows)) if stage.skip else np.zeros(len(rows), dtype=bool)
            asked = rows[~onward]
            if len(asked):
                yield from self._generating(index, stage, asked)
            if len(asked) and stage.threshold:
                onward[~onward] = stage.threshold.defers((yield from self._scoring(index, asked)), self._ties[asked])
            rows = rows[onward]
        if self._bypass and self._bypass.rows.any():
            rows = np.flatnonzero(self._bypass.rows)
            index = self.decisions.models.index(self._bypass.model)
            self.decisions.stage[rows] = index
            self.decisions.bypassed = len(rows)
            yield from self._generating(index, Stage(self._bypass.model), rows)

    def _skipping(self, index: int, rows: Ints) -> Generator[Step, Done, Mask]:
        stage = self._stages[index]
        done = yield RouteStep(stage, rows)
        assert stage.skip
        assert done.scores is not None
        self.decisions.routing[rows] += done.costs
        self.decisions.note(rows, done.scores, first=index == 0)
        return stage.skip.threshold.defers(done.scores, self._ties[rows])

    def _generating(self, index: int, stage: Stage, rows: Ints) -> Generator[Step, Done, None]:
        self.decisions.seen[index] += len(rows)
        # This replaces the cost of the model's start, which is a part of its whole run.
        self.decisions.costs[index, rows] = (yield GenerateStep(stage, rows)).costs

    def _scoring(self, index: int, rows: Ints) -> Generator[Step, Done, Floats]:
        stage, following = self._stages[index : index + 2]
        assert stage.rule
        for call in stage.rule.paid_calls:
            payer = index + 1 if isinstance(call, StartOfNext) else index
            costs = (yield FetchStep(call, stage, following, rows)).costs
            self.decisions.costs[payer, rows] += costs
        earlier = tuple(before.model for before in self._stages[:index] if not before.skip)
        scores = (yield ScoreStep(stage, following, earlier, rows)).scores
        assert scores is not None
        # A pure router's score is its proxy's, unless the output was unacceptable.
        noted = scores == -np.inf if isinstance(stage.rule, RouteOnly) else slice(None)
        self.decisions.note(rows[noted], scores[noted], first=index == 0 and not stage.skip)
        return scores


def _after(steps: Generator[Step, Done, None], done: Done) -> Step | None:
    try:
        return steps.send(done)
    except StopIteration:
        return None

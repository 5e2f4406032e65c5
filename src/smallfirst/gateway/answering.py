"""One request's way through the stages."""

import asyncio
import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from smallfirst.cascade.decision import deciding
from smallfirst.cascade.live import needs_of
from smallfirst.cascade.stage import Stage
from smallfirst.core.arrays import Floats, Ints
from smallfirst.core.example import Example
from smallfirst.core.hashing import unit_interval
from smallfirst.core.output import Output
from smallfirst.core.outputs import Outputs
from smallfirst.core.prices import CostUnit
from smallfirst.engines.base import Hardware, Start
from smallfirst.engines.remote.client import Failure
from smallfirst.engines.remote.replies import Json
from smallfirst.gateway.backends import Emit, Made, Order
from smallfirst.gateway.batcher import Batcher, Waiting
from smallfirst.gateway.calls import Call
from smallfirst.gateway.errors import Refusal
from smallfirst.gateway.models import Model
from smallfirst.rules.base import Rule, scores
from smallfirst.rules.router import RouteOnly, Router

Seen = tuple[Output, Output | None]  # an output, and the start of the next model where the rule reads that


class Line:
    """The stages, with what runs each model, rule and proxy. `settings` are those that the rules were fitted for."""

    def __init__(
        self,
        stages: Sequence[Stage],
        models: dict[str, Model],
        large: str,
        settings: Sequence[Json],
        unit: CostUnit,
        hardware: Hardware,
    ) -> None:
        self.stages, self.models, self.settings, self.unit = stages, models, settings, unit
        self.large = large  # which the promise and the saving are measured against
        self.scorers = {stage.model: _scorer(stage.rule) for stage in stages if stage.rule}
        self.routers = {stage.model: _router(stage.skip.router, hardware) for stage in stages if stage.skip}

    def fitted_for(self, call: Call) -> bool:
        """A setting that only repeats the signature's is no change."""
        signature = self.models[self.stages[0].model].stage.signature
        assert signature
        own = {"language": signature.decoding.language, **signature.extra}

        def changes(settings: Json) -> Json:
            return {name: value for name, value in settings.items() if own.get(name) != value}

        # Log-probs come only with a transcription in plain JSON.
        return "response_format" not in call.settings and changes(call.stored_settings) in map(changes, self.settings)


def _scorer(rule: Rule) -> Batcher[Seen, float]:
    def work(batch: Sequence[Waiting[Seen, float]]) -> Iterator[tuple[int, float]]:
        outputs = Outputs.of([one.item[0] for one in batch])
        if rule.reads_next_model:
            outputs = outputs.with_next(Outputs.of([one.item[1] or Output() for one in batch]))
        return enumerate(scores(rule, outputs).tolist())

    return Batcher(work)


def _router(router: Router, hardware: Hardware) -> Batcher[Example, tuple[float, float]]:
    _ = router.load(hardware).encoder

    def work(batch: Sequence[Waiting[Example, tuple[float, float]]]) -> Iterator[tuple[int, tuple[float, float]]]:
        return enumerate(zip(*router.scores([one.item for one in batch], hardware), strict=True))

    return Batcher(work, ThreadPoolExecutor(1))


@dataclass
class Passage:
    """A source of one row, whose calls are awaited. It keeps all that ran, for the reply and for an audit."""

    line: Line
    call: Call
    emit: Emit | None = None
    made: dict[str, Made] = field(default_factory=dict)
    model: Model = field(init=False)  # the latest to be asked
    last_score: float | None = None
    first_score: float | None = None
    cost: float = 0.0  # so far; NaN where a server gave no usage
    unfitted: bool = False
    _start: Start | None = None

    async def answer(self) -> Made:
        stages = self.line.stages
        self.unfitted = stages[0].model != self.line.large and not self.line.fitted_for(self.call)
        if len(stages) == 1 or self.unfitted:
            safest = self.line.models.get(self.line.large) if self.unfitted else None
            stage = Stage(safest.stage.model) if safest else stages[-1]
            await self.run(stage, np.zeros(1, dtype=np.int64))
            return self.made[stage.model]
        audio = self.call.example.audio  # whose hash reads the file
        digest = (
            await asyncio.to_thread(lambda: self.call.example.input_hash) if audio else self.call.example.input_hash
        )
        steps, result = deciding(stages, unit_interval([digest])), None
        while True:
            try:
                step = steps.send(result)
            except StopIteration as end:
                return self.made[stages[end.value.stage[0]].model]
            result = await step(self)

    @property
    def deferred(self) -> bool:
        return self.model.stage.model != self.line.stages[0].model

    async def route(self, stage: Stage, rows: Ints) -> tuple[Floats, Floats]:
        assert stage.skip
        score, seconds = await self.line.routers[stage.model](self.call.example)
        return self._scored(score, float(stage.skip.router.costs(np.array([seconds]), self.line.unit)[0]))

    async def run(self, stage: Stage, rows: Ints) -> Floats:
        self.model = model = self.line.models[stage.model]
        start, self._start = self._start, None
        order = Order(self.call, needs_of(stage), not stage.rule, None if stage.rule else self.emit, start)
        try:
            made = await (model.attempt(order) if stage.rule else model.answer(order))
        except Failure as failure:
            raise Refusal.of(model.name, failure) from None
        self.made[stage.model] = made
        # The model's whole run holds its start, which has been charged.
        self.cost += model.cost(made.output) - (model.cost(start.output) if start else 0)
        return np.zeros(1)

    async def score(self, stage: Stage, following: Stage, rows: Ints) -> tuple[Floats, Floats]:
        assert stage.rule
        started, cost = None, 0.0
        if stage.rule.reads_next_model:
            model = self.line.models[following.model]
            self._start = await model.backend.start(self.call)
            started, cost = self._start.output, model.cost(self._start.output)
        score = await self.line.scorers[stage.model]((self.made[stage.model].output, started))
        if isinstance(stage.rule, RouteOnly):
            return np.array([score]), np.zeros(1)
        return self._scored(score, cost)

    def _scored(self, score: float, cost: float) -> tuple[Floats, Floats]:
        self.first_score = score if self.first_score is None else self.first_score
        self.last_score, self.cost = score if score > -np.inf else None, self.cost + cost
        return np.array([score]), np.array([cost])


def settings_key(call: Call) -> str:
    return json.dumps(call.stored_settings, sort_keys=True)

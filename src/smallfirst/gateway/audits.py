"""Running every model on a random share of the requests, off their path."""

import asyncio
import math
import random
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from smallfirst.cascade.runtime.loaded_model import LoadedModel
from smallfirst.cascade.runtime.runner import CascadeRun, needs_of
from smallfirst.core.output import Output
from smallfirst.core.progress import log
from smallfirst.gateway.cost_and_drift import TaskMonitor
from smallfirst.gateway.traffic_recorder import TrafficRow
from smallfirst.metrics.metric import Metric
from smallfirst.metrics.structured import measure
from smallfirst.task.answer_types import answer_of

MAX_PENDING = 512
DRAIN_SECONDS = 20


class PendingAudits(set["asyncio.Task[None]"]):
    """The audits that are under way, of all tasks."""

    async def drain(self) -> None:
        if self:
            _, late = await asyncio.wait(self, timeout=DRAIN_SECONDS)
            for task in late:
                task.cancel()
            await asyncio.gather(*late, return_exceptions=True)


class Auditor:
    """`models` ends with the large one. With a `metric`, the answers' agreement with it is measured.

    With `keeps_deferred`, the other requests that the large model answers go to the `sink` too, to learn from.
    """

    def __init__(
        self,
        share: float,
        models: Sequence[LoadedModel],
        metric: Metric | None,
        monitor: TaskMonitor,
        pending: PendingAudits,
    ) -> None:
        self.share = share
        self.models = models
        self.metric = metric
        self.monitor = monitor
        self.sink: Callable[[TrafficRow], Awaitable[None]] | None = None
        self.cascade: str | None = None
        self.keeps_deferred = False
        self._pending = pending
        self._thread = ThreadPoolExecutor(1)
        self._random = random.SystemRandom()
        self._warned = False

    def draw(self) -> bool:
        """Called before the decision, so that neither the draw nor a full backlog depends on the request."""
        drawn = bool(self.share) and self._random.random() < self.share
        if drawn and len(self._pending) >= MAX_PENDING:
            self.drop("backlog")
            return False
        return drawn

    def drop(self, reason: str) -> None:
        self.monitor.meters.count("dropped", reason)

    def begin(self, answering: CascadeRun, asked_at: float) -> "asyncio.Task[None]":
        task = asyncio.create_task(self._audit(answering, asked_at))
        self._pending.add(task)
        task.add_done_callback(self._end)
        return task

    def _end(self, task: "asyncio.Task[None]") -> None:
        self._pending.discard(task)
        if task.cancelled():
            self.drop("stopping")
        elif error := task.exception():
            self.drop("error")
            if not self._warned:
                self._warned = True
                log.warning(f"An audit failed with {type(error).__name__}. Check the metric.")

    async def keep_deferred(self, answering: CascadeRun, asked_at: float) -> None:
        if self.sink and self.keeps_deferred and answering.outputs[self.models[-1].stage.model]:
            outputs = {name: rows[0] for name, rows in answering.outputs.items() if rows}
            await self.sink(TrafficRow(answering.as_stored[0], outputs, asked_at, self.cascade, random=False))

    async def _audit(self, answering: CascadeRun, asked_at: float) -> None:
        lacking = [model for model in self.models if not answering.outputs[model.stage.model]]
        added = await asyncio.gather(*(self._output(answering, model) for model in lacking)) if lacking else []
        by_model = dict(zip(lacking, added, strict=True))
        costs = {model: float(model.costs([output])[0]) for model, output in by_model.items()}
        outputs = {
            model.stage.model: by_model.get(model) or answering.outputs[model.stage.model][0] for model in self.models
        }
        last = self.models[-1]
        large = outputs[last.stage.model]
        if last in lacking:
            self.monitor.called_large(large)
            if cache := answering.runner.cache:
                cache.keep(last.identity, None, large)
            if not large.error:
                self.monitor.audited_spared(costs[last])
            elif not costs[last] > 0:
                self.monitor.meters.add(failed_audits=1)
        agreement = None
        answer = answer_of(answering.answer(0)) or ""
        try:
            if large.error:
                self.drop("large model")
            elif self.metric and not answering.unfitted[0]:  # the promise is about the requests that fit
                loop = asyncio.get_running_loop()
                agreement = await loop.run_in_executor(self._thread, self._agreement, answering, answer, large)
                self.monitor.agreed(agreement)
        finally:
            # A failure that may be the input's doing is recorded, or the promise would silently leave such inputs out.
            if self.sink and not (large.failure and not large.failure.reached):
                decisions = answering.decisions
                large_cost = float(decisions.costs[decisions.stage[0], 0])
                if last in costs or large.from_cache:
                    large_cost = float(last.costs([large])[0])
                captured = TrafficRow(
                    answering.as_stored[0],
                    outputs,
                    asked_at,
                    self.cascade,
                    answer=answer,
                    cost=_known(float(decisions.cost[0])),
                    large_cost=_known(large_cost),
                    agreement=_known(agreement),
                    measured_by=None if agreement is None else self.monitor.metric,
                    fits=not answering.unfitted[0],
                    cached=large.from_cache,
                )
                await self.sink(captured)

    async def _output(self, answering: CascadeRun, model: LoadedModel) -> Output:
        is_large = model is self.models[-1]
        needs = answering.runner.final_needs(model) if is_large else replace(needs_of(model.stage), logprobs=True)
        is_staged = any(stage.model == model.stage.model for stage in answering.runner.stages)
        figure = "audit_cost" if is_large or is_staged else "trial_cost"
        requests = answering.as_stored if model.stage.student else answering.requests
        [output] = await model.generate(
            requests, needs, is_large, abandoned=lambda _, cost: self.monitor.paid(figure, cost)
        )
        self.monitor.paid(figure, float(model.costs([output])[0]))
        return output

    def _agreement(self, answering: CascadeRun, answer: str, large: Output) -> float:
        assert self.metric
        values = measure(self.metric, answering.requests, [answer], [[answer_of(large) or ""]])
        return float(self.metric.quality(values)[0])


def _known(value: float | None) -> float | None:
    return None if value is None or math.isnan(value) else value

"""Running every model on a random share of the requests, off their path."""

import asyncio
import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from smallfirst.cascade.model import Model
from smallfirst.cascade.runner import Answering, needs_of
from smallfirst.core.output import Output
from smallfirst.core.progress import log
from smallfirst.gateway.capture import Capture, Captured
from smallfirst.gateway.monitor import Monitor
from smallfirst.metrics.base import Metric
from smallfirst.metrics.structured import answer_of, measure

MAX_PENDING = 512
DRAIN_SECONDS = 20


class Auditor:
    """`models` ends with the large one. With a `metric`, the answers' agreement with it is measured."""

    def __init__(
        self, share: float, models: Sequence[Model], metric: Metric | None, capture: Capture | None, monitor: Monitor
    ) -> None:
        self.share = share
        self.models = models
        self.metric = metric
        self.capture = capture
        self.monitor = monitor
        self._tasks: set[asyncio.Task[None]] = set()
        self._thread = ThreadPoolExecutor(1)
        self._random = random.SystemRandom()
        self._warned = False

    def draw(self) -> bool:
        """Called before the decision, so that neither the draw nor a full backlog depends on the request."""
        drawn = bool(self.share) and self._random.random() < self.share
        if drawn and len(self._tasks) >= MAX_PENDING:
            self.drop("backlog")
            return False
        return drawn

    def drop(self, reason: str) -> None:
        self.monitor.meters.count("dropped", reason)

    def begin(self, answering: Answering, asked_at: float) -> "asyncio.Task[None]":
        task = asyncio.create_task(self._audit(answering, asked_at))
        self._tasks.add(task)
        task.add_done_callback(self._end)
        return task

    def _end(self, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        if task.cancelled():
            self.drop("stopping")
        elif error := task.exception():
            self.drop("error")
            if not self._warned:
                self._warned = True
                log.warning(f"An audit failed with {type(error).__name__}. Check the metric.")

    async def _audit(self, answering: Answering, asked_at: float) -> None:
        names = [model.stage.model for model in self.models]
        outputs = dict(
            zip(names, await asyncio.gather(*(self._output(answering, m) for m in self.models)), strict=True)
        )
        added = {
            name: float(model.costs([outputs[name]])[0])
            for name, model in zip(names, self.models, strict=True)
            if not answering.outputs[name]
        }
        large = outputs[names[-1]]
        self.monitor.audited(sum(added.values()), None if large.error else added.get(names[-1]))
        if large.error:
            self.drop("large model")
        # A failure that may be the input's doing is recorded, or the promise would silently leave such inputs out.
        if self.capture and not (large.failure and not large.failure.reached):
            await self.capture.add(Captured(answering.requests[0], outputs, asked_at))
        if self.metric and not large.error:
            loop = asyncio.get_running_loop()
            self.monitor.agreed(await loop.run_in_executor(self._thread, self._agreement, answering, large))

    async def _output(self, answering: Answering, model: Model) -> Output:
        if served := answering.outputs[model.stage.model]:
            return served[0]
        is_large = model is self.models[-1]
        needs = answering.runner.final_needs(model) if is_large else replace(needs_of(model.stage), logprobs=True)
        [output] = await model.generate(answering.requests, needs, final=is_large)
        return output

    def _agreement(self, answering: Answering, large: Output) -> float:
        assert self.metric
        served = answer_of(answering.answer(0)) or ""
        values = measure(self.metric, answering.requests, [served], [[answer_of(large) or ""]])
        return float(self.metric.quality(values)[0])

    async def drain(self) -> None:
        if self._tasks:
            _, late = await asyncio.wait(self._tasks, timeout=DRAIN_SECONDS)
            for task in late:
                task.cancel()
            await asyncio.gather(*late, return_exceptions=True)

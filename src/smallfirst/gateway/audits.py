"""Running every model on a random share of the requests, off their path."""

import asyncio
import random
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from smallfirst.core.output import Output
from smallfirst.core.progress import log
from smallfirst.engines.base import Needs
from smallfirst.engines.remote.client import Failure
from smallfirst.gateway.answering import Passage, settings_key
from smallfirst.gateway.backends import Order
from smallfirst.gateway.capture import Capture, Captured
from smallfirst.gateway.models import Model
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
        self.share, self.models, self.metric, self.capture, self.monitor = share, models, metric, capture, monitor
        self._tasks: set[asyncio.Task[None]] = set()
        self._thread = ThreadPoolExecutor(1)
        self._random = random.SystemRandom()

    def draw(self) -> bool:
        """Called before the decision, so that neither the draw nor a full backlog depends on the request."""
        drawn = bool(self.share) and self._random.random() < self.share
        if drawn and len(self._tasks) >= MAX_PENDING:
            self.monitor.meters.dropped.labels("backlog").inc()
            return False
        return drawn

    def begin(self, passage: Passage, then: Callable[[], None]) -> None:
        task = asyncio.create_task(self._audit(passage))
        self._tasks.add(task)
        task.add_done_callback(self._end)
        task.add_done_callback(lambda _: then())

    def _end(self, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        if task.cancelled() or task.exception():
            error = None if task.cancelled() else task.exception()
            reason = "stopping" if not error else "large model" if isinstance(error, Failure) else "error"
            if reason == "error" and ("error",) not in self.monitor.meters.totals(self.monitor.meters.dropped):
                log.warning(f"An audit failed with {type(error).__name__}. Check the metric.")
            self.monitor.meters.dropped.labels(reason).inc()

    async def _audit(self, passage: Passage) -> None:
        found = await asyncio.gather(*(self._output(passage, model) for model in self.models), return_exceptions=True)
        outputs = {m.stage.model: one for m, one in zip(self.models, found, strict=True) if isinstance(one, Output)}
        added = {
            model.stage.model: model.cost(outputs[model.stage.model])
            for model in self.models
            if model.stage.model in outputs.keys() - passage.made.keys()
        }
        self.monitor.audited(sum(added.values()), added.get(self.models[-1].stage.model))
        for error in (one for one in found if isinstance(one, BaseException)):
            raise error
        if self.capture:
            await self.capture.add(Captured(passage.call.example, outputs, settings_key(passage.call)))
        if self.metric:
            value = await asyncio.get_running_loop().run_in_executor(self._thread, self._agreement, passage, outputs)
            self.monitor.agreed(value)

    async def _output(self, passage: Passage, model: Model) -> Output:
        if made := passage.made.get(model.stage.model):
            return made.output
        if model is self.models[-1]:
            return (await model.answer(Order(passage.call, Needs(logprobs=False), final=True))).output
        rule = model.stage.rule
        needs = Needs(embeddings=bool(rule and rule.reads_embeddings))
        return (await model.attempt(Order(passage.call, needs, final=False))).output

    def _agreement(self, passage: Passage, outputs: dict[str, Output]) -> float:
        assert self.metric
        served, large = (answer_of(outputs[model.stage.model]) or "" for model in (passage.model, self.models[-1]))
        return float(self.metric.quality(measure(self.metric, [passage.call.example], [served], [[large]]))[0])

    async def drain(self) -> None:
        if self._tasks:
            _, late = await asyncio.wait(self._tasks, timeout=DRAIN_SECONDS)
            for task in late:
                task.cancel()
            await asyncio.gather(*late, return_exceptions=True)

"""One task in the gateway: it answers a request, counts it, and starts its audit."""

import asyncio
import math
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace

from smallfirst.cascade.answer_cache import CACHE
from smallfirst.cascade.result import joined
from smallfirst.cascade.runtime.batch_answers import answers_of
from smallfirst.cascade.runtime.loaded_model import LoadedModel
from smallfirst.cascade.runtime.runner import CascadeRun, Runner
from smallfirst.cascade.stage import Stage
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.messages import Message
from smallfirst.core.output import Output
from smallfirst.core.request import Request
from smallfirst.data.audio_segments import segments_of
from smallfirst.data.template import Template
from smallfirst.gateway.audits import Auditor
from smallfirst.gateway.cost_and_drift import TaskMonitor
from smallfirst.gateway.redaction import Redaction
from smallfirst.models.engine import Stream
from smallfirst.protocols.protocol import without_input
from smallfirst.task.prompt import Prompt

SHORT = 28  # characters that the ledger has room for


@dataclass(frozen=True)
class ServedTask:
    name: str
    prompt: Prompt | None  # by which its requests are known
    runner: Runner
    template: Template
    auditor: Auditor
    monitor: TaskMonitor
    redaction: Redaction | None = None

    @property
    def cascade(self) -> str | None:
        """The checksum of what serves, unless that is the last model alone."""
        return self.auditor.cascade

    @property
    def last(self) -> LoadedModel:
        return self.runner.models[self.runner.large]

    @property
    def recorded(self) -> list[Stage]:
        """The models that an audit runs. A student belongs to its cascade, and fitting again trains a new one."""
        return [model.stage for model in self.auditor.models if not model.stage.student]


class ServedRequest:
    """One request on its way. Its figures are those so far, and long audio has an answering for each segment.

    With `bypass`, it goes straight to the last model, and only its cost is counted, as one that passed through.
    """

    def __init__(self, served: ServedTask, request: Request, bypass: bool, caller: str | None) -> None:
        self.served = served
        self._caller = None if bypass else caller
        self.request = _rendered(request, served.template)
        self._bypass = bypass
        self._as_stored = served.redaction.of_request(self.request) if served.redaction and not bypass else self.request
        self._pinned = request.original and request.original.pinned
        self._answerings: list[CascadeRun] = []
        self._audits: list[asyncio.Task[None]] = []
        self.paid = 0.0  # as the ledger has it, also where there is no answer

    @property
    def model(self) -> str:
        runner = self.served.runner
        latest = max(self._answerings, key=lambda answering: int(answering.decisions.stage[0]), default=None)
        return (latest.model(0) if latest else runner.models[runner.stages[0].model]).name

    @property
    def by_last(self) -> bool:
        return all(answering.model(0) is self.served.last for answering in self._answerings)

    @property
    def is_cached(self) -> bool:
        return any(_is_cached(answering) for answering in self._answerings)

    @property
    def deferred(self) -> bool:
        return any(answering.decisions.stage[0] for answering in self._answerings)

    @property
    def score(self) -> float:
        return min((float(answering.decisions.score[0]) for answering in self._answerings), default=math.nan)

    @property
    def probability(self) -> float:
        if len(self._answerings) != 1:
            return math.nan
        return float(self._answerings[0].decisions.probability(self.served.runner.stages)[0])

    @property
    def cost(self) -> float:
        """NaN where a server gave no usage."""
        return sum((_cost(answering) for answering in self._answerings), 0.0)

    async def run(self, stream: Stream | None, files: ExitStack) -> Output:
        """An upload's file lives as long as `files`, which the audits take over."""
        served = self.served
        if not self._bypass:
            served.monitor.asked()
        if self._as_stored is None:
            served.auditor.drop("redaction")
        try:
            if self.request.audio and served.template.segment and not self._bypass:
                return await self._by_segment()
            return (await self._answer(self.request, stream)).answer(0)
        finally:
            if self._audits and self.request.audio:
                kept = files.pop_all()
                asyncio.gather(*self._audits, return_exceptions=True).add_done_callback(lambda _: kept.close())

    def failed(self) -> None:
        if not self._bypass:
            self.served.monitor.failed()

    def release(self) -> None:
        """The runs call back to this, and such a cycle would keep the request in memory until the collector comes."""
        self._answerings.clear()

    async def _by_segment(self) -> Output:
        try:
            segments = await asyncio.to_thread(segments_of, self.request)
        except SmallfirstError as error:
            return Output(error=str(error))
        answerings = await asyncio.gather(*(self._answer(segment, None) for _, segment in segments))
        parts = [answers_of(answering)[0] for answering in answerings]
        whole = joined([span for span, _ in segments], parts, list(self.served.runner.models), 0.0)
        failed = (output for answering in answerings if (output := answering.answer(0)).error)
        return next(failed, Output(whole.text, cues=whole.cues))

    async def _answer(self, request: Request, stream: Stream | None) -> CascadeRun:
        served = self.served
        asked_at = time.time()
        direct = self._bypass or self._as_stored is None
        # What only the last model can take tells nothing about the others.
        is_evidence = not direct and not self._pinned
        drawn = is_evidence and served.auditor.draw()
        if request.audio:  # whose hash reads the file
            await asyncio.to_thread(lambda: request.input_hash)
        as_stored = [self._as_stored] if self._as_stored and not request.audio else None
        answering = CascadeRun(
            served.runner, [request], stream, drawn, direct, as_stored, self._abandoned, self._caller
        )
        self._answerings.append(answering)
        if self._bypass:
            await self._run(answering)
            served.monitor.paid("passed_cost", _cost(answering))
            return answering
        if answering.misfits[0] == "unlike":
            served.monitor.unlike()
        try:
            await self._run(answering)
        except BaseException:
            served.monitor.spent(*self._costs(answering))
            if drawn:
                served.auditor.drop("unanswered")
            raise
        for output in answering.outputs.get(served.runner.large, {}).values():
            if not output.from_cache:
                served.monitor.called_large(output)
        if (answer := answering.answer(0)).error:
            costs, large_cost = self._costs(answering)
            served.monitor.spent(costs, large_cost)
            if answer.failure and not answer.failure.blames_input and not (large_cost or 0) > 0:
                served.monitor.meters.add(unanswered=1)
        else:
            self._count(answering, time.time() - asked_at)
        if drawn:
            self._audits.append(served.auditor.begin(answering, asked_at))
        elif is_evidence and not answering.unfitted[0] and not answering.answer(0).error:
            await served.auditor.keep_deferred(answering, asked_at)
        return answering

    async def _run(self, answering: CascadeRun) -> None:
        try:
            await answering.run()
        finally:
            self.paid += sum(cost for cost in self._costs(answering)[0] if not math.isnan(cost))

    def _reason(self, answering: CascadeRun) -> str:
        """Why this model answered, as `status.answer_reasons` names it."""
        runner = self.served.runner
        if answering.model(0) is not self.served.last:
            return "early"
        if _is_cached(answering):
            return "cache"
        if runner.stages[0].model == runner.large:
            return "no-cascade"
        match answering.misfits[0]:
            case "pinned":
                return f"pinned:{self._pinned}"
            case "unfitted":
                name, _, recorded = runner.task.unknown_setting(self.request.settings).partition("=")
                if not recorded:
                    return f"new-setting:{name}"
                return f"setting:{name}={recorded}" if len(name + recorded) < SHORT else f"setting:{name} as before"
            case "unlike":
                return "prompt"
        if answering.unfitted[0]:
            return "redaction"
        return "early-failure" if any(rows[0].error for rows in answering.outputs.values() if rows) else "unsure"

    def _count(self, answering: CascadeRun, seconds: float) -> None:
        monitor = self.served.monitor
        decisions = answering.decisions
        model = answering.model(0)
        monitor.meters.count("answers", CACHE if _is_cached(answering) else model.name)
        if decisions.stage[0]:
            monitor.meters.count("deferred")
        if self._pinned:
            monitor.meters.count("pinned", self._pinned)
        elif answering.unfitted[0] and answering.misfits[0] != "unlike":
            monitor.meters.count("unfitted")
        monitor.routed(self._reason(answering), answering.misfits[0] is None)
        first_score = float(decisions.first_score[0])
        monitor.answered(*self._costs(answering), None if math.isnan(first_score) else first_score, seconds)
        is_first = all(message.role != "assistant" for message in self.request.messages or ())
        monitor.stepped("after" if self.served.cascade else "before", _cost(answering), is_first)

    def _costs(self, answering: CascadeRun) -> tuple[list[float], float | None]:
        """Of each model and of routing, and that of the large model if the request got so far."""
        decisions = answering.decisions
        by_large = answering.model(0) is self.served.last
        costs = [*decisions.costs[:, 0].tolist(), float(decisions.routing[0])]
        if _is_cached(answering):
            return costs, float(self.served.last.costs([answering.answer(0)])[0])
        return costs, costs[decisions.stage[0]] if by_large else None

    def _abandoned(self, model: LoadedModel, cost: float) -> None:
        monitor = self.served.monitor
        self.paid += 0.0 if math.isnan(cost) else cost
        if self._bypass:
            monitor.paid("passed_cost", cost)
        elif model is self.served.last:
            monitor.spent([cost], cost)
            monitor.meters.add(large_calls=1)
        else:
            monitor.spent([cost], None)


def _is_cached(answering: CascadeRun) -> bool:
    return any(output.from_cache for output in answering.outputs[answering.runner.large].values())


def _cost(answering: CascadeRun) -> float:
    return float(answering.decisions.cost[0])


def _rendered(request: Request, template: Template) -> Request:
    """The rule was fitted on prompts from the cascade's template, so a lone text goes through it."""
    original = request.original
    if (
        (original and original.pinned)
        or (text := request.lone_text) is None
        or (prompt := template.around(text)) == text
    ):
        return request
    if original and original.body:
        request = replace(request, original=replace(original, body=without_input(original.body)))
    return replace(request, prompt=prompt) if request.prompt else replace(request, messages=(Message("user", prompt),))

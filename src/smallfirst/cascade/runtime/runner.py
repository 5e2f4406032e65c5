"""The one runner: it performs a cascade's steps on engines, for the library, `run` and the gateway."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Literal

import numpy as np
from cachetools import TTLCache

from smallfirst.cascade.decision import Bypass, DecisionProcess, Decisions
from smallfirst.cascade.decision_steps import Done, FetchStep, GenerateStep, RouteStep, ScoreStep, Step
from smallfirst.cascade.output_policy import Policy
from smallfirst.cascade.runtime import paid_signals
from smallfirst.cascade.runtime.live_cache import AnswerCache, cache_key
from smallfirst.cascade.runtime.live_scoring import LiveOutputs, router_scorer, scorer
from smallfirst.cascade.runtime.loaded_model import Abandoned, LoadedModel
from smallfirst.cascade.stage import Stage
from smallfirst.core.arrays import Floats, Ints
from smallfirst.core.hashing import unit_interval
from smallfirst.core.output import Output
from smallfirst.core.output_table import Outputs
from smallfirst.core.request import Request
from smallfirst.models.engine import Hardware, Needs, Start, Stream
from smallfirst.models.output_faults import OTHER_TASK
from smallfirst.rules.agreement import SecondOpinion
from smallfirst.rules.signals import Samples, StartOfNext
from smallfirst.task.conversations import message_prefixes
from smallfirst.task.task import Task
from smallfirst.task.turns import turns_of

MAX_CONVERSATIONS = 100_000
PROMPT_CACHE_SECONDS = 3600

Misfit = Literal["pinned", "unfitted", "unlike"]  # by a client's other fields, by its settings, by its prompt


class Runner:
    """The stages, with what runs each model, rule and proxy. It belongs to the event loop that first uses it."""

    def __init__(
        self, stages: Sequence[Stage], policy: Policy, task: Task, models: dict[str, LoadedModel], hardware: Hardware
    ) -> None:
        self.stages = stages
        self.policy = policy
        self.task = task
        self.large = task.model
        self.cache = AnswerCache() if policy.caches else None
        self.models = models
        # The conversations that the last model has answered in, while its server may have them cached.
        self.conversations = TTLCache[bytes, bool](MAX_CONVERSATIONS, PROMPT_CACHE_SECONDS)
        self.unit = models[stages[0].model].unit
        self.scorers = {stage.model: scorer(stage.rule, policy, models[stage.model]) for stage in stages if stage.rule}
        self.routers = {stage.model: router_scorer(stage.skip.router, hardware) for stage in stages if stage.skip}
        # The stage after a second opinion runs in any case, so a client need not wait for one and then the other.
        self.beside = {
            stage.model: following
            for stage, following in pairwise(stages[:-1])
            if isinstance(stage.rule, SecondOpinion) and not following.skip and models[stage.model].serving
        }

    def misfit(self, request: Request, as_stored: Request) -> Misfit | None:
        """Why the promise says nothing about this request, which then goes to the large model."""
        first = self.models[self.stages[0].model]
        if request.original and request.original.pinned:
            return "pinned"
        if first.stage.model == self.large:
            return None
        if not self.task.takes_settings(request.settings, first.signature):
            return "unfitted"
        return "unlike" if self.task.caution or not self.task.prompt.fits(as_stored) else None

    def final_needs(self, model: LoadedModel, covered: bool = True) -> Needs:
        """A client gets a whole answer, unless being cut short is part of what was fitted."""
        by_design = covered and bool(self.policy.accepts_cut_off(np.array(model.signature.decoding.max_new_tokens)))
        return Needs(logprobs=False, limited=not model.serving or by_design)

    async def close(self) -> None:
        for model in self.models.values():
            await model.backend.close()
            if model.verifier:
                await model.verifier.backend.close()


def _holds(request: Request, parts: Sequence[str]) -> bool:
    text = "\n".join(turn.text for turn in turns_of(request))
    return all(part in text for part in parts)


def needs_of(stage: Stage) -> Needs:
    signals = stage.rule.signals if stage.rule else []
    return Needs(any(signal.needs_logprobs for signal in signals), any(signal.needs_embeddings for signal in signals))


class CascadeRun:
    """Some requests on their way through the stages. It keeps all that ran, for the answers and for an audit.

    A lone request's last stage may `stream`. With `for_fitting`, every model but the large one gives its log-probs.
    With `direct`, all go straight to the large model. `as_stored` are the requests as a recording would hold them,
    where that is redacted: students and rules learned from those, and so read those. A cached answer goes only to the
    `caller` who paid for it, and None takes none.
    """

    def __init__(
        self,
        runner: Runner,
        requests: Sequence[Request],
        stream: Stream | None = None,
        for_fitting: bool = False,
        direct: bool = False,
        as_stored: Sequence[Request] | None = None,
        abandoned: Abandoned | None = None,
        caller: str | None = "",
    ) -> None:
        self.runner = runner
        self.requests = requests
        self.as_stored = as_stored or requests
        self.outputs: dict[str, dict[int, Output]] = {name: {} for name in runner.models}  # by model and row
        self.misfits = [None] * len(requests) if direct else list(map(runner.misfit, requests, self.as_stored))
        self.unfitted = np.array([direct or misfit is not None for misfit in self.misfits], dtype=bool)
        self._stream = stream
        self._for_fitting = for_fitting
        self._abandoned = abandoned
        self._caller = caller
        self._majorities: dict[tuple[str, int], str] = {}
        self._starts: dict[str, dict[int, Start]] = {}
        self._ahead: dict[str, asyncio.Task[Done]] = {}
        ties: Floats = np.zeros(len(requests))
        if len(runner.stages) > 1:  # only a threshold reads them
            ties = unit_interval([request.input_hash for request in requests])
        self._prefixes = [message_prefixes(one)[1] for one in requests] if runner.policy.keeps_conversations else []
        staying = [any(prefix in runner.conversations for prefix in own[:-1]) for own in self._prefixes]
        to_large = self.unfitted | np.array(staying or False)
        bypass = Bypass(to_large, runner.large) if to_large.any() else None
        self._deciding = DecisionProcess(runner.stages, ties, bypass)

    @property
    def decisions(self) -> Decisions:
        return self._deciding.decisions

    def model(self, row: int) -> LoadedModel:
        """The one that answered a row, or that is at work on it."""
        return self.runner.models[self.decisions.models[self.decisions.stage[row]]]

    def answer(self, row: int) -> Output:
        return self.answer_of(self.decisions.models[self.decisions.stage[row]], row)

    def answer_of(self, name: str, row: int) -> Output:
        output = self.outputs[name][row]
        if not self._majorities or (name, row) not in self._majorities:
            return output
        # The server's reply and the log-probs are those of another answer.
        return replace(output, text=self._majorities[name, row], reply=None, tokens=None, logprobs=None)

    async def run(self) -> None:
        try:
            await self._deciding.awaiting(self._perform)
        finally:
            for task in self._ahead.values():
                task.cancel()

    async def _perform(self, step: Step) -> Done:
        match step:
            case RouteStep(stage, rows):
                return await self._route(stage, rows)
            case GenerateStep(stage, rows):
                begun = stage.model in self._ahead
                return await (self._ahead.pop(stage.model) if begun else self._generate(stage, rows))
            case FetchStep(StartOfNext(), _, following, rows):
                starts = await self._started(following, rows.tolist())
                return Done(self.runner.models[following.model].costs([start.output for start in starts]))
            case FetchStep():
                return await self._fetch(step)
            case ScoreStep():
                return await self._score(step)

    async def _route(self, stage: Stage, rows: Ints) -> Done:
        assert stage.skip
        scored = await self.runner.routers[stage.model]([self.requests[row] for row in rows.tolist()])
        scores, seconds = np.array(scored).T
        return Done(stage.skip.router.costs(seconds, self.runner.unit), scores)

    async def _generate(self, stage: Stage, rows: Ints) -> Done:
        if stage.rule and (beside := self.runner.beside.get(stage.model)):
            self._ahead[beside.model] = asyncio.create_task(self._generate(beside, rows))
        model = self.runner.models[stage.model]
        listed = rows.tolist()
        needs = needs_of(stage) if stage.rule else self.runner.final_needs(model, not self.unfitted[listed[0]])
        if self._for_fitting and stage.model != self.runner.large:
            needs = replace(needs, logprobs=True)
        elif self._stream and not stage.rule:
            needs = replace(needs, stream=self._stream)
        starts = await self._started(stage, listed) if stage.model in self._starts else None
        self._starts.pop(stage.model, None)
        requests = self.as_stored if stage.student else self.requests

        async def ask(places: Sequence[int]) -> list[Output]:
            asked = [requests[listed[at]] for at in places]
            return await model.generate(asked, needs, not stage.rule, starts, self._abandoned)

        if self.runner.cache and stage.model == self.runner.large and starts is None:
            outputs = await self.runner.cache.answers(model.identity, list(map(self.cache_key, listed)), ask)
        else:
            outputs = await ask(range(len(listed)))
        for row, output in zip(listed, outputs, strict=True) if stage.student else ():
            if (
                output.copied
                and requests[row] is not self.requests[row]
                and not _holds(self.requests[row], output.copied)
            ):
                output.fault = OTHER_TASK  # it copied what a redaction put in place of the value
        self.outputs[stage.model].update(zip(listed, outputs, strict=True))
        if self._prefixes and stage.model == self.runner.large:
            self.runner.conversations.update((prefix, True) for row in listed for prefix in self._prefixes[row][-1:])
        costs = model.costs(outputs)
        return Done(np.where([output.from_cache for output in outputs], 0.0, costs) if self.runner.cache else costs)

    def cache_key(self, row: int) -> str | None:
        runner = self.runner
        task = runner.task if runner.task.prompt.variants and not self.unfitted[row] else None
        last = runner.models[runner.large].signature
        return None if self._caller is None else cache_key(self.requests[row], last, task, self._caller)

    async def _started(self, stage: Stage, rows: list[int]) -> list[Start]:
        """Rows that skipped the stage before have not been started yet."""
        starts = self._starts.setdefault(stage.model, {})
        fresh = [row for row in rows if row not in starts]
        started = await self.runner.models[stage.model].backend.start([self.requests[row] for row in fresh])
        starts.update(zip(fresh, started, strict=True))
        return [starts[row] for row in rows]

    async def _fetch(self, step: FetchStep) -> Done:
        """Samples or verdicts, which are added to the stage's outputs. One that failed is not worth them."""
        model = self.runner.models[step.stage.model]
        of_stage = self.outputs[step.stage.model]
        sound = np.array([of_stage[row].error is None for row in step.rows.tolist()])
        requests = [self.requests[row] for row in step.rows[sound].tolist()]
        outputs = [of_stage[row] for row in step.rows[sound].tolist()]
        if isinstance(step.call, Samples):
            calls = paid_signals.sampling(requests, outputs, step.call.count, model.signature, model.stage.prices)
        else:
            assert model.verifier
            model = model.verifier
            calls = paid_signals.verifying(requests, outputs, model.stage.prices)
        needs = Needs(logprobs=not isinstance(step.call, Samples))
        with suppress(StopIteration):
            asked = next(calls)
            while True:
                asked = calls.send(await model.generate(asked, needs, final=False, abandoned=self._abandoned))
        assert not isinstance(step.call, StartOfNext)
        costs = np.zeros(len(step.rows))
        unknown = np.full(len(outputs), np.nan)
        costs[sound] = step.call.recorded_costs(Outputs.of(outputs), unknown, self.runner.unit)
        return Done(costs)

    async def _score(self, step: ScoreStep) -> Done:
        outputs = self.outputs[step.stage.model]
        starts = self._starts.get(step.following.model)
        observed = [
            LiveOutputs(
                self.as_stored[row],
                outputs[row],
                {model: self.outputs[model][row] for model in step.earlier} if step.earlier else {},
                starts[row].output if starts else None,
            )
            for row in step.rows.tolist()
        ]
        judged = await self.runner.scorers[step.stage.model](observed)
        for row, (_, majority) in zip(step.rows.tolist(), judged, strict=True):
            if majority is not None:
                self._majorities[step.stage.model, row] = majority
        return Done(np.zeros(len(observed)), np.array([score for score, _ in judged]))

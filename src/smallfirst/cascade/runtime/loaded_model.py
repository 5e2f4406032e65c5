"""A stage's model, loaded: how it is called, what a call costs, and what has gone wrong with it."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace

import numpy as np

from smallfirst.cascade.runtime.backends import Backend, backend_of
from smallfirst.cascade.runtime.circuit_breaker import CircuitBreaker
from smallfirst.cascade.runtime.usage_estimates import RecentUsage
from smallfirst.cascade.stage import Stage
from smallfirst.core.arrays import Floats
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.hashing import digest
from smallfirst.core.output import Delta, Failure, Output
from smallfirst.core.prices import CostUnit, output_costs
from smallfirst.core.progress import log
from smallfirst.core.request import Request
from smallfirst.core.spending import charge_timeouts
from smallfirst.models import engine_registry, generate
from smallfirst.models.engine import Hardware, Needs, Start
from smallfirst.models.output_faults import (
    FAULTS,
    NOVEL,
    OF_THE_SERVER,
    OTHER_TASK,
    RARE,
    SERVER_DOWN,
    TIMEOUT,
    cure_for,
    failed_output,
)

Abandoned = Callable[["LoadedModel", float], object]  # is told the cost of a call whose caller left
Trace = Callable[["LoadedModel", Sequence[Request]], AbstractContextManager[list[Output]]]  # is given the outputs


@dataclass(frozen=True)
class ServingConfig:
    """Where clients wait. They retry by themselves, and one request's trouble must not reach the others."""

    timeout: float  # for a model that another can stand in for
    count_fault: Callable[[str, str], object]  # takes the model and the fault
    loaded: dict[str, Backend] = field(default_factory=dict)  # by signature, so that tasks share a model
    count_estimate: Callable[[float], object] = lambda _: None  # takes a cost that no server reported
    count_tokens: Callable[[str, Output], object] = lambda *_: None  # takes the model too
    trace: Trace = lambda *_: nullcontext([])


class LoadedModel:
    def __init__(self, stage: Stage, unit: CostUnit, hardware: Hardware, serving: ServingConfig | None = None) -> None:
        """The stage has been placed."""
        assert stage.signature
        self.stage = stage
        self.signature = stage.signature
        self.name = engine_registry.public_name(stage.model)
        self.unit: CostUnit = unit
        self.serving = serving
        loaded = serving.loaded if serving and not stage.student else {}
        if (key := stage.signature.model_dump_json()) not in loaded:
            engine = (
                stage.student.engine(hardware) if stage.student else engine_registry.load(stage.signature, hardware)
            )
            loaded[key] = backend_of(engine, stage.signature)
        self.backend = loaded[key]
        self.identity = digest(key)
        verifier = stage.verifier and Stage(stage.verifier.name, stage.verifier.signature, stage.verifier.prices)
        self.verifier = LoadedModel(verifier, unit, hardware, serving) if verifier else None
        self._breaker = CircuitBreaker()
        self._usage = RecentUsage(stage.signature)
        self.troubles = 0  # outputs in a row for which its server was down, or gave no signal
        self.latest_trouble = ""
        self._warned: set[str] = set()

    def costs(self, outputs: Sequence[Output]) -> Floats:
        """NaN where a server gave no usage."""
        return output_costs(outputs, self.unit, self.stage.prices)

    def limits(self, requests: Sequence[Request]) -> Floats:
        """On the tokens of an early stage's outputs."""
        asked = [(request.settings and request.max_tokens) or np.inf for request in requests]
        return np.asarray(np.minimum(asked, self.signature.decoding.max_new_tokens or np.inf), dtype=np.float64)

    async def generate(
        self,
        requests: Sequence[Request],
        needs: Needs,
        final: bool,
        starts: Sequence[Start] | None = None,
        abandoned: Abandoned | None = None,
    ) -> list[Output]:
        """`final` says that no other model can stand in. With `starts`, it goes on from there."""
        if self.serving and not final and not self._breaker.allows():
            self.note("breaker", "keeps failing, so requests skip it. It is tried again every few seconds.")
            skipped = failed_output(self.name, Failure("was skipped, since it keeps failing", reached=False))
            return [replace(skipped, seconds=0.0, cost=0.0) for _ in requests]
        if self.serving:
            began = time.monotonic()
            with self.serving.trace(self, requests) as outputs:
                outputs += await self._metered(requests, replace(needs, tries=1), final, starts, abandoned)
            for output in outputs:
                self.serving.count_tokens(self.name, output)
            is_down = bool(outputs) and all(output.fault in (SERVER_DOWN, TIMEOUT) for output in outputs)
            self._breaker.note(is_down, began)
        else:
            outputs = await self._outputs(requests, needs, starts)
        for request, output in zip(requests, outputs, strict=True):
            if output.timeouts and not self.serving:
                charge_timeouts(output, request, self.signature, self.stage.prices)
            if output.fault or output.error:
                self._note_fault(output, final)
            elif self.troubles and not needs.logprobs:
                self.troubles = 0
        return outputs

    async def _outputs(self, requests: Sequence[Request], needs: Needs, starts: Sequence[Start] | None) -> list[Output]:
        if starts is None:
            return await self.backend.generate(requests, needs)
        return list(map(generate.cut, await self.backend.finish(starts), requests))

    async def _metered(
        self,
        requests: Sequence[Request],
        needs: Needs,
        final: bool,
        starts: Sequence[Start] | None,
        abandoned: Abandoned | None,
    ) -> list[Output]:
        """A server bills a call that it has begun, also where its usage never comes."""
        if not self.signature.server:
            return await self._served(requests, needs, final, starts)
        began = time.time()
        pieces: list[int] = []
        stream = needs.stream

        async def counted(delta: Delta) -> None:
            assert stream
            pieces.append(len(delta.text))
            await stream(delta)

        try:
            outputs = await self._served(requests, replace(needs, stream=counted) if stream else needs, final, starts)
        except BaseException:
            for request in requests if abandoned else ():
                output = Output(error="Its client left.", seconds=time.time() - began, called_at=began)
                self._charge(request, output, sum(pieces))
                assert abandoned
                abandoned(self, float(self.costs([output])[0]))
            raise
        for request, output in zip(requests, outputs, strict=True):
            if not output.failure:
                self._usage.add(request, output)
            elif pieces or (output.failure.reached and output.failure.status is None):
                self._charge(request, output, sum(pieces))
        return outputs

    def _charge(self, request: Request, output: Output, streamed: int) -> None:
        assert self.serving
        if self.stage.prices:
            estimated = self._usage.estimated(request, output, streamed)
            known, output.cost = output_costs([output, estimated], "money", self.stage.prices).tolist()
            if self.unit == "money":
                self.serving.count_estimate((output.cost or 0.0) - known)

    async def _served(
        self, requests: Sequence[Request], needs: Needs, final: bool, starts: Sequence[Start] | None
    ) -> list[Output]:
        assert self.serving
        server = self.signature.server
        timeout = (server and server.timeout) or self.serving.timeout
        try:
            async with asyncio.timeout(None if final else timeout):
                return await self._outputs(requests, needs, starts)
        except Exception as error:
            if final and not isinstance(error, SmallfirstError):
                raise
            late = isinstance(error, TimeoutError)
            failed = failed_output(self.name, Failure("does not answer in time" if late else "failed"), late)
            return [replace(failed, seconds=timeout * late, timeouts=int(late)) for _ in requests]

    def _note_fault(self, output: Output, final: bool) -> None:
        """Only our own words are logged, since a server's may quote the prompt."""
        then = "" if final else " Such outputs defer."
        if not output.error:
            fault = output.fault or ""
            # A student is expected to meet some inputs that it has not learned.
            self.note(fault, None if fault in (RARE, NOVEL, OTHER_TASK) else f"{FAULTS.get(fault, fault)}.{then}")
            return
        failure = output.failure or Failure("cannot take some inputs", 400)
        timed_out = output.fault == TIMEOUT
        self.note("timeout" if timed_out else "failed", f"{failure.reason}. {cure_for(failure, timed_out)}{then}")
        if output.fault in (SERVER_DOWN, TIMEOUT):
            self.troubles += 1
            self.latest_trouble = output.error

    def note_signals(self, output: Output, lacking: str | None) -> None:
        """Whether an acceptable output had what the rule needs. If it never has, every input pays for two models."""
        if lacking is None:
            self.troubles = 0
        elif output.fault in (None, *OF_THE_SERVER):
            problem = (
                FAULTS[output.fault] if output.fault else f"gives no {lacking}, which its rule needs. {_NO_SIGNAL}"
            )
            self.troubles += 1
            self.latest_trouble = f"{self.name} {problem}."
            if not output.fault:
                self.note("missing", f"{problem}. Such outputs defer.")

    def note(self, fault: str, message: str | None) -> None:
        if self.serving:
            self.serving.count_fault(self.name, fault)
        if message and message not in self._warned:
            self._warned.add(message)
            log.warning(f"{self.name} {message}")


_NO_SIGNAL = "Run it as it was recorded, or record it as it runs now and fit again"

"""The gateway's models: what each is called, what it costs, and which of its outputs may be answers."""

import asyncio
from dataclasses import dataclass, field, replace

from smallfirst.cascade.stage import Stage
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.output import Output
from smallfirst.core.prices import CostUnit, Prices
from smallfirst.core.progress import log
from smallfirst.engines import registry
from smallfirst.engines.base import Hardware
from smallfirst.engines.remote.client import Failure
from smallfirst.engines.remote.faults import FAULTS
from smallfirst.gateway.backends import Backend, Made, Order
from smallfirst.gateway.local import LocalBackend
from smallfirst.gateway.meters import Meters
from smallfirst.gateway.remote import RemoteBackend

UNFIT = ("json", "refusal")  # faults of the answer itself, and not only of its signal
CURES = {
    "truncated": "reaches the limit on tokens. Raise the limit, if that is common",
    "timeout": "does not answer in time. Raise --timeout, if that is common",
    "failed": "fails",
}


@dataclass
class Model:
    stage: Stage  # with its signature located
    backend: Backend
    unit: CostUnit
    timeout: float  # where another model can answer instead
    meters: Meters
    _named: set[str] = field(default_factory=set)

    @classmethod
    def load(cls, stage: Stage, unit: CostUnit, hardware: Hardware, timeout: float, meters: Meters) -> "Model":
        assert stage.signature
        server = stage.signature.server
        backend = RemoteBackend(stage.signature) if server else LocalBackend(stage.signature, hardware)
        return cls(stage, backend, unit, (server and server.timeout) or timeout, meters)

    @property
    def name(self) -> str:
        return registry.public_name(self.stage.model)

    def cost(self, output: Output) -> float:
        """NaN where the server gave no usage."""
        if self.unit == "seconds":
            return output.seconds or 0.0
        return (self.stage.prices or Prices()).of_one(output)

    async def answer(self, order: Order) -> Made:
        try:
            return await self.backend.make(order)
        except SmallfirstError as error:
            raise Failure("failed", detail=str(error)) from None
        except Failure as failure:
            self._note("failed", f"{failure.reason}.")
            raise

    async def attempt(self, order: Order) -> Made:
        """An output for a rule to judge. One that may not be an answer, whatever its score, has an error."""
        try:
            async with asyncio.timeout(self.timeout):
                made = await self.backend.make(order)
        except Exception as error:
            fault = "timeout" if isinstance(error, TimeoutError) else "failed"
            # Only our own words are kept: the server's may quote the prompt.
            reason = error.reason if isinstance(error, Failure) else CURES[fault]
            self._note(fault, f"{reason}. Such requests defer.")
            return Made(Output(error=f"{self.name} {reason}.", seconds=self.timeout * (fault == "timeout")), None)
        fault = "truncated" if made.output.finish_reason == "length" else made.output.fault or ""
        if fault:
            self._note(fault, f"{(FAULTS | CURES)[fault]}. Such outputs defer.")
        if fault in (*UNFIT, "truncated"):
            return Made(replace(made.output, error=f"{self.name} {(FAULTS | CURES)[fault].partition('.')[0]}."), None)
        return made

    def _note(self, fault: str, message: str) -> None:
        self.meters.faults.labels(self.name, fault).inc()
        if message not in self._named:
            self._named.add(message)
            log.warning(f"{self.name} {message}")

"""What every engine offers. The built-in engines and a user's own come in by this one door."""

import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, ClassVar

from smallfirst.core import event_loop
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.model_signature import Decoding, Signature
from smallfirst.core.output import Delta, Output
from smallfirst.core.request import Request
from smallfirst.models.batching import SharedClock
from smallfirst.models.model_config import Config, ModelSpec, Pool

CONCURRENCY = 8  # of one job's requests to one server
TRIES = 5

Finished = list[tuple[int, Output]]  # outputs made together, each with the position of its request


@dataclass(frozen=True)
class Hardware:
    """Settings that change speed and leave the signature alone."""

    device: str | None = None
    batch_size: int | None = None
    pool: Pool | None = None  # where the work is on a Ray cluster

    def for_model(self, name: str, config: Config) -> "Hardware":
        return replace(self, pool=config[name].ray) if self.pool and name in config else self


# Called after each token with the request's position, its log-probs so far, and a function that gives its text so far.
# Returning true ends that output there, as if it had reached the limit on length.
Watch = Callable[[int, Sequence[float], Callable[[], str]], bool]
Stream = Callable[[Delta], Awaitable[None]]


@dataclass(frozen=True)
class Needs:
    """What a caller wants of the outputs. An engine may give more, and may run without `watch` or `stream`."""

    logprobs: bool = True
    embeddings: bool = False
    watch: Watch | None = None
    stream: Stream | None = None
    limited: bool = True  # whether the signature's limit on tokens holds, where the engine can lift it
    tries: int = TRIES
    retries_timeouts: bool = True


@dataclass(frozen=True)
class Start:
    """A model run as far as its first decoder layer."""

    output: Output  # holds the embeddings and seconds so far, or an error
    state: Any = None  # what the engine needs in order to go on

    def continued(self, output: Output) -> Output:
        """`output`, which went on from here, with this start's embeddings and seconds."""
        output.first_embedding = self.output.first_embedding
        output.encoder_embedding = self.output.encoder_embedding
        output.start_seconds = self.output.seconds
        output.seconds = (output.seconds or 0.0) + (self.output.seconds or 0.0)
        return output


class Unsupported(SmallfirstError):
    """This engine cannot do the job, though another may."""


class Engine(ABC):
    """One loaded model, which answers a batch at a time. Only `generate` is required."""

    gives_embeddings: ClassVar[bool] = False
    lacks: ClassVar[tuple[str, ...]] = ()  # fields of an output that it never fills
    honours_settings: ClassVar[bool] = False  # if not, a request's limit and stops are applied to its outputs
    classifies: ClassVar[bool] = False  # if so, it reads the text without the template's wording
    travels: ClassVar[bool] = True  # whether Ray's workers can load it
    window: int | None = None  # how many requests it wants at once, where that is more than usual

    @classmethod
    def sign(cls, spec: ModelSpec, decoding: Decoding, hardware: Hardware) -> Signature:
        """Pin all that `spec` leaves open, or raise `Unsupported`."""
        return Signature(
            **spec.model_dump(include={"model", "engine", "system", "extra"}),
            revision=spec.revision or "",
            precision=spec.precision or "",
            decoding=decoding,
        )

    def __init__(self, signature: Signature, hardware: Hardware) -> None:
        self.signature = signature
        self.hardware = hardware

    @abstractmethod
    def generate(self, requests: Sequence[Request], needs: Needs = Needs()) -> Iterator[Finished]:
        """Yield outputs as they finish, in any order. A request that cannot run gets an output with an error."""

    def start(self, requests: Sequence[Request]) -> list[Start]:
        """Run only what Post-Hoc-Embed-1+2 reads."""
        raise Unsupported("This engine gives no embeddings. Use transformers:.")

    def finish(self, starts: Sequence[Start]) -> Iterator[Finished]:
        """Go on from `start`. The outputs have embeddings, and their seconds include the start's."""
        raise Unsupported("This engine gives no embeddings. Use transformers:.")


class AsyncEngine(Engine):
    """A model that answers many requests side by side, as a server does. Only `ask` is required."""

    honours_settings = True

    @abstractmethod
    async def ask(self, request: Request, needs: Needs) -> Output:
        """A request that fails gets an output with an error."""

    async def close(self) -> None:
        """Give up any connections."""

    @property
    def concurrency(self) -> int:
        server = self.signature.server
        return (server and server.concurrency) or self.hardware.batch_size or CONCURRENCY

    @cached_property
    def _clock(self) -> SharedClock:
        return SharedClock()

    async def timed(self, request: Request, needs: Needs) -> Output:
        """A call takes as long as its server does, however many run beside it. Only a price for time is shared."""
        called_at, began = time.time(), time.perf_counter()
        with self._clock.timing() as share:
            output = await self.ask(request, needs)
        output.called_at = called_at
        if output.seconds is None:
            output.seconds = time.perf_counter() - began - output.waited_seconds
            output.shared_seconds = min(share.seconds, output.seconds)
        return output

    def generate(self, requests: Sequence[Request], needs: Needs = Needs()) -> Iterator[Finished]:
        """A request starts only once the outputs before it are taken, so a crash loses no more than are in flight."""
        waiting = enumerate(requests)
        flying: dict[Future[Output], int] = {}
        try:
            while True:
                for position, request in islice(waiting, self.concurrency - len(flying)):
                    flying[event_loop.submit(self.timed(request, needs))] = position
                if not flying:
                    return
                yield [(flying.pop(done), done.result()) for done in wait(flying, None, FIRST_COMPLETED).done]
        finally:
            for future in flying:
                future.cancel()


def in_order(batches: Iterator[Finished]) -> list[Output]:
    return [output for _, output in sorted((pair for batch in batches for pair in batch), key=lambda pair: pair[0])]

"""What runs one model for the gateway: a server, or an engine in this process."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from smallfirst.core.output import Output
from smallfirst.engines.base import Needs, Start
from smallfirst.engines.remote.client import Failure
from smallfirst.engines.remote.replies import Json
from smallfirst.gateway.calls import Call

Emit = Callable[[Json], Awaitable[None]]


@dataclass(frozen=True)
class Made:
    """`reply` is None once the output has been streamed, and `usage` is then the stream's."""

    output: Output
    reply: Json | None
    usage: Json | None = None


@dataclass(frozen=True)
class Order:
    """`final` says that the output is the answer whatever it is. With `emit`, it may be streamed."""

    call: Call
    needs: Needs
    final: bool
    emit: Emit | None = None
    start: Start | None = None


class Backend(ABC):
    @abstractmethod
    async def make(self, order: Order) -> Made:
        """Raises `Failure` where there is no output."""

    async def start(self, call: Call) -> Start:
        """Run only what Post-Hoc-Embed-1+2 reads."""
        raise Failure("gives no embeddings")

    @abstractmethod
    async def close(self) -> None: ...

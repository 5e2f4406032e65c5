"""What each wire protocol offers. Chat completions are the common form, so each converts only to and from those."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from smallfirst.core.messages import Json
from smallfirst.core.output import Delta, Output
from smallfirst.core.request import Request

OURS = "_sf"  # in each id that the gateway makes, since no provider knows those


class Untranslatable(ValueError):
    """A part of a request that a protocol has no faithful form of."""


@dataclass(frozen=True)
class ApiError:
    """What a client is told in place of an answer."""

    status: int
    message: str
    code: str | None = None
    param: str | None = None
    request_id: str | None = None


class StreamReader(ABC):
    """Puts a server's stream together."""

    @abstractmethod
    def add(self, event: Json, as_it_came: bool) -> Delta | None:
        """What to pass on, if anything. The closing event is held, since a client may leave on seeing it."""

    @abstractmethod
    def reply(self) -> Json | None:
        """None where the stream was cut short."""


class StreamWriter(ABC):
    """Writes one reply as events."""

    whole: Json | None = None  # the reply once it has ended, where a client may refer to it later

    def __init__(self, request: Request, model: str) -> None:
        self.request = request
        self.model = model

    @abstractmethod
    def piece(self, delta: Delta) -> Iterator[Json]: ...

    @abstractmethod
    def rest(self, output: Output, cost: float | None) -> Iterator[Json]:
        """All that the pieces have not said, to the end."""

    @abstractmethod
    def failure(self, problem: ApiError) -> Json: ...


class Protocol(ABC):
    route: str
    names_events = True  # whether each event has an `event:` line. If not, the stream ends in [DONE]
    shares_replies = False  # whether an early stage's reply, with none of a provider's state, may go on as it came
    ping = b": ping\n\n"  # keeps a silent stream open, and means nothing to a client

    @abstractmethod
    def read_request(self, body: Json, headers: Mapping[str, str]) -> Request: ...

    @abstractmethod
    def write_request(self, chat: Json, own: Json | None) -> Json:
        """From a body of chat completions. `own` is the client's body, where it came in this protocol."""

    @abstractmethod
    def as_chat_reply(self, reply: Any) -> Any: ...

    @abstractmethod
    def write_reply(self, request: Request, output: Output, model: str) -> Json: ...

    @abstractmethod
    def gathering(self) -> StreamReader: ...

    @abstractmethod
    def streaming(self, request: Request, model: str) -> StreamWriter: ...

    @abstractmethod
    def error(self, problem: ApiError) -> Json: ...


def new_id(kind: str) -> str:
    return f"{kind}{OURS}{uuid.uuid4().hex}"


def plain_content(parts: list[Json]) -> str | list[Json]:
    """One part of text is that text, so that a request is the same in every protocol."""
    return parts[0]["text"] if len(parts) == 1 and parts[0].keys() == {"type", "text"} else parts


def without_input(body: Json) -> Json:
    """A client's body whose input has been changed, and so is to be written anew."""
    return {name: value for name, value in body.items() if name not in ("input", "instructions", "messages", "system")}

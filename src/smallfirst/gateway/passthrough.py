"""The routes that no cascade answers, passed on to the last model's server with its key."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from smallfirst.cascade.runtime.loaded_model import LoadedModel
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.messages import Json
from smallfirst.gateway.client_errors import ClientError, is_header
from smallfirst.gateway.connection import Connection
from smallfirst.models.remote.http_errors import RequestFailed
from smallfirst.models.remote.remote_engine import RemoteEngine
from smallfirst.protocols.openai.chat_requests import ADDRESSING

METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")
INFERENCE = ("POST /embeddings", "POST /moderations", "POST /images", "POST /audio/speech", "GET /responses/*")
SENT = ("content-type", "accept", "openai-beta", "anthropic-version", "anthropic-beta")
RETURNED = ("content-type", "content-disposition", "x-request-id", "request-id")
# Without %, \, ; or a leading dot, no server can read a path as another.
_SEGMENT = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:@=+-]*")


@dataclass(frozen=True)
class AllowedRoute:
    """A route and all that lie under it. Without a method, any."""

    method: str | None
    segments: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> "AllowedRoute":
        *method, path = text.split() or [""]
        segments = tuple(f"/{path.strip('/')}/".removeprefix("/v1/").strip("/").split("/"))
        named = " ".join(method).upper() or None
        if named not in (None, *METHODS) or not all(part == "*" or _SEGMENT.fullmatch(part) for part in segments):
            raise SmallfirstError(f"--pass-through is {text!r}. Give a route, such as /v1/files or 'GET /v1/batches'.")
        return cls(named, segments)

    def covers(self, method: str, segments: Sequence[str]) -> bool:
        alike = all(ours in ("*", theirs) for ours, theirs in zip(self.segments, segments, strict=False))
        return alike and len(segments) >= len(self.segments) and self.method in (None, method)


@dataclass(frozen=True)
class PassthroughRequest:
    method: str
    route: str  # under /v1
    query: Sequence[tuple[str, str]]
    headers: Mapping[str, str]
    content: bytes


def require_allowed(method: str, route: str, allowed: Sequence[AllowedRoute]) -> None:
    segments = route.split("/")[1:]
    if not all(map(_SEGMENT.fullmatch, segments)):
        raise ClientError(404, "The path has an empty part, or characters that no route has.", "unknown_url")
    if not any(one.covers(method, segments) for one in allowed):
        message = f"The gateway does not pass {method} /v1{route[:200]} on. Its operator can, with --pass-through."
        raise ClientError(404, message, "unknown_url")


def without_address(body: Json) -> Json:
    return {name: value for name, value in body.items() if name == "model" or name not in ADDRESSING}


async def pass_on(
    passed: PassthroughRequest, model: LoadedModel, connection: Connection, read: Callable[[bytes], None] | None = None
) -> None:
    """`read` is shown each piece of a reply that succeeded."""
    engine = model.backend.engine
    if not isinstance(engine, RemoteEngine):
        raise ClientError(
            404, f"{model.name} runs in the gateway, so there is no server to pass this on to.", "unknown_url"
        )
    headers = {name: passed.headers[name] for name in SENT if is_header(passed.headers.get(name, "\0"))}
    query = [(name, value) for name, value in passed.query if name == "model" or name not in ADDRESSING]
    try:
        response = await engine.client.pass_on(passed.method, passed.route, query, headers, passed.content)
        async with aclosing(response):
            returned = {name: value for name in RETURNED if is_header(value := response.headers.get(name, "\0"))}
            # A file from the upstream must not run as a page of the gateway's.
            await connection.begin(returned | {"content-security-policy": "sandbox"}, response.status_code)
            with engine.client.failing():
                async for piece in response.aiter_bytes():
                    if read:
                        read(piece)
                    await connection.piece(piece)
        await connection.end()
    except RequestFailed as failed:
        raise ClientError.of(f"The server of {model.name}", failed.failure, names_state=True) from None

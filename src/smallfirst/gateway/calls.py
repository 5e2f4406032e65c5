"""From a client's bytes to a request, and how the client wants its reply."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from smallfirst.core.messages import Json
from smallfirst.core.request import Request
from smallfirst.data.json_files import json_row
from smallfirst.data.row import MAX_NESTING
from smallfirst.gateway.errors import Refusal
from smallfirst.protocols.base import Protocol
from smallfirst.protocols.openai.requests import BadField, read_transcription

TASK = "x-smallfirst-task"
BYPASS = "x-smallfirst-bypass"
MAX_CONTAINERS = 50_000
MAX_FIELDS = 100_000
MAX_VALUES = 500_000  # an embeddings request may have 300,000 tokens
SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("", "0", "false", "no", "off"), False)


@dataclass(frozen=True)
class Call:
    request: Request
    model: str | None  # as the client named it
    task: str | None
    bypass: bool
    stream: bool
    as_text: bool = False  # a transcription's reply


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except BadField as error:
        raise Refusal(400, str(error), param=error.name) from None


def body_of(content: bytes) -> Json:
    _require_few_values(content)
    try:
        text = content.decode("utf-8-sig")
        row = json_row("", json.loads(text, parse_constant=int), text)
    except RecursionError:
        raise Refusal(400, f"The body is nested more than {MAX_NESTING} levels deep.") from None
    except ValueError:
        raise Refusal(400, "The body is not valid JSON in UTF-8.") from None
    if row.problem:
        raise Refusal(400, f"The body cannot be read: {row.problem.partition('. ')[0].rstrip('.')}.")
    return dict(row.fields)


def _require_few_values(content: bytes) -> None:
    """The work on a body grows with its values more than with its bytes, so they are counted before it is parsed."""
    if _are_few(content):
        return
    unescaped = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 2 * (MAX_VALUES + MAX_FIELDS) or not _are_few(b"".join(unescaped.split(b'"')[::2])):
        message = (
            f"A body may have {MAX_CONTAINERS:,} lists and objects, {MAX_FIELDS:,} fields and {MAX_VALUES:,} values."
        )
        raise Refusal(413, message, "request_too_large")


def _are_few(content: bytes) -> bool:
    containers = content.count(b"[") + content.count(b"{")
    return containers <= MAX_CONTAINERS and content.count(b":") <= MAX_FIELDS and content.count(b",") < MAX_VALUES


def call_of(protocol: Protocol, body: Json, headers: Mapping[str, str]) -> Call:
    with _refusing():
        request = protocol.read_request(body, headers)
    return Call(request, *_addressed(body, headers), bool(body.get("stream")))


def transcription(path: str, form: Json, headers: Mapping[str, str]) -> Call:
    with _refusing():
        request = read_transcription(path, form)
    as_text = form.get("response_format") in ("text", "srt", "vtt")
    return Call(request, *_addressed(form, headers), form.get("stream") == "true", as_text)


def _addressed(body: Json, headers: Mapping[str, str]) -> tuple[str | None, str | None, bool]:
    bypass = SWITCH.get(headers.get(BYPASS, "").strip().casefold())
    if bypass is None:
        raise Refusal(400, f"The header {BYPASS} must be 1 or 0.")
    model = body.get("model")
    return model if isinstance(model, str) else None, headers.get(TASK, "").strip() or None, bypass

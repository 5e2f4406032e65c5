"""From a client's bytes to a request, and how the client wants its reply."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from smallfirst.core.messages import Json, Message
from smallfirst.core.request import Request
from smallfirst.data.row import MAX_NESTING
from smallfirst.data.template import Template
from smallfirst.data.text_files import json_row
from smallfirst.gateway.errors import Refusal
from smallfirst.protocols.openai.requests import BadField, Route, read_request, read_transcription


@dataclass(frozen=True)
class Call:
    request: Request
    stream: bool = False
    wants_usage: bool = False
    as_text: bool = False  # a transcription's reply


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except BadField as error:
        raise Refusal(400, str(error), param=error.name) from None


def parse(route: Route, content: bytes, template: Template) -> Call:
    try:
        text = content.decode("utf-8-sig")
        row = json_row("", json.loads(text, parse_constant=int), text)
    except RecursionError:
        raise Refusal(400, f"The body is nested more than {MAX_NESTING} levels deep.") from None
    except ValueError:
        raise Refusal(400, "The body is not valid JSON in UTF-8.") from None
    if row.problem:
        raise Refusal(400, f"The body cannot be read: {row.problem.partition('. ')[0].rstrip('.')}.")
    body = dict(row.fields)
    with _refusing():
        request = read_request(route, body)
    wants_usage = (body.get("stream_options") or {}).get("include_usage")
    return Call(_rendered(request, template), bool(body.get("stream")), bool(wants_usage))


def _rendered(request: Request, template: Template) -> Request:
    """The rule was fitted on prompts from the cascade's template, so a lone text goes through it."""
    if (text := request.lone_text) is None or (prompt := template.around(text)) == text:
        return request
    return replace(request, prompt=prompt) if request.prompt else replace(request, messages=(Message("user", prompt),))


def transcription(path: str, form: Json) -> Call:
    with _refusing():
        request = read_transcription(path, form)
    return Call(request, form.get("stream") == "true", as_text=form.get("response_format") in ("text", "srt", "vtt"))

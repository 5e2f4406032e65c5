"""How the recorded traffic was asked, so that a bare text is asked in the same way."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from typing import Any, TypeVar

from pydantic import JsonValue

from smallfirst.core.decoding_settings import kind_of, without_texts
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.files import Stored
from smallfirst.core.messages import Json, Message
from smallfirst.core.request import Request, read_input
from smallfirst.task.prompt import WORDING, Prompt

SHARED = 0.9  # of the requests, for an opening to be the task's and not one customer's

R = TypeVar("R", bound=Request)


class RequestForm(Stored):
    """What most of the requests shared."""

    chat: bool = False
    opening: tuple[dict[str, JsonValue], ...] = ()  # the messages before the last
    needs_messages: bool = False  # the system prompt has slots, which a bare text cannot fill
    tools: tuple[JsonValue, ...] | None = None
    response_format: dict[str, JsonValue] | None = None
    settings: dict[str, JsonValue] = {}

    @classmethod
    def of(cls, requests: Sequence[Request], prompt: Prompt) -> "RequestForm":
        """The latest request comes last."""
        inputs = [request.stored_input() for request in requests]
        chats = [request for request in requests if request.messages]
        is_chat = 2 * len(chats) > len(requests)
        opening = _shared_opening(chats, prompt) if is_chat else ()
        return cls(
            chat=is_chat,
            opening=opening or (),
            needs_messages=opening is None,
            tools=_of_most(stored.get("tools") for stored in inputs),
            response_format=_of_most(stored.get("response_format") for stored in inputs),
            settings=_commonest_settings([dict(request.settings) for request in requests]),
        )

    @cached_property
    def _chat(self) -> Request:
        stored = {"messages": self.opening, "tools": self.tools, "response_format": self.response_format}
        return Request(**read_input(stored))

    def applied(self, request: R) -> R:
        """A bare text takes the whole form. Any other request takes the settings, unless it brings its own."""
        if self.settings and not request.settings:
            request = replace(request, settings=self.settings)
        if not self.chat or request.prompt is None:
            return request
        if self.needs_messages:
            raise SmallfirstError(
                "The system prompt of this cascade's task differs from one request to the next, so a text alone is "
                "not enough. Give each input's `messages`, with its own system prompt."
            )
        chat = self._chat
        messages = (*(chat.messages or ()), Message("user", request.prompt))
        return replace(request, prompt=None, messages=messages, tools=chat.tools, response_format=chat.response_format)


def _shared_opening(chats: Sequence[Request], prompt: Prompt) -> tuple[Json, ...] | None:
    """All that comes before the last message, or else the instructions alone."""
    fitting = [chat for chat in chats if prompt.fits(chat)] or chats
    whole = [(chat.messages or ())[:-1] for chat in fitting]
    instructions = [tuple(takewhile(lambda message: message.is_instruction, opening)) for opening in whole]
    for openings in (whole, instructions):
        neutral = [_neutral(opening, chat, prompt) for opening, chat in zip(openings, fitting, strict=True)]
        [(key, times)] = Counter(key for key, _ in neutral).most_common(1)
        if key is not None and times >= SHARED * len(fitting):
            return tuple(json.loads(next(written for own, written in reversed(neutral) if own == key)))
    return None if 2 * sum(map(bool, instructions)) > len(fitting) else ()


def _neutral(opening: Sequence[Message], chat: Request, prompt: Prompt) -> tuple[str | None, str]:
    """The opening without its dates, if it is no one's own, and with them. Its ids are zeros in both."""
    key = written = json.dumps([message.stored() for message in opening], ensure_ascii=False)
    for filled in prompt.slots(chat) or ():
        value = json.dumps(filled.value, ensure_ascii=False)[1:-1]
        if filled.asked or filled.name == WORDING or filled.slot.kind == "choice" or not value or value not in key:
            continue
        if filled.slot.kind not in ("date", "id"):
            return None, ""
        key = key.replace(value, "")
        if filled.slot.kind == "id":
            written = written.replace(value, re.sub(r"\w", "0", value))
    return key, written


def _commonest(values: Iterable[Any]) -> tuple[Any, float]:
    """The value and its share."""
    counts = Counter(map(json.dumps, values))
    [(value, times)] = counts.most_common(1) or [("null", 0)]
    return json.loads(value), times / max(counts.total(), 1)


def _of_most(values: Iterable[Any]) -> Any:
    value, share = _commonest(values)
    return value if share > 0.5 else None


def _commonest_settings(rows: list[Json]) -> Json:
    kind, _ = _commonest(sorted(kind_of(row).items()) for row in rows)
    alike = [row for row in rows if kind_of(row) == dict(kind or ())]
    settings, _ = _commonest({name: value for name, value in row.items() if name != "max_tokens"} for row in alike)
    limit = _of_most(row.get("max_tokens") for row in alike)
    return without_texts(settings or {}) | ({"max_tokens": limit} if limit else {})

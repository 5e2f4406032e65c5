"""How the fitted traffic was asked, so that a bare text is asked in the same way."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, TypeVar

from pydantic import JsonValue

from smallfirst.core.files import UNLESS_UNSET, Stored
from smallfirst.core.messages import Json, Message
from smallfirst.core.request import Request, read_input
from smallfirst.core.settings import kind_of, without_texts
from smallfirst.data.patterns import Pattern, patterns_of
from smallfirst.data.recognition import wording_of
from smallfirst.recording.parts import examples_of
from smallfirst.recording.recording import Reader

SAMPLE = 2048  # rows
PATTERNS_FROM = 300

R = TypeVar("R", bound=Request)


class RequestForm(Stored):
    """What most of the requests shared."""

    chat: bool = False
    opening: tuple[dict[str, JsonValue], ...] = ()  # the messages before the last
    opening_varies: bool = False  # most chats had one, and they were not all the same
    tools: tuple[JsonValue, ...] | None = None
    response_format: dict[str, JsonValue] | None = None
    settings: dict[str, JsonValue] = {}
    patterns: Annotated[tuple[Pattern, ...], UNLESS_UNSET] = ()  # by which a gateway knows the task's requests

    @classmethod
    def of(cls, reader: Reader) -> "RequestForm":
        requests = _sample(reader)
        # Where models.toml gave the system prompt, an application sends it itself.
        signature = reader.manifest.models[-1].signature
        if signature and signature.system:
            requests += [replace(one, prompt=None, messages=one.chat(signature.system)) for one in requests]
        step = max(reader.rows("examples") // SAMPLE, 1)
        rows = [
            {name: value and json.loads(value) for name, value in row.items()}
            for table in reader.chunks("examples", ["messages", "tools", "response_format", "settings"])
            for row in table.take(list(range(0, len(table), step))).to_pylist()
        ]
        openings = [(row["messages"] or [])[:-1] for row in rows]
        opening = _of_most(openings)
        return cls(
            chat=bool(_of_most(bool(row["messages"]) for row in rows)),
            opening=opening or _latest_of_one_wording(openings),
            opening_varies=not opening and bool(_of_most(map(bool, openings))),
            tools=_of_most(row["tools"] for row in rows),
            response_format=_of_most(row["response_format"] for row in rows),
            settings=_commonest_settings([row["settings"] or {} for row in rows]),
            patterns=patterns_of(requests),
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
        chat = self._chat
        messages = (*(chat.messages or ()), Message("user", request.prompt))
        return replace(request, prompt=None, messages=messages, tools=chat.tools, response_format=chat.response_format)


def _sample(reader: Reader) -> list[Request]:
    """Of the inputs that there are. The audio itself is not read."""
    step = max(reader.rows("examples") // PATTERNS_FROM, 1)
    tables = (table.take(list(range(0, len(table), step))) for table in reader.chunks("examples"))
    examples = (example for table in tables for example in examples_of(table))
    return [Request(audio="-") if row.audio else row.bare() for row in examples if row.stored_input()]


def _commonest(values: Iterable[Any]) -> tuple[Any, float]:
    """The value and its share."""
    counts = Counter(map(json.dumps, values))
    [(value, times)] = counts.most_common(1) or [("null", 0)]
    return json.loads(value), times / max(counts.total(), 1)


def _of_most(values: Iterable[Any]) -> Any:
    value, share = _commonest(values)
    return value if share > 0.5 else None


def _latest_of_one_wording(openings: list[list[Json]]) -> tuple[Json, ...]:
    """Where most chats open with a system prompt in which only a date or a name changes."""
    turns = ([Message.from_stored(turn) for turn in opening] for opening in openings)
    wordings = [
        [list(wording_of(turn.text or "")) for turn in opening]
        if all(turn.is_instruction for turn in opening)
        else None
        for opening in turns
    ]
    common = _of_most(wordings)
    return tuple(openings[len(wordings) - 1 - wordings[::-1].index(common)]) if common else ()


def _commonest_settings(rows: list[Json]) -> Json:
    kind, _ = _commonest(sorted(kind_of(row).items()) for row in rows)
    alike = [row for row in rows if kind_of(row) == dict(kind or ())]
    settings, _ = _commonest({name: value for name, value in row.items() if name != "max_tokens"} for row in alike)
    limit = _of_most(row.get("max_tokens") for row in alike)
    return without_texts(settings or {}) | ({"max_tokens": limit} if limit else {})

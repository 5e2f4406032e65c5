"""Which part of a request a student reads: the part that varies from one to the next."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

from smallfirst.core.files import Stored
from smallfirst.core.hashing import digest
from smallfirst.core.request import Request
from smallfirst.data.recognition import wording_of

SHARED = 0.5  # of the distinct inputs; a piece that more of them have belongs to the task
SHARED_INSTRUCTION = 0.05  # a system prompt may have had several versions
MIN_INPUTS = 5  # fewer say nothing about what is shared
NEEDED = 0.8  # of the task's own text, for a request to be of that task
MIN_TASK_CHARACTERS = 20
READ_CHARACTERS = 100_000  # from each end of a message

_BREAK = re.compile(r"\s*\n\s*|(?<=[.!?:])\s+|(?<=[。！？：])")


class _Piece(NamedTuple):
    key: str
    text: str
    instructs: bool


class Reading(Stored):
    """It keeps hashes of the shared sentences, and none of their text."""

    dropped: tuple[str, ...] = ()
    required: dict[str, int] = {}  # the pieces that most requests had, with their lengths
    instructed: bool = False  # whether any request had a system prompt
    frames: tuple[str, ...] = ()  # each set of tools, with the response format

    @classmethod
    def of(cls, requests: Sequence[Request]) -> "Reading":
        distinct = list({request.input_hash: request for request in requests}.values())
        pieces: dict[str, _Piece] = {}
        counts = Counter[str]()
        for request in distinct:
            of_request = {piece.key: piece for piece in _pieces(request)}
            pieces |= of_request
            counts.update(of_request.keys())
        shares = {key: times / len(distinct) for key, times in counts.items() if times >= MIN_INPUTS}
        return cls(
            dropped=tuple(sorted(key for key, share in shares.items() if share > _needed_share(pieces[key]))),
            required={key: len(pieces[key].text) for key, share in shares.items() if share > NEEDED},
            instructed=any(piece.instructs for piece in pieces.values()),
            frames=tuple(sorted(set(map(_frame, distinct)))),
        )

    @cached_property
    def _dropped(self) -> frozenset[str]:
        return frozenset(self.dropped)

    @cached_property
    def _least_of_task(self) -> float:
        characters = sum(self.required.values())
        return NEEDED * characters if characters >= MIN_TASK_CHARACTERS else 0

    def text(self, request: Request) -> str | None:
        """None for a request of another task, whose answer a student cannot know however familiar its words are."""
        messages = request.messages or ()
        if request.audio or any(message.text is None for message in messages) or _frame(request) not in self.frames:
            return None
        if not self.instructed and any(message.is_instruction and message.text for message in messages):
            return None
        pieces = list(_pieces(request))
        if sum(self.required.get(key, 0) for key in {piece.key for piece in pieces}) < self._least_of_task:
            return None
        return " ".join(piece.text for piece in pieces if piece.key not in self._dropped)


def _needed_share(piece: _Piece) -> float:
    return SHARED_INSTRUCTION if piece.instructs else SHARED


def _pieces(request: Request) -> Iterator[_Piece]:
    for message in request.chat(None):
        calls = (f"\n{call.name} {call.arguments}" for call in message.tool_calls)
        text = (message.text or "") + "".join(calls)
        if len(text) > 2 * READ_CHARACTERS:
            text = f"{text[:READ_CHARACTERS]}\n{text[-READ_CHARACTERS:]}"
        yield from _instructions(text) if message.is_instruction else _split(text, instructs=False)


@lru_cache(maxsize=64)
def _instructions(text: str) -> list[_Piece]:
    return _split(text, instructs=True)


def _split(text: str, instructs: bool) -> list[_Piece]:
    sentences = filter(None, map(str.strip, _BREAK.split(text)))
    return [
        _Piece(_instruction_key(piece) if instructs else digest(piece)[:12], piece, instructs) for piece in sentences
    ]


@lru_cache(maxsize=8192)
def _instruction_key(sentence: str) -> str:
    """A sentence of a system prompt stays the same one when a date or a name in it changes."""
    return digest(wording_of(sentence))[:12]


def _frame(request: Request) -> str:
    if not request.tools and not request.wants_json:
        return ""
    response_format = request.response_format.stored() if request.wants_json and request.response_format else None
    return digest(sorted(tool.name or "" for tool in request.tools or ()), response_format)[:12]

"""A text as the pieces that a value can be copied in, with the dates, times and numbers that stand among them."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

from smallfirst.students.fields.value_parsing import PARSERS, STATED_ORDER, Readings
from smallfirst.task.tokens import UNSPACED

MAX_CHARACTERS = 20_000  # a longer text is left to the next stage
MAX_OCCURRENCES = 20

# Digits part from letters, so that "7pm" and "EUR100" hold a number. A ruled line is one piece.
_PIECE = re.compile(rf"\d+|[^\W\d_{UNSPACED}]+|\n|([-=_*#+~])\1+|\S")

PieceRange = tuple[int, int]  # the first piece, and the one after the last


@dataclass(frozen=True)
class ParsedValue:
    """`readings` are by each of two conventions, such as the day first and the month first. Either may be None."""

    family: str  # of the spellings that share a convention
    readings: Readings


class Document:
    def __init__(self, text: str) -> None:
        self.is_whole = len(text) <= MAX_CHARACTERS
        self.text = text[:MAX_CHARACTERS]
        found = list(_PIECE.finditer(self.text))
        self.pieces = [piece[0] for piece in found]
        self.starts = [piece.start() for piece in found]
        self.ends = [piece.end() for piece in found]

    def __len__(self) -> int:
        return len(self.pieces)

    def written(self, span: PieceRange) -> str:
        return self.text[self.starts[span[0]] : self.ends[span[1] - 1]]

    @cached_property
    def values(self) -> dict[str, dict[PieceRange, ParsedValue]]:
        """For each of `number`, `date` and `time`."""
        values: dict[str, dict[PieceRange, ParsedValue]] = {kind: {} for kind in PARSERS}
        for kind, parser in PARSERS.items() if any(map(str.isdigit, self.pieces)) else ():
            for start, end, family, readings in parser(self.text):
                span = bisect_left(self.starts, start), bisect_left(self.starts, end)
                if readings != (None, None) and span[0] < span[1]:
                    values[kind][span] = ParsedValue(family, readings)
        return values

    def convention(self, kind: str, family: str) -> int | None:
        """The one that the text states, or else the one that all its unambiguous values of a family follow."""
        stated = {int(not found[1]) for found in STATED_ORDER.finditer(self.text)} if kind == "date" else set()
        followed = {
            int(value.readings[0] is None)
            for value in self.values[kind].values()
            if value.family == family and None in value.readings
        }
        return next(iter(known)) if len(known := stated | followed) == 1 else None if not known else -1

    @cached_property
    def words_before(self) -> list[tuple[str, str]]:
        """For each piece and for the end, the two words before it."""
        before = [("", "")]
        for piece in self.pieces:
            before.append((before[-1][1], piece.casefold()) if piece.isalpha() else before[-1])
        return before

    def occurrences(self, value: str, with_marks: bool) -> Iterator[PieceRange]:
        """Whatever the spacing and the case. Without marks, only letters and digits count."""
        joined, places, edges = self._with_marks if with_marks else self._without_marks
        wanted = "".join(part for part in value.casefold() if part.isalnum() or (with_marks and not part.isspace()))
        at, found = -1, 0
        while wanted and found < MAX_OCCURRENCES and (at := joined.find(wanted, at + 1)) >= 0:
            if at in edges and at + len(wanted) in edges:
                span = places[edges[at]], places[edges[at + len(wanted)] - 1] + 1
                found += 1
                yield span

    @cached_property
    def _with_marks(self) -> Any:
        return self._joined([place for place, piece in enumerate(self.pieces) if piece != "\n"])

    @cached_property
    def _without_marks(self) -> Any:
        return self._joined([place for place, piece in enumerate(self.pieces) if piece.isalnum()])

    def _joined(self, places: list[int]) -> tuple[str, list[int], dict[int, int]]:
        folded = [self.pieces[place].casefold() for place in places]
        edges = {at: number for number, at in enumerate(accumulate(map(len, folded), initial=0))}
        return "".join(folded), places, edges

"""A place where a task's requests differ, and what may stand there."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from smallfirst.core.files import Stored
from smallfirst.core.hashing import digest
from smallfirst.task.tokens import DATE, NUMBER, is_code, words

Kind = Literal["text", "choice", "date", "number", "id", "value"]

MOST = 0.99  # of a slot's values
MAX_CHOICES = 20
NEW_SHARE = 0.02  # of the values; where more were seen only once, new ones will keep coming (Good-Turing)
MAX_VALUE_WORDS = 6
MAX_VALUE_CHARACTERS = 200
NAME_MARKS = " -'’"

_ID = re.compile(r"#?[\w.:/@+=-]{1,200}")
_MARK = re.compile(r"[.!?:;] |\W")  # the end of a sentence is a mark of its own


class Slot(Stored):
    """A `choice` takes only the values that were recorded, and a `value` any short one that is like those."""

    kind: Kind = "text"
    choices: tuple[str, ...] = ()  # hashes, since a value may be personal
    words: int = 0
    marks: tuple[str, ...] = ()

    @classmethod
    def of(cls, values: Sequence[str], free: bool = False) -> "Slot":
        """From its value in each draw. The `free` slot holds the input itself."""
        counts = Counter(values)

        def mostly(pattern: re.Pattern[str]) -> bool:
            return sum(times for value, times in counts.items() if pattern.fullmatch(value)) >= MOST * len(values)

        if free:
            return cls()
        if mostly(DATE):
            return cls(kind="date")
        repeated = [value for value, times in counts.items() if times > 1]
        if 0 < len(repeated) <= MAX_CHOICES and len(counts) - len(repeated) <= NEW_SHARE * len(values):
            return cls(kind="choice", choices=tuple(sorted(map(value_hash, repeated))))
        if mostly(NUMBER):
            return cls(kind="number")
        if mostly(_ID) and 2 * sum(map(is_code, counts)) > len(counts):
            return cls(kind="id")
        short = [value for value in counts if _is_short(value)]
        if sum(counts[value] for value in short) < MOST * len(values):
            return cls()
        marks = {mark for value in short for mark in _MARK.findall(value)}
        return cls(kind="value", words=max(len(words(value)) for value in short) + 1, marks=tuple(sorted(marks)))

    def takes(self, value: str) -> bool:
        match self.kind:
            case "text":
                return True
            case "choice":
                return value_hash(value) in self.choices
            case "value":
                known = (mark in self.marks or mark in NAME_MARKS for mark in _MARK.findall(value))
                return len(value) <= MAX_VALUE_CHARACTERS and len(words(value)) <= self.words and all(known)
            case _:
                return bool({"date": DATE, "number": NUMBER, "id": _ID}[self.kind].fullmatch(value))


class SlotValue(NamedTuple):
    """A slot of one request. `name` is the same for every request of the task."""

    name: str
    slot: Slot
    value: str
    asked: bool  # whether it is in the user's last message
    role: str = ""


def value_hash(value: str) -> str:
    return _short_hash(value) if len(value) <= MAX_VALUE_CHARACTERS else digest(value)[:12]


@lru_cache(maxsize=4096)
def _short_hash(value: str) -> str:
    return digest(value)[:12]


def _is_short(value: str) -> bool:
    return len(value) <= MAX_VALUE_CHARACTERS and "\n" not in value and len(words(value)) <= MAX_VALUE_WORDS

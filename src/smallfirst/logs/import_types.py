"""What every source gives the importer, and what the user chose."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from smallfirst.core.example import Example
from smallfirst.core.formatting import count
from smallfirst.core.output import Output


class Scores(NamedTuple):
    quality: float
    value: float
    weight: float | None


@dataclass(slots=True)
class Entry:
    """One draw, with its outputs by model, cheapest first."""

    where: str
    example: Example
    outputs: dict[str, Output]
    scores: dict[str, Scores] = field(default_factory=dict)  # by model
    input_hash: str | None = None  # of an input that an export left out


@dataclass(frozen=True)
class CallFilter:
    """Which calls to import."""

    tasks: Sequence[str] = ()
    model: str | None = None
    since: float | None = None


class Skips(Counter[str]):
    """How many calls were passed over, by the reason."""

    def __str__(self) -> str:
        return "; ".join(f"{count(calls, 'call')} {reason}" for reason, calls in self.most_common())

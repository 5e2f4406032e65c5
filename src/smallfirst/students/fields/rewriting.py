"""How a part of a text becomes a field's value, and finding the parts from which a given value could have come."""

import datetime
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from smallfirst.students.fields.document import Document, PieceRange
from smallfirst.task.slots import value_hash

MAX_DAYS = 3660
MAX_CHARACTERS = 1000  # of a value

Conventions = Mapping[str, int]  # by `convention_keys`: the one that the last model has always followed


def _as_number(value: Decimal) -> int | float:
    return int(value) if value == value.to_integral_value() else float(value)


def _spaced(text: str) -> str:
    return " ".join(text.split())


# The plainest first, since that one is taken where several explain the same values.
_TEXTS: dict[str, Callable[[str], str]] = {
    "as written": lambda text: text,
    "on one line": _spaced,
    "lines joined": lambda text: ", ".join(filter(None, map(_spaced, text.splitlines()))),
    "lower": lambda text: _spaced(text).lower(),
    "upper": lambda text: _spaced(text).upper(),
    "title": lambda text: _spaced(text).title(),
    "snake": lambda text: "_".join(text.lower().replace("-", " ").split()),
    "without spaces": lambda text: "".join(text.split()),
    "without marks": lambda text: "".join(filter(str.isalnum, text)),
}
_NUMBERS: dict[str, Callable[[Decimal], Any]] = {
    "number": _as_number,
    "cents": lambda value: _as_number(100 * value),
    "digits": lambda value: f"{value:f}",
    "two decimals": lambda value: f"{value:.2f}" if value == round(value, 2) else None,
}
_FORMATS = {
    "date": ("%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%Y/%m/%d", "%Y-%m-%dT%H:%M:%S"),
    "time": ("%H:%M", "%H:%M:%S"),
}


class Rewriting(NamedTuple):
    """`days` is a number of days after the date in the field `after`, as in "Net 30"."""

    reads: Literal["text", "number", "date", "time", "days"]
    writes: str
    after: str = ""

    @property
    def plainness(self) -> int:
        return -[*_TEXTS, *_NUMBERS, *_FORMATS["date"], *_FORMATS["time"]].index(self.writes)

    def value(self, document: Document, span: PieceRange, conventions: Conventions, siblings: Mapping[str, Any]) -> Any:
        """None where the span is no such value, or is ambiguous."""
        if self.reads == "text":
            return _TEXTS[self.writes](document.written(span))
        kind = "number" if self.reads == "days" else self.reads
        if not (parsed := document.values[kind].get(span)):
            return None
        known = {reading for reading in parsed.readings if reading is not None}
        if len(known) == 1:
            return self._written(known.pop(), siblings)
        convention = document.convention(kind, parsed.family)
        if convention is None:
            keys = convention_keys(document, span, parsed.family)
            convention = next((conventions[key] for key in keys if key in conventions), -1)
        return None if convention < 0 else self._written(parsed.readings[convention], siblings)

    def _written(self, reading: Any, siblings: Mapping[str, Any]) -> Any:
        if self.reads == "number":
            return _NUMBERS[self.writes](reading)
        if self.reads != "days":
            return reading.strftime(self.writes)
        start = _moment(siblings.get(self.after), self.writes)
        if not start or reading % 1 or not 0 < reading <= MAX_DAYS or start.year > 9000:
            return None
        return (start + datetime.timedelta(int(reading))).strftime(self.writes)


def convention_keys(document: Document, span: PieceRange, family: str) -> tuple[str, str]:
    """A convention may hold for all values of a family, or only after certain words."""
    return family, value_hash(json.dumps([family, *document.words_before[span[0]]]))


class ValueSource(NamedTuple):
    """`vote` is the family and the convention, where only one of the two gives the value."""

    rewriting: Rewriting
    span: PieceRange
    vote: tuple[str, int] | None = None


def sources(document: Document, value: Any, siblings: Mapping[str, Any]) -> Iterator[ValueSource]:
    """Each way in which the value could have been copied."""
    if isinstance(value, bool) or not isinstance(value, str | int | float) or len(str(value)) > MAX_CHARACTERS:
        return
    if isinstance(value, str):
        for span in dict.fromkeys([*document.occurrences(value, True), *document.occurrences(value, False)]):
            written = document.written(span)
            yield from (ValueSource(Rewriting("text", name), span) for name, f in _TEXTS.items() if f(written) == value)
    wanted = list(_parsed_forms(value))
    for rewriting, reading in list(wanted):
        for name, other in siblings.items() if rewriting.reads == "date" else ():
            if (start := _moment(other, rewriting.writes)) and 0 < (days := (reading - start.date()).days) <= MAX_DAYS:
                wanted.append((Rewriting("days", rewriting.writes, name), Decimal(days)))
    for rewriting, reading in wanted:
        for span, parsed in document.values["number" if rewriting.reads == "days" else rewriting.reads].items():
            if reading in parsed.readings:
                is_telling = parsed.readings[0] != parsed.readings[1]
                yield ValueSource(
                    rewriting, span, (parsed.family, parsed.readings.index(reading)) if is_telling else None
                )


def _parsed_forms(value: str | int | float) -> Iterator[tuple[Rewriting, Any]]:
    """What a text would have to say, for each rewriting to give this value."""
    with suppress(ArithmeticError):
        number = Decimal(str(value))
        for name, write in _NUMBERS.items() if number.is_finite() and abs(number.adjusted()) < 20 else ():
            reading = number / 100 if name == "cents" else number
            if write(reading) == value:
                yield Rewriting("number", name), reading
    for form in _FORMATS["date"]:
        if moment := _moment(value, form):
            yield Rewriting("date", form), moment.date()
    for form in _FORMATS["time"]:
        if moment := _moment(value, form):
            yield Rewriting("time", form), moment.time()


def _moment(value: Any, form: str) -> datetime.datetime | None:
    return _strictly(value, form) if isinstance(value, str) and value[:2].isdigit() and len(value) < 20 else None


@lru_cache(maxsize=16_384)
def _strictly(text: str, form: str) -> datetime.datetime | None:
    try:
        moment = datetime.datetime.strptime(text, form)
    except ValueError:
        return None
    return moment if moment.strftime(form) == text else None

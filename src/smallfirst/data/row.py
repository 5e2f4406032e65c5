"""One record of a user's file, and how its columns are found."""

import datetime
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import zip_longest
from typing import Any

from smallfirst.core.errors import SmallfirstError

MAX_ROW_SIZE = 16 * 2**20  # characters
MAX_NESTING = 64
MISSING: Any = object()

# Sets of column names. A file serves if it has every column of one set.
Wanted = Sequence[Sequence[str]]


class WrittenFloat(float):
    """A JSON number that remembers its spelling, so that a reference of 3.00 stays 3.00."""

    written: str

    def __new__(cls, written: str) -> "WrittenFloat":
        number = super().__new__(cls, written)
        number.written = written
        return number


class Heading(str):
    """A column's name, which no other column has, with the header's cell: that may be empty, spaced or repeated."""

    written: str

    def __new__(cls, name: str, written: str = "") -> "Heading":
        heading = super().__new__(cls, name)
        heading.written = written
        return heading


@dataclass(frozen=True, slots=True)
class SheetPlace:
    part: str  # the sheet's file within the workbook
    header: int
    row: int


@dataclass(slots=True)
class Cells:
    """A table's row as its author wrote it."""

    header: list[str]
    names: list[str]
    texts: list[str]
    values: list[Any] | None = None  # in a workbook, with their types
    shown: Mapping[str, str] | None = None  # and by name, where a format shows them otherwise
    place: SheetPlace | None = None

    def by_name(self, typed: bool) -> dict[str, Any]:
        values = self.values if typed and self.values is not None else self.texts
        size = max([len(self.header), *(at for at, text in enumerate(self.texts, 1) if text.strip())])
        headings = _headings(tuple(self.header), tuple(self.names), size)
        return dict(zip_longest(headings, values[:size], fillvalue=None if values is self.values else ""))  # type: ignore[arg-type]


@lru_cache(maxsize=64)
def _headings(header: tuple[str, ...], names: tuple[str, ...], size: int) -> list[Heading]:
    columns = zip_longest(range(size), names, header, fillvalue="")
    return [Heading(name or f"Unnamed: {at}", written) for at, name, written in columns]


@dataclass(slots=True)
class Row:
    """Fields by name, or the reason why this record cannot be read."""

    where: str
    fields: Mapping[str, Any]
    problem: str | None = None
    repeated: tuple[str, ...] = ()  # names that several columns have; the later ones are numbered
    cells: Cells | None = None  # of which `fields` are the tidied form
    is_filler: bool = False  # a table's empty row, or its header again

    def own(self, typed: bool = False) -> Mapping[str, Any]:
        """The cells to give back to the user. With `typed`, a workbook's numbers and dates are such."""
        return self.cells.by_name(typed) if self.cells else self.fields

    def as_shown(self) -> "Row":
        """For a prompt, which gets 6.5% where the sheet shows that."""
        return replace(self, fields={**self.fields, **self.cells.shown}) if self.cells and self.cells.shown else self

    def error(self, message: str) -> SmallfirstError:
        return SmallfirstError(f"{self.where}: {message}")

    def get(self, name: str) -> Any:
        """The value of a column, or MISSING. A dotted name reaches into nested fields."""
        if self.repeated and plain(name) in map(plain, self.repeated):
            raise self.error(f"two columns are named {name!r}. Rename one.")
        fields = self.fields
        if name in fields:
            return fields[name]
        if "." in name:
            return _reach(fields, name)
        spelled = _spellings(tuple(fields)).get(plain(name))
        return MISSING if spelled is None else fields[spelled]

    @property
    def names(self) -> Collection[str]:
        """Of its columns, as `plain` spells them."""
        return _spellings(tuple(self.fields))

    def has(self, name: str) -> bool:
        return self.get(name) is not MISSING

    def first(self, *names: str) -> Any:
        """The first of these columns that is filled, or None."""
        return next((value for value in map(self.get, names) if not is_blank(value)), None)

    def text(self, *names: str) -> str | None:
        return as_text(self.first(*names)) or None

    def require(self, name: str, cure: str) -> Any:
        value = self.get(name)
        if value is MISSING:
            raise self.error(f"there is no column {name!r}. {listed(self.fields)} {cure}")
        return value


def names_in(rows: Iterable[Row]) -> set[str]:
    """`Row.names`, of any of them."""
    return set(map(plain, set[str]().union(*(row.fields for row in rows))))


def listed(columns: Iterable[str]) -> str:
    return f"The columns are: {', '.join(repr(name) for name in columns):.400}."


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """A column's name without its letter case and spacing."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


@lru_cache(maxsize=64)
def _spellings(names: tuple[str, ...]) -> dict[str, str]:
    """The first column under each plain name. A file's rows mostly have the same ones."""
    return {plain(name): name for name in reversed(names)}


def _reach(value: Any, name: str) -> Any:
    if isinstance(value, list):
        head, _, rest = name.partition(".")
        if head.isdecimal():
            item = value[int(head)] if int(head) < len(value) else MISSING
            return _reach(item, rest) if rest else item
        items = [_reach(item, name) for item in value]
        return MISSING if any(item is MISSING for item in items) else items
    if not isinstance(value, Mapping):
        return MISSING
    if name in value:
        return value[name]
    for key in value:
        if plain(key) == plain(name):
            return value[key]
    head, dot, rest = name.partition(".")
    return _reach(_reach(value, head), rest) if dot else MISSING


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if value is MISSING or value is None or type(value).__name__ in ("NAType", "NaTType"):  # those of pandas
        return True
    return isinstance(value, float) and value != value


def as_number(value: Any) -> Any:
    """A number that was written as text, with a decimal point or a decimal comma. Any other value stays as it is."""
    if not isinstance(value, str) or not re.fullmatch(r"\s*-?\d*[.,]?\d+([eE][+-]?\d+)?\s*", value):
        return value
    if re.fullmatch(r"\s*-?[1-9]\d{0,2},\d{3}\s*", value):
        raise ValueError(f"{value!r} may have a decimal comma or a thousands separator. Write it with a point")
    return float(value.replace(",", "."))


def respelled(value: Any) -> Any:
    """A value that survives being written as JSON again: a number such as 3.00 becomes its text."""
    if isinstance(value, list):
        return [*map(respelled, value)]
    return value.written if isinstance(value, WrittenFloat) else value


def as_text(value: Any) -> str:
    """A value as its author would write it."""
    if isinstance(value, str):
        return value
    if is_blank(value):
        return ""
    if isinstance(value, WrittenFloat):
        return value.written
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return str(value)

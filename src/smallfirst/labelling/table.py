"""The user's table: its rows as they are, and the distinct inputs among them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from smallfirst.batch.inputs import plain
from smallfirst.core.arrays import Ints
from smallfirst.core.destination import Destination
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.example import Example
from smallfirst.core.frames import free_name
from smallfirst.data.examples import BadRow, example_or_error
from smallfirst.data.failures import HOPELESS
from smallfirst.data.row import as_text
from smallfirst.data.source import Data, describe, folder_of, read_rows
from smallfirst.data.table_output import SHEET_ROWS, TABLES
from smallfirst.data.template import Template

MAX_ROWS = 5_000_000  # they are held in memory
SUFFIXES = (*TABLES, ".jsonl")


@dataclass(frozen=True)
class Table:
    template: Template
    rows: list[Mapping[str, Any]]
    places: list[int | BadRow]  # each row's among the inputs
    inputs: list[Example]

    @classmethod
    def read(cls, data: Data, text: str | None, encoding: str | None) -> "Table":
        template, rows = Template(text=text).for_data(partial(read_rows, data, encoding=encoding))
        table = cls(template, [], [], [])
        known: dict[str, int] = {}
        for number, row in enumerate(rows, 1):
            if number > MAX_ROWS:
                raise SmallfirstError(f"{describe(data)} has over {MAX_ROWS:,} rows. Use record, fit and run.")
            example = example_or_error(row, number, template, folder_of(data))
            if isinstance(example, Example) and known.setdefault(example.key, len(known)) == len(table.inputs):
                table.inputs.append(example)
            table.rows.append(row.fields)
            table.places.append(example if isinstance(example, BadRow) else known[example.key])
            if number == HOPELESS and not known:
                break
        if not known:
            first = table.places[0] if table.places else None
            raise SmallfirstError(first.error if isinstance(first, BadRow) else f"{describe(data)} has no rows.")
        return table

    @property
    def copies(self) -> Ints:
        """How many rows have each input."""
        return np.bincount([place for place in self.places if isinstance(place, int)])

    def require_room_in(self, out: Destination) -> None:
        if out.path.suffix.lower() not in SUFFIXES:
            raise SmallfirstError(f"-o is {out.path}. Name a file that ends in {', '.join(SUFFIXES)}.")
        if out.path.suffix.lower() == ".xlsx" and len(self.rows) >= SHEET_ROWS:
            raise SmallfirstError(f"A sheet holds {SHEET_ROWS - 1:,} rows, and there are more. Write a .csv.")

    def beside(self, added: Mapping[str, Sequence[Any]]) -> dict[str, Sequence[Any]]:
        """The table's own columns, and then these."""
        names = dict.fromkeys(name for row in self.rows for name in row)
        own: dict[str, Sequence[Any]] = {name: [row.get(name) for row in self.rows] for name in names}
        return own | {free_name(name, names): values for name, values in added.items()}


def write_table(out: Destination, columns: Mapping[str, Sequence[Any]]) -> None:
    suffix = out.path.suffix.lower()
    with out.replacing() as file:
        if suffix == ".jsonl":
            lines = (dict(zip(columns, map(plain, row), strict=True)) for row in zip(*columns.values(), strict=True))
            file.writelines(json.dumps(line).encode() + b"\n" for line in lines)
            return
        typed = {name: _typed(values, suffix) for name, values in columns.items()}
        try:
            rows = map(list, zip(*(values for _, values in typed.values()), strict=True))
            TABLES[suffix](file, {name: kind for name, (kind, _) in typed.items()}, rows)
        except OverflowError as error:
            raise SmallfirstError(
                f"{out.path} cannot hold {error}. Repeat the command with a .csv of that name: nothing is paid twice."
            ) from None


def _typed(values: Sequence[Any], suffix: str) -> tuple[pa.DataType, Sequence[Any]]:
    """Numbers and dates stay such where the format has types."""
    try:
        kind = pa.array(values).type if suffix in (".parquet", ".xlsx") else pa.string()
    except (pa.ArrowException, OverflowError):
        kind = pa.string()
    unfit = suffix == ".xlsx" and (pa.types.is_nested(kind) or pa.types.is_binary(kind) or getattr(kind, "tz", None))
    if kind == pa.string() or unfit:
        return pa.string(), [None if value is None else as_text(value) for value in values]
    return kind, values

"""The user's table: its rows as they are, and the distinct inputs among them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from smallfirst.core.arrays import Ints
from smallfirst.core.dataframes import free_name
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.example import Example
from smallfirst.core.messages import ResponseFormat
from smallfirst.data.data_sources import Data, describe, folder_of, read_rows
from smallfirst.data.failed_rows import HOPELESS
from smallfirst.data.row import Row, SheetPlace
from smallfirst.data.row_to_example import BadRow, example_or_error
from smallfirst.data.template import Template

MAX_ROWS = 5_000_000  # they are held in memory


@dataclass(frozen=True)
class InputTable:
    data: Data
    stamp: tuple[int, int] | None  # its file's size and time, when it was read
    template: Template
    rows: list[Row]
    places: list[int | BadRow | None]  # each row's among the inputs, and None for an empty row
    inputs: list[Example]

    @classmethod
    def read(
        cls,
        data: Data,
        text: str | None,
        encoding: str | None,
        header: int | None,
        system: str | None = None,
        response_format: ResponseFormat | None = None,
        limit: int | None = None,
    ) -> "InputTable":
        stamp = _stamp(data)
        read = partial(read_rows, data, encoding=encoding, header=header, fillers=True)
        template, rows = Template(text=text).for_data(read)
        table = cls(data, stamp, template, [], [], [])
        known: dict[str, int] = {}
        for number, row in enumerate(rows, 1):
            if limit and table.size >= limit:
                break
            if number > MAX_ROWS:
                raise SmallfirstError(f"{describe(data)} has over {MAX_ROWS:,} rows. Use record, fit and run.")
            table.rows.append(row)
            if row.is_filler:
                table.places.append(None)
                continue
            example = example_or_error(row, number, template, folder_of(data))
            if isinstance(example, Example) and (system or response_format):
                example = _asked(example, system, response_format)
            if isinstance(example, Example) and known.setdefault(example.key, len(known)) == len(table.inputs):
                table.inputs.append(example)
            table.places.append(example if isinstance(example, BadRow) else known[example.key])
            if number == HOPELESS and not known:
                break
        if not known:
            first = next(filter(None, table.places), None)
            raise SmallfirstError(first.error if isinstance(first, BadRow) else f"{describe(data)} has no rows.")
        return table

    @property
    def copies(self) -> Ints:
        """How many rows have each input."""
        return np.bincount([place for place in self.places if isinstance(place, int)])

    @property
    def size(self) -> int:
        """Without its empty rows."""
        return len(self.places) - self.places.count(None)

    @property
    def sheet(self) -> SheetPlace | None:
        cells = self.rows[0].cells
        return cells.place if cells else None

    def unchanged_file(self) -> Path:
        """For reading it again."""
        if _stamp(self.data) != self.stamp:
            raise SmallfirstError(f"{describe(self.data)} has changed. Repeat the command: nothing is paid twice.")
        return Path(describe(self.data))

    def columns(self, typed: bool) -> dict[str, Sequence[Any]]:
        rows = [row.own(typed) for row in self.rows]
        return {name: [row.get(name) for row in rows] for name in dict.fromkeys(chain.from_iterable(rows))}

    def renamed(self, added: Mapping[str, Sequence[Any]]) -> dict[str, Sequence[Any]]:
        """These columns, under names that the table's own leave free."""
        names = set[str]().union(*(row.fields for row in self.rows))
        free: dict[str, Sequence[Any]] = {}
        for name, values in added.items():
            free[free_name(name, {*names, *free})] = values
        return free


def _asked(example: Example, system: str | None, response_format: ResponseFormat | None) -> Example:
    if example.audio:
        raise SmallfirstError("--system and --schema are for text, and this data is audio. Drop them.")
    if system and example.messages and example.messages[0].is_instruction:
        raise SmallfirstError("These rows have system prompts of their own. Drop --system.")
    wanted = response_format or example.response_format
    return replace(example, prompt=None, messages=example.chat(system), response_format=wanted)


def _stamp(data: Data) -> tuple[int, int] | None:
    if not isinstance(data, str | os.PathLike) or not Path(data).is_file():
        return None
    status = Path(data).stat()
    return status.st_size, status.st_mtime_ns

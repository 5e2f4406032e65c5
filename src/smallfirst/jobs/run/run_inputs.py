"""The inputs of `run` and of the proxy's jobs."""

import math
import os
from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from smallfirst.core.errors import SmallfirstError
from smallfirst.data.data_sources import Data, is_piped
from smallfirst.data.failed_rows import HOPELESS
from smallfirst.data.row import Row, as_text
from smallfirst.data.row_to_example import BadRow, stream_rows
from smallfirst.data.template import Template
from smallfirst.jobs.run.resumable_output import Input

COUNTED_UP_TO = 4 * 2**20  # bytes; a larger file starts at once, without a time left


def read_inputs(
    data: Data,
    template: Template,
    encoding: str | None,
    carried_beside: Collection[str] | None = None,
    header: int | None = None,
) -> tuple[Iterator[Input], int | None]:
    """The inputs, and their number where that is quick to tell. A mistake in the whole file shows before models load.

    With `carried_beside`, each row's columns come along, renamed where they clash with one of those.
    """
    total = None
    piped = is_piped(data)
    if (
        isinstance(data, str | os.PathLike)
        and not piped
        and Path(data).is_file()
        and Path(data).stat().st_size <= COUNTED_UP_TO
    ):
        total = sum(1 for _ in stream_rows(data, template, encoding=encoding, header=header))
    inputs = (
        (example, {} if carried_beside is None else _carried(row, {"error", *carried_beside}))
        for row, example in stream_rows(data, template, encoding=encoding, header=header)
    )
    if piped:  # which may wait for an answer before it gives more
        return inputs, None
    first = []
    for given in inputs:
        first.append(given)
        if not isinstance(given[0], BadRow) or len(first) == HOPELESS:
            break
    if isinstance(first[-1][0], BadRow) and isinstance(first[0][0], BadRow):
        raise SmallfirstError(first[0][0].error)
    return chain(first, inputs), total


def plain(value: Any) -> Any:
    """A column's value as JSON can hold it. A number that JSON would spell otherwise, such as 3.00, becomes text."""
    if isinstance(value, dict):
        return {str(name): plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return [*map(plain, value)]
    if isinstance(value, float):
        return as_text(value) or None if as_text(value) != repr(value) or math.isinf(value) else value
    return value if value is None or isinstance(value, str | int) else as_text(value)


def _carried(row: Row, taken: Collection[str]) -> dict[str, Any]:
    carried = {}
    for name, value in row.own().items():
        name = str(name)
        if name != "id" and (name in row.fields or value):  # an empty cell under no name is the table's margin
            while name in taken or name in carried:
                name = f"input_{name}"
            carried[name] = plain(value)
    return carried

"""A recording's tables as lookups on disk, for jobs that walk its examples a chunk at a time."""

from collections.abc import Callable, Sequence
from typing import Any

from smallfirst.core.scratch import Scratch
from smallfirst.recording.recording import Reader


def lookup(reader: Reader, table: str, columns: Sequence[str], value: Callable[..., Any]) -> Scratch:
    """By the first of `columns`, what `value` makes of the others."""
    values = Scratch()
    for chunk in reader.chunks(table, columns):
        values.update((key, value(*rest)) for key, *rest in zip(*chunk.to_pydict().values(), strict=True))
    return values

"""A recording's other tables, row by row beside its examples, for jobs that cannot hold them in memory."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import pyarrow as pa

from smallfirst.core.arrow_columns import evenly, values_of
from smallfirst.core.disk_sort import DiskSort, hashed_places
from smallfirst.recording.parquet_parts import aligned, selected_schema
from smallfirst.recording.reader import CHUNK, RecordingReader


class AlignedTable:
    """For each example, the table's latest row that has its value in the first of `columns`, or else nulls.

    It shows the table as it was when this was made, and can be read any number of times.
    """

    def __init__(self, reader: RecordingReader, table: str, columns: Sequence[str]) -> None:
        self._reader = RecordingReader(reader.path, reader.manifest)
        self._table = table
        self._columns = columns
        self._key = columns[0]
        self._schema = selected_schema(table, columns)
        self._size = reader.rows("examples")
        self._joined = None if not reader.rows(table) or self._is_in_step() else self._join()

    def _is_in_step(self) -> bool:
        """Whether it has each example's row in that example's place, as after `import`."""
        if self._reader.rows(self._table) != self._size:
            return False
        sides = (evenly(self._reader.chunks(name, [self._key]), CHUNK) for name in ("examples", self._table))
        return all(ours.equals(theirs) for ours, theirs in zip_longest(*sides))

    def _join(self) -> DiskSort:
        wanted = DiskSort(pa.schema({self._key: pa.string(), "place": pa.float64()}))
        first = 0
        for chunk in self._reader.chunks("examples", [self._key]):
            places = np.arange(first, first := first + len(chunk)) / self._size
            wanted.add(chunk.append_column("place", pa.array(places)), hashed_places(chunk[self._key]))
        stored = DiskSort(self._schema)
        for chunk in self._reader.chunks(self._table, self._columns):
            stored.add(chunk, hashed_places(chunk[self._key]))
        joined = DiskSort(self._schema)
        ranges = max(wanted.needed_ranges, stored.needed_ranges)
        for keys, rows in zip(wanted.ranges(ranges), stored.ranges(ranges), strict=True):
            # Many examples may share one long output.
            for some in evenly([keys], max(len(rows), CHUNK)):
                joined.add(aligned(rows, self._key, some[self._key]), some["place"].to_numpy())
        return joined

    def chunks(self, rows: int = CHUNK) -> Iterator[pa.Table]:
        """Each has that many rows, but the last."""
        if self._joined:
            return evenly(self._joined.ranges(), rows)
        if self._reader.rows(self._table):
            return evenly(self._reader.chunks(self._table, self._columns, rows), rows)
        sizes = (min(rows, self._size - first) for first in range(0, self._size, rows))
        return (self._schema.empty_table().take(pa.nulls(size, pa.int64())) for size in sizes)

    def rows(self, *names: str) -> Iterator[tuple[Any, ...]]:
        for chunk in self.chunks():
            yield from zip(*(values_of(chunk[name]) for name in names), strict=True)

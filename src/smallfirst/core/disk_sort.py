"""Sorting more rows than fit in memory."""

import mmap
import tempfile
import weakref
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from smallfirst.core.arrays import Floats

RUN_BYTES = 2**23  # that are sorted at once
_PLACE = "place in the order"


class DiskSort:
    """Rows in the order of their places, which lie about evenly in [0, 1). Equal places keep the order they came in."""

    def __init__(self, schema: pa.Schema) -> None:
        self._schema = schema.append(pa.field(_PLACE, pa.float64()))
        self._held = [self._schema.empty_table()]
        self._held_bytes = 0
        self._runs: list[slice] = []
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close)

    @property
    def needed_ranges(self) -> int:
        return len(self._runs) + 1

    def add(self, table: pa.Table, places: Floats) -> None:
        self._held.append(table.append_column(_PLACE, pa.array(places, pa.float64())))
        self._held_bytes += self._held[-1].nbytes
        if self._held_bytes >= RUN_BYTES:
            self._spill()

    def _spill(self) -> None:
        start = self._file.tell()
        with pa.ipc.new_stream(self._file, self._schema) as stream:
            stream.write_table(_in_order(self._held).combine_chunks())
        self._file.flush()
        self._runs.append(slice(start, self._file.tell()))
        self._held = [self._schema.empty_table()]
        self._held_bytes = 0

    def ranges(self, number: int | None = None) -> Iterator[pa.Table]:
        """The rows of each of that many equal parts of [0, 1). By default each is about as large as a run."""
        number = number or self.needed_ranges
        if self._runs and self._held_bytes:
            self._spill()
        held = _in_order(self._held)
        for part in range(number):
            bounds = part / number, (part + 1) / number
            pieces = [_between(self._mapped(run), bounds) for run in self._runs]
            yield _in_order([*pieces, _between(held, bounds)]).drop_columns(_PLACE)

    def _mapped(self, run: slice) -> pa.Table:
        """Mapped anew each time, since pages that were read count as memory until the mapping is dropped."""
        content = pa.py_buffer(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))
        return pa.ipc.open_stream(content[run]).read_all()


def _between(run: pa.Table, bounds: tuple[float, float]) -> pa.Table:
    """A copy, so that it does not keep a mapping open."""
    return run.take(np.arange(*np.searchsorted(run[_PLACE].to_numpy(), bounds)))


def _in_order(tables: list[pa.Table]) -> pa.Table:
    table = pa.concat_tables(tables)
    return table.take(np.argsort(table[_PLACE].to_numpy(), kind="stable"))


def hashed_places(keys: pa.ChunkedArray) -> Floats:
    """Equal keys get equal places, within one process."""
    hashes = np.fromiter(map(hash, keys.to_pylist()), np.int64, len(keys))
    return np.asarray((hashes & (2**48 - 1)) / 2**48)

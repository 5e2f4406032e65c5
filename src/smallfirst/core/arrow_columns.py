"""Between Arrow's columns and Python's values. Most columns are empty, and those cost nothing here."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def table_of(columns: Mapping[str, Any], schema: pa.Schema) -> pa.Table:
    """From lists or Arrow's own arrays. A column that is left out is empty."""
    size = next(len(values) for values in columns.values() if values is not None)
    arrays = []
    for name, kind in zip(schema.names, schema.types, strict=True):
        values = columns.get(name)
        if values is None or (size and values[0] is None and set(map(type, values)) == {type(None)}):
            values = pa.nulls(size, kind)
        arrays.append(values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values, kind))
    return pa.Table.from_arrays(arrays, schema=schema)


def values_of(column: pa.Array | pa.ChunkedArray) -> list[Any]:
    if column.null_count == len(column):
        return [None] * len(column)
    kind = column.type
    if column.null_count:
        return list(column.to_pylist())
    if pa.types.is_large_list(kind):
        items = values_of(pc.list_flatten(column))
        ends = np.cumsum(pc.list_value_length(column).to_numpy()).tolist()
        return [items[start:end] for start, end in pairwise([0, *ends])]
    return list(column.to_numpy(zero_copy_only=False).tolist() if pa.types.is_floating(kind) else column.to_pylist())


def filled_columns(table: pa.Table | pa.RecordBatch) -> dict[str, list[Any]]:
    named = zip(table.schema.names, table.columns, strict=True)
    return {name: values_of(column) for name, column in named if column.null_count < len(column)}


def records_of(columns: Mapping[str, Sequence[Any]], size: int) -> list[dict[str, Any]]:
    """A dict for each row, without its empty values."""
    records: list[dict[str, Any]] = [{} for _ in range(size)]
    for name, values in columns.items():
        for record, value in zip(records, values, strict=True):
            if value is not None:
                record[name] = value
    return records


def evenly(tables: Iterable[pa.Table], rows: int) -> Iterator[pa.Table]:
    """The same rows in tables of that size, but the last."""
    rest = None
    for table in tables:
        rest = table if rest is None or not len(rest) else pa.concat_tables([rest, table])
        while len(rest) >= rows:
            yield rest.slice(0, rows)
            rest = rest.slice(rows)
    if rest is not None and len(rest):
        yield rest

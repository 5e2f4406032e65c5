"""The Parquet tables of a recording."""

import json
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from smallfirst.core.arrow_columns import filled_columns, records_of, table_of
from smallfirst.core.errors import SmallfirstError, first_line
from smallfirst.core.example import STRUCTURED, Example
from smallfirst.core.hashing import digests
from smallfirst.core.json_writer import dumped
from smallfirst.core.output import Output
from smallfirst.core.output_table import SCHEMA, Outputs
from smallfirst.recording.manifest import ParquetPart

JSON_COLUMNS = ("messages", "tools", "response_format", "columns", "settings")
SCHEMAS = {
    "examples": pa.schema(
        {
            "id": pa.string(),
            "key": pa.string(),  # joins the outputs
            "case": pa.string(),  # joins the qualities, which also depend on the references
            "input_hash": pa.string(),
            "split": pa.string(),
            "group": pa.string(),
            "prompt": pa.large_string(),
            "audio": pa.string(),
            **dict.fromkeys(JSON_COLUMNS, pa.large_string()),
            "references": pa.large_list(pa.large_string()),
            "time": pa.timestamp("us", "UTC"),
            "served_by": pa.string(),
            "random": pa.bool_(),
        }
    ),
    "outputs": SCHEMA.insert(0, pa.field("key", pa.string())),
    "quality": pa.schema({"case": pa.string(), **dict.fromkeys(("quality", "value", "weight"), pa.float64())}),
    "uncertainty": pa.schema(
        {"case": pa.string(), **dict.fromkeys(("confidence", "entropy", "mutual_information", "seconds"), pa.float64())}
    ),
}


class MissingPart(SmallfirstError):
    """A part that the manifest lists cannot be read."""


def schema_of(table: str) -> pa.Schema:
    return SCHEMAS[table.partition("/")[0]]


def read_parts(
    folder: Path, table: str, parts: Sequence[ParquetPart], columns: Sequence[str] | None = None
) -> pa.Table:
    return pa.concat_tables(
        [selected_schema(table, columns).empty_table(), *read_chunks(folder, table, parts, columns, None)]
    )


def selected_schema(table: str, columns: Sequence[str] | None) -> pa.Schema:
    return pa.schema([schema_of(table).field(name) for name in columns or schema_of(table).names])


def read_chunks(
    folder: Path, table: str, parts: Sequence[ParquetPart], columns: Sequence[str] | None, rows: int | None
) -> Iterator[pa.Table]:
    """At most `rows` at a time, or else a part at a time."""
    schema = selected_schema(table, columns)
    for part in parts:
        path = folder / table / part.file
        try:
            with pq.ParquetFile(path, page_checksum_verification=True, pre_buffer=False) as file:
                stored = file.schema_arrow.names
                if schema_of(table).names[0] not in stored or file.metadata.num_rows != part.rows:
                    raise ValueError("it is not the table that the manifest lists")
                names = [name for name in schema.names if name in stored]
                for batch in file.iter_batches(rows, columns=names, use_threads=False) if rows else [file.read(names)]:
                    # A part written before a column existed has nothing in it.
                    filled = [batch[f.name] if f.name in names else pa.nulls(len(batch), f.type) for f in schema]
                    yield pa.table(filled, schema=schema)
        except (pa.ArrowException, OSError, KeyError, ValueError) as error:
            raise MissingPart(
                f"{path} is missing or damaged ({first_line(error)}). "
                "Restore it from a copy, or record to a new folder."
            ) from None


def aligned(table: pa.Table, column: str, keys: pa.ChunkedArray) -> pa.Table:
    """A row of `table` for each key: the one written last, or nulls."""
    from_end = pc.index_in(keys, value_set=table[column].combine_chunks()[::-1])
    return table.take(pc.subtract(table.num_rows - 1, from_end))


def examples_table(
    examples: Sequence[Example], keys: Sequence[str] | None = None, input_hashes: Sequence[str] | None = None
) -> pa.Table:
    keys = keys or [example.key for example in examples]
    plain = ("id", "split", "group", "prompt", "audio", "references", "served_by", "random", "columns", *STRUCTURED)
    columns: dict[str, Any] = {name: list(map(attrgetter(name), examples)) for name in plain}
    if any(columns[name].count(None) < len(examples) for name in STRUCTURED):
        inputs = [example.stored_input() for example in examples]
        columns |= {name: _texts([stored.get(name) for stored in inputs], json.dumps) for name in STRUCTURED}
    # Traffic that had no settings says so, since an empty value means that they are unknown.
    settings = [dict(example.settings) if example.settings or example.time else None for example in examples]
    columns |= {"settings": _texts(settings, json.dumps), "columns": _texts(columns["columns"], dumped)}
    columns |= {
        "key": keys,
        "case": digests(keys, columns["references"]),
        "input_hash": input_hashes or [example.input_hash for example in examples],
        "time": [None if example.time is None else round(example.time * 1e6) for example in examples],
    }
    return table_of(columns, SCHEMAS["examples"])


def _texts(values: Sequence[Any], write: Callable[[Any], str | bytes]) -> list[str | bytes | None]:
    return [None if value is None else write(value) for value in values]


def examples_of(table: pa.Table) -> Iterator[Example]:
    seconds = pc.divide(table["time"].cast(pa.int64()), 1e6)
    table = table.drop_columns(["case", "input_hash", "time"]).append_column("time", seconds)
    for batch in table.rename_columns({"key": "draw_key"}).to_batches(max_chunksize=1024):
        columns = filled_columns(batch)
        for name in columns.keys() & set(JSON_COLUMNS):
            columns[name] = [text and json.loads(text) for text in columns[name]]
        columns["references"] = [tuple(several or ()) for several in columns.get("references") or [()] * len(batch)]
        columns["settings"] = [given or {} for given in columns.get("settings") or [None] * len(batch)]
        structured = not columns.keys().isdisjoint(STRUCTURED)
        yield from (Example.from_dict(row) if structured else Example(**row) for row in records_of(columns, len(batch)))


def outputs_table(keys: Sequence[str], outputs: Sequence[Output]) -> pa.Table:
    return Outputs.of(outputs).table.add_column(0, "key", pa.array(keys, pa.string()))

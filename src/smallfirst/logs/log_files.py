"""From files to records, whichever way they were saved. One record is in memory at a time, where the file allows."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from smallfirst.core.errors import SmallfirstError
from smallfirst.data.data_sources import read_rows, require_file
from smallfirst.data.json_files import json_row, stream_json
from smallfirst.data.row import Row
from smallfirst.logs.log_registry import is_log
from smallfirst.logs.logged_call import session_in
from smallfirst.logs.message_shapes import object_in
from smallfirst.logs.otel_spans import spans_in

TABLES = (".csv", ".tsv", ".xlsx", ".parquet")
SUFFIXES = (".json", ".jsonl", ".ndjson", ".log", ".gz", *TABLES)
# A table of logs has one of these sets of columns.
HEADERS = [["call_type"], ["response", "model"], ["input", "output"], ["messages"], ["context.span_id"], ["attributes"]]


def files_at(path: Path) -> list[Path]:
    """A file, or the logs below a folder, as a bucket's copy holds them."""
    if not path.is_dir():
        return [require_file(path)]
    visible = (file for file in path.rglob("*") if not any(part[0] == "." for part in file.relative_to(path).parts))
    files = sorted(file for file in visible if file.is_file() and file.suffix.lower() in SUFFIXES)
    if not files:
        raise SmallfirstError(f"{path} is a folder without logs. Give files that end in {', '.join(SUFFIXES)}.")
    return files


def read_records(path: Path, encoding: str | None) -> Iterator[Row]:
    if path.suffix.lower() not in TABLES:
        for row in stream_json(path, encoding):
            yield from unwrapped(row)
        return
    try:
        yield from read_rows(path, HEADERS, "prompt", encoding)
    except SmallfirstError as error:
        problem, is_header, _ = str(error).partition(" Rename a column, or")
        if not is_header:
            raise
        columns = problem[problem.index("The columns are") :]
        raise SmallfirstError(f"{path} is no known log. {columns} Name the answers' column with --answer.") from None


def unwrapped(row: Row) -> Iterator[Row]:
    """The records within an envelope of spans, a page of an API, or a trace with its observations."""
    try:
        inner = _inner_records(row)
    except (LookupError, TypeError, AttributeError, ValueError):
        yield Row(row.where, {}, "it is not in the shape of OTLP's JSON. Mend or remove it.")
        return
    if inner is None:
        yield row
    for number, record in enumerate(inner or (), 1):
        yield from unwrapped(json_row(f"{row.where}, item {number}", record, ""))


def _inner_records(row: Row) -> list[Any] | None:
    fields = row.fields
    if "outputs" in fields or "custom_id" in fields:
        return None
    if fields.keys() & {"resourceSpans", "resource_spans", "batches"}:
        return list(spans_in(dict(fields)))
    for name in ("observations", "data"):
        if _are_records(fields.get(name)) and (name == "observations" or "id" not in fields):
            # A trace names the session of its observations.
            session = session_in(fields, object_in(fields.get("trace"))) if name == "observations" else None
            return [record | {"sessionId": session} if session else record for record in fields[name]]
    lists = [value for value in fields.values() if isinstance(value, list)]
    is_wrapper = len(lists) == 1 and _are_records(lists[0]) and "id" not in fields
    return lists[0] if is_wrapper and not row.has("outputs") and not is_log(row) else None


def _are_records(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)

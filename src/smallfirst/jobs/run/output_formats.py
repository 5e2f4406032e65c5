"""Where a job's lines go: JSON Lines, a pipe, or a table that is made from them once they are whole."""

import json
import queue
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from smallfirst.core.destination_file import DestinationFile, require_not_an_input
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.files import only_writer
from smallfirst.core.json_writer import encoded
from smallfirst.data.data_sources import PIPE, Data
from smallfirst.data.row import as_text
from smallfirst.data.table_writers import SHEET_ROWS, TABLES, Columns
from smallfirst.jobs.run.resumable_output import Input, JobSummary, LineJob, OutputLine, has_journal, write_lines

PAUSE = 0.05  # seconds without input, after which a pipe's rows are run as they are


def is_pipe(out: Path) -> bool:
    return str(out) in (PIPE, "/dev/stdout")


def hidden(out: Path, suffix: str) -> Path:
    return out.with_name(f".{out.name}.{suffix}")


def require_another_file(data: Data, out: Path) -> None:
    if out.is_dir():
        raise SmallfirstError(f"{out} is a folder. Name a file for -o.")
    if not is_pipe(out):
        overflow = [_overflow_of(out)] if out.suffix.lower() == ".xlsx" else []
        for path in (out, hidden(out, "jsonl"), hidden(out, "scores"), *overflow):
            require_not_an_input(path, [data])


def deliver(work: LineJob, inputs: Iterator[Input], total: int | None, columns: Columns, tally: JobSummary) -> None:
    """Write to `tally.path`. `columns` are the job's own."""
    out = tally.path
    if is_pipe(out):
        for window in _arrivals(inputs, work.window):
            lines = work.lines(window)
            sys.stdout.write(encoded(lines).decode())
            sys.stdout.flush()
            tally.add(lines)
        return
    with only_writer(hidden(out, "lock"), out):
        if out.suffix.lower() in TABLES:
            _deliver_table(work, inputs, total, columns, tally)
        else:
            write_lines(work, inputs, total, out, tally)


def _deliver_table(
    work: LineJob, inputs: Iterator[Input], total: int | None, columns: Columns, tally: JobSummary
) -> None:
    out = tally.path
    lines = hidden(out, "jsonl")
    table = DestinationFile(out, "table of answers")
    if out.exists() and out.stat().st_size and not lines.exists():
        raise SmallfirstError(f"{out} exists, and no earlier run made it. Delete it, or choose another -o.")
    table.check()
    if out.suffix.lower() == ".xlsx" and (total or 0) >= SHEET_ROWS:
        raise SmallfirstError(f"A sheet holds {SHEET_ROWS - 1:,} rows, and there are {total:,}. Write a .csv.")
    if not out.exists() and table.was_written():  # deleting the table starts afresh, as for JSON Lines
        if has_journal(lines):
            lines.unlink(missing_ok=True)
        table.drop_receipt()
    write_lines(work, inputs, total, lines, tally)
    try:
        tally.guarded_cells = _tabulate(lines, columns, table)
    except OverflowError as error:
        overflow = DestinationFile(_overflow_of(out), "table of answers that no sheet holds")
        try:
            _tabulate(lines, columns, overflow)
        except SmallfirstError:
            raise SmallfirstError(
                f"{out} cannot hold {error}, and {overflow.path} is taken. Move that file and repeat the command: "
                "finished work is kept."
            ) from None
        raise SmallfirstError(f"{out} cannot hold {error}. The answers are in {overflow.path} instead.") from None


def _overflow_of(out: Path) -> Path:
    return out.with_name(f"{out.name}.csv")


def _tabulate(lines: Path, columns: Columns, table: DestinationFile) -> int:
    names = {"id": pa.string(), **columns, "error": pa.string()}
    for line in read_lines(lines):
        names |= {name: pa.string() for name in line if name not in names}
    rows = ([_cell(line.get(name), kind) for name, kind in names.items()] for line in read_lines(lines))
    with table.replacing() as file:
        return TABLES[table.path.suffix.lower()](file, names, rows)


def _arrivals(inputs: Iterator[Input], most: int) -> Iterator[list[Input]]:
    """Whatever has come in, so that a program which waits for each answer gets it."""
    waiting: queue.Queue[Input | BaseException | None] = queue.Queue(most)

    def read() -> None:
        try:
            for given in inputs:
                waiting.put(given)
            waiting.put(None)
        except BaseException as error:
            waiting.put(error)

    threading.Thread(target=read, daemon=True).start()
    window: list[Input] = []
    while True:
        try:
            given = waiting.get(timeout=PAUSE if window else None)
        except queue.Empty:
            yield window
            window = []
            continue
        window += [given] if isinstance(given, tuple) else []
        if window and (len(window) == most or not isinstance(given, tuple)):
            yield window
            window = []
        if isinstance(given, BaseException):
            raise given
        if given is None:
            return


def read_lines(path: Path) -> Iterator[OutputLine]:
    with path.open("rb") as file:
        yield from map(json.loads, file)


def _cell(value: Any, kind: pa.DataType) -> Any:
    return as_text(value) if value is not None and kind == pa.string() else value

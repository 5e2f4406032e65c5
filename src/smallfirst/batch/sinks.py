"""Where a job's lines go: JSON Lines, a pipe, or a table that is made from them once they are whole."""

import json
import os
import queue
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from smallfirst.batch.lines import Input, Line, Tally, Work, encoded, write_lines
from smallfirst.batch.table_output import SHEET_ROWS, TABLES, Columns
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.files import only_writer, replacing
from smallfirst.core.hashing import file_hash
from smallfirst.data.row import as_text
from smallfirst.data.source import PIPE, Data

PAUSE = 0.05  # seconds without input, after which a pipe's rows are run as they are


def is_pipe(out: Path) -> bool:
    return str(out) in (PIPE, "/dev/stdout")


def hidden(out: Path, suffix: str) -> Path:
    return out.with_name(f".{out.name}.{suffix}")


def require_another_file(data: Data, out: Path) -> None:
    if out.is_dir():
        raise SmallfirstError(f"{out} is a folder. Name a file for -o.")
    if not is_pipe(out) and isinstance(data, str | os.PathLike) and Path(data).resolve() == out.resolve():
        raise SmallfirstError(f"{out} is the input, and would be lost. Choose another -o.")


def deliver(work: Work, inputs: Iterator[Input], total: int | None, columns: Columns, tally: Tally) -> None:
    """Write to `tally.path`. `columns` are the job's own."""
    out = tally.path
    if is_pipe(out):
        for window in _arrivals(inputs, work.window):
            lines = work.lines(window)
            sys.stdout.write(encoded(lines).decode())
            sys.stdout.flush()
            for line in lines:
                tally._add(line)
        return
    with only_writer(hidden(out, "lock"), out):
        if out.suffix.lower() not in TABLES:
            write_lines(work, inputs, total, out, tally)
            return
        kept, done = hidden(out, "jsonl"), hidden(out, "done")
        if out.exists() and out.stat().st_size and not kept.exists():
            raise SmallfirstError(f"{out} exists, and no earlier run made it. Delete it, or choose another -o.")
        if out.exists() and done.exists() and done.read_text() != file_hash(out):
            raise SmallfirstError(f"{out} has been edited, and that would be lost. Choose another -o.")
        if out.suffix.lower() == ".xlsx" and (total or 0) >= SHEET_ROWS:
            raise SmallfirstError(f"A sheet holds {SHEET_ROWS - 1:,} rows, and there are {total:,}. Write a .csv.")
        if not out.exists() and done.exists():  # deleting the table starts afresh, as for JSON Lines
            kept.unlink(missing_ok=True)
            done.unlink()
        write_lines(work, inputs, total, kept, tally)
        done.unlink(missing_ok=True)
        try:
            _tabulate(kept, columns, out)
        except OverflowError as error:
            other = out.with_name(f"{out.name}.csv")
            _tabulate(kept, columns, other)
            raise SmallfirstError(f"{out} cannot hold {error}. The answers are in {other} instead.") from None
        with replacing(done) as file:
            file.write(file_hash(out).encode())


def _tabulate(lines: Path, columns: Columns, out: Path) -> None:
    names = {"id": pa.string(), **columns, "error": pa.string()}
    for line in _read(lines):
        names |= {name: pa.string() for name in line if name not in names}
    rows = ([_cell(line.get(name), kind) for name, kind in names.items()] for line in _read(lines))
    with replacing(out) as file:
        TABLES[out.suffix.lower()](file, names, rows)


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


def _read(path: Path) -> Iterator[Line]:
    with path.open("rb") as file:
        yield from map(json.loads, file)


def _cell(value: Any, kind: pa.DataType) -> Any:
    return as_text(value) if value is not None and kind == pa.string() else value

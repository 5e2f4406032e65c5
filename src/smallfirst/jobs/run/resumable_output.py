"""A job that writes one JSON line for each input, in order, and finishes after any stop.

Beside the output stands a hidden journal: the job's fingerprint, then a hash of each row. A row's hash is written
before its line, so every whole line of the output can be checked against the input when the job is run again.
"""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.example import Example
from smallfirst.core.files import replacing, require_own_file, starts_like
from smallfirst.core.formatting import count
from smallfirst.core.hashing import digests
from smallfirst.core.json_writer import encoded
from smallfirst.core.progress import log, progress
from smallfirst.core.tabular import Tables, Tabular
from smallfirst.core.temp_storage import Spool, chunks
from smallfirst.data.data_sources import read_rows
from smallfirst.data.row_to_example import BadRow
from smallfirst.data.table_writers import TABLES
from smallfirst.protocols.subtitle_formats import WRITERS

OutputLine = dict[str, Any]
Input = tuple[Example | BadRow, OutputLine]  # with the columns that its line carries along
Failed = Spool[tuple[int, Input]]  # by the number of the line

FIRST_WINDOW = 128  # so that the first lines come soon; windows then double
JOURNAL_START = rb"[0-9a-f]{32,64}\n"
LINE_START = b'{"id": "'


@dataclass
class JobSummary(Tabular):
    """Totals over the whole output, earlier attempts included."""

    path: Path
    rows: int = 0
    errors: int = 0
    first_error: str | None = None
    guarded_cells: int = 0  # that would have run as formulas

    def _caption(self) -> str:
        return str(self)

    def _tables(self) -> Tables:
        is_table = (self.path.is_file() or self.path.is_dir()) and self.path.suffix.lower() not in WRITERS
        return {"rows": lambda: (row.fields for row in read_rows(self.path, [["id"]], "id")) if is_table else ()}

    def add(self, lines: Sequence[OutputLine]) -> None:
        self.rows += len(lines)
        if failed := [line for line in lines if "error" in line]:
            self.errors += len(failed)
            self.first_error = self.first_error or f"id {failed[0]['id']}: {failed[0]['error']}"


@dataclass(frozen=True)
class LineJob:
    """`do` gives each example's `id` and then its fields, or its `error`. `maker` says what has the fingerprint."""

    do: Callable[[Sequence[Example]], list[OutputLine]]
    maker: str
    fingerprint: str
    window: int
    first_window: int = FIRST_WINDOW

    def lines(self, window: Sequence[Input]) -> list[OutputLine]:
        examples = [row for row, _ in window if isinstance(row, Example)]
        lines = self.do(examples) if examples else []
        if len(examples) < len(window):
            made = iter(lines)
            lines = [{"id": row.id, "error": row.error} if isinstance(row, BadRow) else next(made) for row, _ in window]
        for line, (_, carried) in zip(lines, window, strict=True):
            if carried:
                line.update(carried)
        return lines

    def windows(self, inputs: Iterator[Input], left: int) -> Iterator[list[Input]]:
        size = min(self.first_window, self.window)
        # A few last rows would make small, slow batches, so they join the window before them.
        while window := list(islice(inputs, self.window if 0 < left < 2 * size else size)):
            yield window
            size, left = min(2 * size, self.window), left - len(window)


def _hashes(window: Sequence[Input]) -> list[str]:
    rows, carried = zip(*window, strict=True)
    return digests([row.id for row in rows], [row.key if isinstance(row, Example) else None for row in rows], carried)


def journal_of(out: Path) -> Path:
    return out.with_name(f".{out.name.lstrip('.')}.journal")


def has_journal(out: Path) -> bool:
    return journal_of(out).is_file() and starts_like(journal_of(out), JOURNAL_START)


def write_lines(work: LineJob, inputs: Iterator[Input], total: int | None, out: Path, tally: JobSummary) -> None:
    """The caller holds the lock on `out`."""
    journal_path = journal_of(out)
    redone = journal_path.with_suffix(".redone")
    require_own_file(journal_path, JOURNAL_START + rb"|[0-9a-f]+\Z")  # a full disk may have cut it
    require_own_file(redone, rb'\{("at": |["at:]*\Z)')
    if out.exists() and out.stat().st_size:
        _put_in_place(redone, out, journal_path)  # what a stop left
        _retry(work, _resume(work, out, journal_path, inputs, tally), redone, tally)
        _put_in_place(redone, out, journal_path)
    else:
        redone.unlink(missing_ok=True)
        journal_path.write_bytes(work.fingerprint.encode() + b"\n")
    left = None if total is None else total - tally.rows
    # Without a buffer, a write that a full disk refuses is not tried again on closing.
    with (
        out.open("ab", 0) as file,
        journal_path.open("ab", 0) as journal,
        ThreadPoolExecutor(1) as disk,
        progress("Running", left) as advance,
    ):
        # The disk catches up while the next window is answered.
        for window in work.windows(inputs, left or 0):
            _append(journal, "\n".join([*_hashes(window), ""]).encode())
            synced = disk.submit(_sync, journal, file)
            lines = work.lines(window)
            synced.result()
            _append(file, encoded(lines))
            tally.add(lines)
            advance(len(window))
        _sync(file)


def _append(file: IO[bytes], content: bytes) -> None:
    while content:
        content = content[file.write(content) :]


def _sync(*files: IO[bytes]) -> None:
    for file in files:
        os.fsync(file.fileno())


def _resume(work: LineJob, out: Path, journal_path: Path, inputs: Iterator[Input], tally: JobSummary) -> Failed:
    """Take the written rows off `inputs`, and cut a half-written line off both files. Gives those that had failed."""
    shown = tally.path
    # Deleting a table also drops the hidden lines that it was made from.
    start = shown if shown.exists() and shown.suffix.lower() in TABLES else out
    afresh = f"To start afresh, delete {start} or choose another -o."
    if not journal_path.exists():
        raise SmallfirstError(f"{shown} exists, and no earlier run left a journal for it. {afresh}")
    failed = Failed()
    with out.open("r+b") as file, journal_path.open("r+b") as journal:
        if journal.readline().strip() != work.fingerprint.encode():
            raise SmallfirstError(f"{shown} was written by another {work.maker}, or with other flags. {afresh}")
        whole = 0
        ended = True
        for number, text in enumerate(file, 1):
            if _is_cut(text):
                break
            ended = text.endswith(b"\n")
            given = next(inputs, None)
            remembered = journal.readline()
            try:
                line = json.loads(text)
                if given is None or ("error" not in line and remembered.decode() != _hashes([given])[0] + "\n"):
                    raise SmallfirstError(
                        f"The input has changed at row {number} since {shown} was written. Undo that: even a row "
                        f"that failed has to keep its place. {afresh}"
                    )
                if "error" in line:  # the user may have mended it
                    failed.append((number, given))
                elif line["id"] == given[0].id:
                    tally.add([line])
                else:
                    raise KeyError("id")
            except (ValueError, KeyError, TypeError, RecursionError):
                raise SmallfirstError(f"{shown} has been edited at line {number}. {afresh}") from None
            whole += len(text)
        file.truncate(whole)
        file.seek(whole)
        file.write(b"" if ended else b"\n")
        journal.truncate(journal.tell())
    log.info(f"{count(tally.rows, 'row')} of {shown} were done before.")
    return failed


def _is_cut(text: bytes) -> bool:
    """Whether this is the start of a line of ours. Any other last line is someone's text, and is not cut off."""
    written = text.rstrip(b"\0")  # a power cut can leave zeros
    if text.endswith(b"\n") or not LINE_START.startswith(written[: len(LINE_START)]):
        return False
    try:
        json.JSONDecoder().raw_decode(written.decode())
    except (ValueError, RecursionError):
        return True
    return False


def _retry(work: LineJob, failed: Failed, redone: Path, tally: JobSummary) -> None:
    if not len(failed):
        return
    with redone.open("ab", 0) as file, progress("Trying failed rows again", len(failed), quiet=True) as advance:
        for some in chunks(failed, work.window):
            numbers, window = zip(*some, strict=True)
            lines = work.lines(window)
            retried = zip(numbers, _hashes(window), lines, strict=True)
            _append(file, encoded({"at": at, "hash": f"{hashed}\n", "line": line} for at, hashed, line in retried))
            _sync(file)
            tally.add(lines)
            advance(len(some))


def _put_in_place(redone: Path, out: Path, journal: Path) -> None:
    """Replace failed lines by those of `_retry`. The journal goes first, as a failed row's hash is never read."""
    for path, start in ((journal, 0), (out, 1)) if redone.exists() and journal.exists() else ():
        with redone.open("rb") as file, replacing(path.resolve()) as target, path.open("rb") as source:
            changes = (json.loads(text) for text in file if text.endswith(b"\n"))
            change = next(changes, None)
            for number, text in enumerate(source, start):
                if change and change["at"] == number:
                    if path == journal:
                        text = change["hash"].encode()
                    elif _is_failure(text):
                        text = encoded([change["line"]])
                    change = next(changes, None)
                target.write(text)
    redone.unlink(missing_ok=True)


def _is_failure(text: bytes) -> bool:
    """The output may have been replaced since the stop."""
    return text.startswith(LINE_START) and b'", "error": ' in text

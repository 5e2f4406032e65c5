"""A cascade over a file of inputs, resumably.

Beside the output stands a hidden journal: the cascade's fingerprint, then a hash of each row. A row's hash is written
before its answer, so every whole line of the output can be checked against the input when the job is run again.
"""

import json
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice, takewhile
from pathlib import Path
from typing import IO, Any

from smallfirst.cascade.cascade import WINDOW, Answer, Cascade
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.example import Example
from smallfirst.core.files import only_writer, replacing
from smallfirst.core.hashing import digest
from smallfirst.core.prices import CostUnit
from smallfirst.core.progress import log, progress
from smallfirst.core.text import count
from smallfirst.data.examples import BadRow

FIRST_WINDOW = 128  # so that the first answers come soon; windows then double
_AFRESH = "Delete it to start afresh, or choose another -o."


@dataclass
class RunSummary:
    """Totals over the whole output file, earlier attempts included."""

    path: Path
    cost_unit: CostUnit
    rows: int = 0
    deferred: int = 0
    missing_signals: int = 0
    errors: int = 0
    cost: float = 0.0
    first_error: str | None = None
    answered_by: Counter[str] = field(default_factory=Counter)

    def _add(self, line: dict[str, Any]) -> None:
        self.rows += 1
        if "error" in line:
            self.errors += 1
            self.first_error = self.first_error or f"id {line['id']}: {line['error']}"
        else:
            self.deferred += line["deferred"]
            self.missing_signals += line["deferred"] and line["score"] is None
            self.cost += line["cost"]
            self.answered_by[line["model"]] += 1

    def __str__(self) -> str:
        shares = [f"{number:,} answered by {model}" for model, number in self.answered_by.items()]
        failed = [f"{self.errors:,} failed"] if self.errors else []
        cost = f"{self.cost:,.1f} s of model time" if self.cost_unit == "seconds" else f"{self.cost:,.4g}"
        blind = f" {self.missing_signals:,} deferred for want of a signal." if self.missing_signals else ""
        return f"{self.path} has {count(self.rows, 'row')}: {', '.join(shares + failed)}. Cost: {cost}.{blind}"


def _hash(row: Example | BadRow) -> bytes:
    return digest(row.id, row.input_hash if isinstance(row, Example) else None).encode() + b"\n"


def run_cascade(cascade: Cascade, rows: Iterator[Example | BadRow], total: int | None, out: Path) -> RunSummary:
    if out.is_dir():
        raise SmallfirstError(f"{out} is a folder. Name a .jsonl file for -o.")
    journal_path = out.with_name(f".{out.name}.journal")
    with only_writer(out.with_name(f".{out.name}.lock"), out):
        summary = RunSummary(out, cascade._loaded().unit)
        header = cascade._fingerprint().encode() + b"\n"
        if out.exists() and out.stat().st_size:
            failed = _resume(out, journal_path, header, rows, summary)
            _retry(cascade, failed, out, journal_path, summary)
        else:
            journal_path.write_bytes(header)
        left = None if total is None else total - summary.rows
        with out.open("ab") as answers, journal_path.open("ab") as journal, progress("Running", left) as advance:
            size = FIRST_WINDOW
            while window := list(islice(rows, size)):
                lines = _lines(cascade, window)
                _append(journal, b"".join(map(_hash, window)))
                _append(answers, b"".join(map(_encoded, lines)))
                for line in lines:
                    summary._add(line)
                advance(len(window))
                size = min(2 * size, WINDOW)
    return summary


def _append(file: IO[bytes], content: bytes) -> None:
    file.write(content)
    file.flush()
    os.fsync(file.fileno())


def _lines(cascade: Cascade, window: list[Example | BadRow]) -> list[dict[str, Any]]:
    answers = iter(cascade._answer([row for row in window if isinstance(row, Example)]))
    return [_line(row.id, row if isinstance(row, BadRow) else next(answers)) for row in window]


def _line(id: str, answer: Answer | BadRow) -> dict[str, Any]:
    if answer.error is not None:
        return {"id": id, "error": answer.error}
    return {"id": id, **{name: getattr(answer, name) for name in ("text", "model", "deferred", "score", "cost")}}


def _resume(
    out: Path, journal_path: Path, header: bytes, rows: Iterator[Example | BadRow], summary: RunSummary
) -> dict[int, Example | BadRow]:
    """Take the written rows off `rows`, and cut a half-written line off both files. Gives those that had failed."""
    if not journal_path.exists():
        raise SmallfirstError(f"{out} exists, and no earlier run left a journal for it. {_AFRESH}")
    failed = {}
    with out.open("r+b") as answers, journal_path.open("r+b") as journal:
        if journal.readline() != header:
            raise SmallfirstError(f"{out} was written by another cascade. {_AFRESH}")
        whole = 0
        for number, text in enumerate(takewhile(lambda text: text.endswith(b"\n"), answers), 1):
            row, remembered = next(rows, None), journal.readline()
            try:
                line = json.loads(text)
                if row is None or ("error" not in line and remembered != _hash(row)):
                    raise SmallfirstError(f"The input has changed at row {number} since {out} was written. {_AFRESH}")
                if "error" in line:
                    failed[number] = row  # which the user may have mended
                elif line["id"] == row.id:
                    summary._add(line)
                else:
                    raise KeyError("id")
            except (ValueError, KeyError, TypeError):
                raise SmallfirstError(f"{out} has been edited at line {number}. {_AFRESH}") from None
            whole += len(text)
        answers.truncate(whole)
        journal.truncate(journal.tell())
    log.info(f"{count(summary.rows, 'row')} of {out} were done before.")
    return failed


def _retry(
    cascade: Cascade, failed: dict[int, Example | BadRow], out: Path, journal: Path, summary: RunSummary
) -> None:
    """Put new lines in place of the failed ones. The journal goes first, as a failed row's hash is never read."""
    if not failed:
        return
    rows = list(failed.values())
    lines = [line for first in range(0, len(rows), WINDOW) for line in _lines(cascade, rows[first : first + WINDOW])]
    for path, start, texts in ((journal, 0, map(_hash, rows)), (out, 1, map(_encoded, lines))):
        new = dict(zip(failed, texts, strict=True))
        with replacing(path) as target, path.open("rb") as source:
            target.writelines(new.get(number, text) for number, text in enumerate(source, start))
    for line in lines:
        summary._add(line)


def _encoded(line: dict[str, Any]) -> bytes:
    return json.dumps(line).encode() + b"\n"

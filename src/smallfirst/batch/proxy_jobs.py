"""`proxy score` and `proxy filter`."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from smallfirst.core.errors import SmallfirstError, unknown
from smallfirst.core.example import Example
from smallfirst.core.files import replacing
from smallfirst.core.progress import progress
from smallfirst.core.text import count
from smallfirst.data.examples import BadRow, stream_examples
from smallfirst.data.row import as_text
from smallfirst.data.source import Data, folder_of, read_rows
from smallfirst.proxies.predictor import WINDOW, Predictor
from smallfirst.proxies.targets import TARGETS


@dataclass
class ProxySummary:
    path: Path
    rows: int = 0
    written: int = 0
    errors: int = 0
    first_error: str | None = None

    def __str__(self) -> str:
        failed = f", of which {self.errors:,} failed" if self.errors else ""
        return f"{self.path} has {count(self.written, 'line')}, from {count(self.rows, 'row')}{failed}."


def _scored(
    proxy: Predictor, data: Data, encoding: str | None, summary: ProxySummary
) -> Iterator[tuple[dict[str, Any], float]]:
    """Each row's line, and its length in the encoder's positions."""
    rows = stream_examples(data, proxy.saved.template, encoding=encoding)
    with progress("Scoring", None) as advance:
        while window := list(islice(rows, 32 if proxy.saved.template.audio else WINDOW)):
            found = proxy.predict([row for row in window if isinstance(row, Example)])
            positions = iter(range(len(window)))
            for row in window:
                at = -1 if isinstance(row, BadRow) else next(positions)
                error = row.error if isinstance(row, BadRow) else found.errors.get(at)
                summary.rows += 1
                if error:
                    summary.errors += 1
                    summary.first_error = summary.first_error or f"id {row.id}: {error}"
                    yield {"id": row.id, "error": error}, 0
                else:
                    yield (
                        {"id": row.id, **{name: float(own[at]) for name, own in found.values.items()}},
                        found.lengths[at],
                    )
            advance(len(window))
    if summary.errors == summary.rows:
        raise SmallfirstError(f"No row could be scored. The first is {summary.first_error}")


def _require_another_file(data: Data, out: Path) -> None:
    if isinstance(data, str | os.PathLike) and Path(data).resolve() == out.resolve():
        raise SmallfirstError(f"{out} is the input, and would be lost. Choose another -o.")


def score_rows(proxy: Predictor, data: Data, out: Path, encoding: str | None) -> ProxySummary:
    _require_another_file(data, out)
    summary = ProxySummary(out)
    with replacing(out) as file:
        for line, _ in _scored(proxy, data, encoding, summary):
            file.write(json.dumps(line).encode() + b"\n")
            summary.written += 1
    return summary


def filter_rows(
    proxy: Predictor, data: Data, out: Path, keep_best: float, by: str, target: str | None, encoding: str | None
) -> ProxySummary:
    """Read the data twice: to score it, and to copy the rows that are kept."""
    _require_another_file(data, out)
    template, name = proxy.saved.template, target or next(iter(proxy.heads))
    if name not in proxy.heads:
        raise unknown("target of this proxy:", name, proxy.heads)
    if not 0 < keep_best <= 1:
        raise SmallfirstError(f"--keep-best is {keep_best:g}. Give a share between 0 and 1, such as 0.8.")
    if by not in ("count", "duration") or (by == "duration" and not template.audio):
        raise SmallfirstError(f"Cannot filter these inputs --by {by}. Choose count, or duration for audio.")
    data = data if isinstance(data, str | os.PathLike) else list(data)
    summary = ProxySummary(out)
    pairs = ((line.get(name, np.nan), length) for line, length in _scored(proxy, data, encoding, summary))
    values, lengths = np.fromiter(pairs, dtype=(np.float64, 2)).T
    sizes = lengths if by == "duration" else lengths > 0
    order = np.argsort(-TARGETS[name].good * values, kind="stable")  # rows that failed come last
    kept = np.zeros(len(values), dtype=bool)
    kept[order] = (sizes[order].cumsum() - sizes[order] / 2 < keep_best * sizes.sum()) & (lengths[order] > 0)
    with replacing(out) as file:
        for row, keep in zip(read_rows(data, template.columns, template.text_column(), encoding), kept, strict=True):
            if keep:
                fields = dict(row.fields)
                if audio := template.audio_path(row, folder_of(data)):
                    # Paths are relative to their manifest, which is now the output.
                    column = next(key for key in fields if key.strip().casefold() == "audio")
                    fields[column] = os.path.relpath(audio, out.resolve().parent)
                file.write(json.dumps(fields, default=as_text).encode() + b"\n")
                summary.written += 1
    return summary

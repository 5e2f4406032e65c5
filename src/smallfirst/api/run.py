"""`run`."""

import os
from collections.abc import Collection
from itertools import chain
from pathlib import Path

from smallfirst.batch.run import RunSummary, run_cascade
from smallfirst.cascade.cascade import Cascade
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.files import StrPath
from smallfirst.data.examples import BadRow, stream_examples
from smallfirst.data.source import Data

COUNTED_UP_TO = 64 * 2**20  # bytes; a larger file starts at once, without a time left


def run(
    cascade: Cascade | StrPath,
    data: Data,
    out: StrPath,
    *,
    config: StrPath | None = None,
    device: str | None = None,
    batch_size: int | None = None,
    encoding: str | None = None,
    rules: Collection[str] = (),
) -> RunSummary:
    """Write a JSON line for each input, in order. Calling it again finishes what is missing.

    A row that cannot be read or answered gets a line with its `error`, and the job goes on.
    """
    loaded = cascade if isinstance(cascade, Cascade) else Cascade.load(cascade, rules=rules)
    loaded._place(config, device, batch_size)
    if Path(out).suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet"):
        raise SmallfirstError(f"run writes JSON Lines, which {out} would not be. Name it .jsonl.")
    total = None
    if isinstance(data, str | os.PathLike) and Path(data).is_file() and Path(data).stat().st_size <= COUNTED_UP_TO:
        kinds = [
            row if isinstance(row, BadRow) else None
            for row in stream_examples(data, loaded._template, encoding=encoding)
        ]
        if all(kinds) and kinds[0]:
            raise SmallfirstError(kinds[0].error)
        total = len(kinds)
    rows = stream_examples(data, loaded._template, encoding=encoding)
    first = next(rows)  # a missing or empty file shows before the models load
    return run_cascade(loaded, chain([first], rows), total, Path(out))

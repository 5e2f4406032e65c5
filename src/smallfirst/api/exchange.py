"""`import_` and `export`."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

from smallfirst.batch.importing import import_file
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.files import StrPath, replacing
from smallfirst.data.source import require_file
from smallfirst.metrics.registry import make_metric
from smallfirst.recording.exchange import exported_lines
from smallfirst.recording.recording import Reader, Recording


def import_(
    file: StrPath,
    out: StrPath,
    *,
    metric: str | None = None,
    costs: Mapping[str, float] | None = None,
    group: str | None = None,
    encoding: str | None = None,
) -> Recording:
    """Make a recording from a file in the exchange format. `metric` and `costs` fill in what the file lacks."""
    for model, cost in (costs or {}).items():
        if not 0 <= cost < math.inf:
            raise SmallfirstError(f"The cost of {model} is {cost}. Give the price of one output, as 0 or more.")
    if metric:
        make_metric(metric)
    import_file(require_file(file), Path(out), metric, costs or {}, group, encoding)
    return Recording(out)


def export(recording: StrPath, out: StrPath, *, inputs: bool = True) -> None:
    """Write a recording in the exchange format, with or without its prompts and references."""
    reader = Reader(recording)
    with replacing(Path(out)) as file:
        for line in exported_lines(reader, inputs):
            file.write(json.dumps(line).encode() + b"\n")

"""`import_` and `export`."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from smallfirst.batch.importing import Given, import_files
from smallfirst.core.destination import Destination
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.files import StrPath, starts_like
from smallfirst.data.source import require_file
from smallfirst.engines.spec import read_config
from smallfirst.metrics.registry import make_metric
from smallfirst.recording.exchange import exported_lines
from smallfirst.recording.recording import Reader, Recording, finished_recording


def import_(
    file: StrPath | Sequence[StrPath],
    out: StrPath,
    *,
    metric: str | None = None,
    costs: Mapping[str, float] | None = None,
    config: StrPath | None = None,
    group: str | None = None,
    encoding: str | None = None,
) -> Recording:
    """Make a recording from files in the exchange format, or those of OpenAI's Batch API, cheapest model first.

    `metric`, `costs` and the prices in `config` fill in what the files lack.
    """
    for model, cost in (costs or {}).items():
        if not 0 <= cost < math.inf:
            raise SmallfirstError(f"The cost of {model} is {cost}. Give the price of one output, as 0 or more.")
    given = Given(metric, costs or {}, group, read_config(config))
    if metric:
        make_metric(metric, config=given.config)
    files = [require_file(one) for one in ([file] if isinstance(file, str | os.PathLike) else file or [""])]
    failures = import_files(files, Path(out), given, encoding)
    return finished_recording(out, failures)


def export(recording: StrPath, out: StrPath, *, inputs: bool = True) -> None:
    """Write a recording in the exchange format, with or without its prompts and references."""
    reader = Reader(recording)
    if Path(out).resolve().is_relative_to(reader.path.resolve()):
        raise SmallfirstError(f"{out} lies within the recording. Choose an -o outside it.")
    destination = Destination(Path(out), "export", may_be_repeat=lambda path: starts_like(path, rb'\{"id": "'))
    with destination.check().replacing() as file:
        for line in exported_lines(reader, inputs):
            file.write(json.dumps(line).encode() + b"\n")

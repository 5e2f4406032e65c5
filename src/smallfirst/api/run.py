"""`run`."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from smallfirst.batch.folders import run_folder
from smallfirst.batch.inputs import read_inputs
from smallfirst.batch.run import COLUMNS, run_cascade
from smallfirst.batch.sinks import is_pipe, require_another_file
from smallfirst.cascade.cascade import Cascade
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.files import StrPath
from smallfirst.data import audio
from smallfirst.data.source import Data, describe, parquet_files
from smallfirst.engines.cluster import connected
from smallfirst.engines.naming import Models, allow


def run(
    cascade: Cascade | StrPath,
    data: Data,
    out: StrPath | None = None,
    *,
    carry: bool = False,
    ray: bool = False,
    config: StrPath | None = None,
    device: str | None = None,
    batch_size: int | None = None,
    encoding: str | None = None,
    rules: Collection[str] = (),
    models: Models = (),
) -> Any:
    """Write a line for each input, in order, and with `carry` its columns too. Calling it again finishes the job.

    A row that cannot be read or answered gets a line with its `error`, and the job goes on. Where `out` ends in
    .srt or .vtt, each input gets a file of subtitles, in a folder of that name without the ending.
    Without `out`, the answers are given back as by `Cascade.batch`, so a frame gives a frame.
    """
    allow(models)
    loaded = cascade if isinstance(cascade, Cascade) else Cascade.load(cascade, rules=rules)
    loaded.loader = loaded.loader.changed(config, device, batch_size)
    if out is None:
        if isinstance(data, str | os.PathLike) or ray:
            raise SmallfirstError("A file or a job on Ray needs `out`, where its answers are written as they come.")
        return loaded.batch(data)
    if (Path(out).is_dir() or not Path(out).suffix) and not is_pipe(Path(out)) and (files := parquet_files(data)):
        with connected(ray):
            return run_folder(_placed(loaded, ray), Path(describe(data)), files, Path(out), carry)
    require_another_file(data, Path(out))
    inputs, total = read_inputs(data, loaded.fitted.template, encoding, COLUMNS if carry else None)
    with connected(ray):
        lone_file = isinstance(data, str | os.PathLike) and Path(data).suffix.lower() in audio.SUFFIXES
        return run_cascade(_placed(loaded, ray), inputs, total, Path(out), carry, lone_file)


def _placed(cascade: Cascade, ray: bool) -> Cascade:
    return Cascade(cascade.fitted, cascade.loader.on_cluster()) if ray else cascade

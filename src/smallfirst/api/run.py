"""`run`."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from smallfirst.cascade.cascade import Cascade
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.files import StrPath
from smallfirst.data import audio
from smallfirst.data.data_sources import Data, describe, parquet_files
from smallfirst.jobs.run.output_formats import is_pipe, require_another_file
from smallfirst.jobs.run.parquet_folders import run_folder
from smallfirst.jobs.run.run_inputs import read_inputs
from smallfirst.jobs.run.run_job import COLUMNS, run_cascade
from smallfirst.models.model_arguments import Models, allow
from smallfirst.models.ray_cluster import connected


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
    header: int | None = None,
    rules: Collection[str] = (),
    models: Models = (),
) -> Any:
    """Answer each input of a file with a cascade, in order. Calling it again finishes the job.

    A row that cannot be read or answered gets a line with its `error`, and the job goes on.

    Args:
        cascade: One from `fit`, or its folder.
        data: A file, a folder of audio or of Parquet files, a frame, or a list of inputs.
        out: A .jsonl, .csv, .tsv, .parquet, .xlsx, .srt or .vtt file. A folder of Parquet files may go to another.
        carry: Write the input's columns beside the answers.
        ray: Work on a Ray cluster.
        config: A `models.toml`, with models' names, addresses and prices.
        device: "cpu", "cuda", "cuda:N" or "mps". By default an NVIDIA GPU, if there is one.
        batch_size: The most inputs in one batch.
        encoding: The file's encoding, where it is not UTF-8.
        header: The number of the header's line, where a table is ambiguous.
        rules: Your own rules that the cascade may import, as "package.module:Class".
        models: Your own functions or estimators that it may run, or their "python:" names.

    Returns:
        A summary with `rows`, `deferred`, `errors`, `cost` and `to_frame()`. Without `out`, the answers, as from
            `Cascade.batch`.
    """
    allow(models)
    loaded = cascade if isinstance(cascade, Cascade) else Cascade.load(cascade, rules=rules)
    loaded.loader = loaded.loader.changed(config, device, batch_size)
    if out is None:
        if isinstance(data, str | os.PathLike) or ray:
            raise SmallfirstError("A file or a job on Ray needs `out`, where its answers are written as they come.")
        return loaded.batch(data)
    files = [] if is_pipe(Path(out)) else parquet_files(data)
    if files and Path(out).resolve().is_relative_to(Path(describe(data)).resolve()):
        raise SmallfirstError(f"{out} lies within {data}, so its answers would be read as inputs. Choose another -o.")
    if files and (Path(out).is_dir() or not Path(out).suffix):
        with connected(ray):
            return run_folder(_placed(loaded, ray), Path(describe(data)), files, Path(out), carry)
    require_another_file(data, Path(out))
    inputs, total = read_inputs(data, loaded.fitted.template, encoding, COLUMNS if carry else None, header)
    with connected(ray):
        lone_file = isinstance(data, str | os.PathLike) and Path(data).suffix.lower() in audio.SUFFIXES
        return run_cascade(_placed(loaded, ray), inputs, total, Path(out), carry, lone_file)


def _placed(cascade: Cascade, ray: bool) -> Cascade:
    return Cascade(cascade.fitted, cascade.loader.on_cluster()) if ray else cascade

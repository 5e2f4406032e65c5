"""`run` from a folder of Parquet files to another. Each file is a job of its own, which one worker can do whole."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from smallfirst.cascade.cascade import Cascade
from smallfirst.cascade.fitted_cascade import FittedCascade
from smallfirst.cascade.runtime.model_loader import ModelLoader
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.progress import progress, silenced
from smallfirst.jobs.run.run_inputs import read_inputs
from smallfirst.jobs.run.run_job import COLUMNS, RunSummary, run_cascade
from smallfirst.models import engine_registry
from smallfirst.models.engine import Hardware
from smallfirst.models.model_config import Config
from smallfirst.models.ray_cluster import each, shape_of


@dataclass(frozen=True)
class FileJob:
    source: Path
    out: Path
    carry: bool

    def run(self, cascade: Cascade) -> RunSummary:
        inputs, total = read_inputs(self.source, cascade.fitted.template, None, COLUMNS if self.carry else None)
        return run_cascade(cascade, inputs, total, self.out, self.carry, lone_file=False)


def run_folder(cascade: Cascade, folder: Path, files: list[Path], out: Path, carry: bool) -> RunSummary:
    """Each file's answers get its name and place below `out`."""
    files = [file for file in files if not _is_empty(file)] or files[:1]
    if out.is_file():
        raise SmallfirstError(f"{out} is a file. Name a folder for -o, or a file with an ending such as .parquet.")
    jobs = [FileJob(file.resolve(), out.resolve() / file.relative_to(folder), carry) for file in files]
    for job in jobs:
        job.out.parent.mkdir(parents=True, exist_ok=True)
    summaries = {}
    with progress("Running files", len(jobs)) as advance:
        for number, summary in _finished(cascade, jobs):
            summaries[number] = summary
            advance(1)
    whole = RunSummary(out)
    for number, file in enumerate(files):
        whole.absorb(summaries[number], file.relative_to(folder))
    return whole


def _is_empty(file: Path) -> bool:
    """Spark writes such parts. A file that cannot be read gets its message from the job."""
    try:
        return not pq.read_metadata(file).num_rows
    except (pa.ArrowException, OSError):
        return False


def _finished(cascade: Cascade, jobs: list[FileJob]) -> Iterator[tuple[int, RunSummary]]:
    loader = cascade.loader
    engines = [stage.signature.engine for stage in cascade.fitted.stages if stage.signature and not stage.student]
    if loader.hardware.pool and all(engine_registry.engine_class(engine).travels for engine in engines):
        worker = partial(_worker, cascade.fitted, loader.config, engine_registry.ENGINES)
        hardware = loader.hardware.for_model(cascade.fitted.stages[0].model, loader.config)
        yield from each(worker, jobs, hardware, shape_of(hardware))
        return
    for number, job in enumerate(jobs):
        with silenced(warnings=False):
            summary = job.run(cascade)
        yield number, summary


def _worker(
    fitted: FittedCascade, config: Config, engines: Mapping[str, engine_registry.Entry], hardware: Hardware
) -> Callable[[FileJob], RunSummary]:
    engine_registry.ENGINES.update(engines)  # with any that the caller registered
    return partial(FileJob.run, cascade=Cascade(fitted, ModelLoader(config, hardware)))

"""`answer`, from a table and its models to the labelled table."""

import shutil
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from smallfirst.batch.record import Job, check_prices, plan_models
from smallfirst.cascade.target import Target
from smallfirst.core.destination import Destination
from smallfirst.core.files import cache_folder
from smallfirst.core.prices import CostUnit
from smallfirst.engines import registry
from smallfirst.engines.base import Needs
from smallfirst.engines.cluster import connected
from smallfirst.engines.functions import PYTHON
from smallfirst.labelling.guessing import Learner
from smallfirst.labelling.output import write_table
from smallfirst.labelling.paid import OutOfMoney, Paid, recording_name
from smallfirst.labelling.procedure import Procedure
from smallfirst.labelling.result import Labelling, added_columns, summed_up
from smallfirst.labelling.table import Table
from smallfirst.recording.manifest import Manifest, Model
from smallfirst.recording.writer import writing
from smallfirst.students.engine import STUDENT


@dataclass(frozen=True)
class AnswerOptions:
    models: list[str]
    target: Target
    student: str
    seed: int
    limits_tokens: bool  # whether the user gave a limit


def label_table(
    table: Table, options: AnswerOptions, job: Job, out: Destination | None
) -> tuple[Labelling, dict[str, list[Any]]]:
    """The summary, and the columns that it adds."""
    models = _models(table, options, job)
    home = out.path.with_name(f".{out.path.stem}.recordings") if out else cache_folder() / "recordings"
    folders = [home / recording_name(model.signature) for model in models if model.signature]
    with connected(bool(job.hardware.pool)), ExitStack() as stack:
        writers = {folder: stack.enter_context(writing(folder)) for folder in dict.fromkeys(folders)}
        *cheaper, large = (
            Paid(model, table.inputs, writers[folder], job, table.template.text or "")
            for model, folder in zip(models, folders, strict=True)
        )
        large.needs = Needs(logprobs=False)
        hardware = job.hardware.for_model(STUDENT, job.config)
        learner = Learner(table.inputs, table.template, options.student, options.seed, hardware)
        unit: CostUnit = "money" if all(model.prices for model in models) else "seconds"
        procedure = Procedure(large, cheaper, learner, table.copies, options.target, unit)
        try:
            passed, finished = procedure.run(options.seed), True
        except OutOfMoney:
            passed, finished = {}, False
        added = added_columns(table, procedure, passed)
        result = summed_up(table, procedure, added, finished)
        if out:
            result = replace(result, guarded_cells=write_table(out, table, added), path=out.path)
    # A function's source does not show what it calls, so its answers are kept only until the table is whole.
    for model, folder in zip(models, folders, strict=True) if finished and not out else ():
        if model.name.startswith(f"{PYTHON}:"):
            shutil.rmtree(folder, ignore_errors=True)
    return result, added


def _models(table: Table, options: AnswerOptions, job: Job) -> tuple[Model, ...]:
    """A server needs no limit on tokens, and under one a model that reasons might never answer."""
    manifest = Manifest(template=table.template)
    for name in options.models:
        unlimited = not options.limits_tokens and registry.find_spec(name, job.config).engine in registry.SERVERS
        decoding = job.decoding.model_copy(update={"max_new_tokens": 0}) if unlimited else job.decoding
        manifest = manifest.model_copy(
            update={"models": plan_models(manifest, [name], replace(job, decoding=decoding))}
        )
    if job.spending.limit is not None:
        check_prices(manifest.models)
    return manifest.models

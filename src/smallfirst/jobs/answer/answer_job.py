"""`answer`, from a table and its models to the labelled table."""

import shutil
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from smallfirst.cascade.target import Target
from smallfirst.core.destination_file import DestinationFile
from smallfirst.core.files import cache_folder
from smallfirst.core.prices import CostUnit
from smallfirst.jobs.answer.active_learning import ActiveLearner
from smallfirst.jobs.answer.answer_summary import AnswerSummary, added_columns, summed_up
from smallfirst.jobs.answer.cheap_answers import StudentTrainer
from smallfirst.jobs.answer.input_table import InputTable
from smallfirst.jobs.answer.labelled_table import write_table
from smallfirst.jobs.answer.paid_calls import BudgetExhausted, PaidModel, recording_name
from smallfirst.jobs.record.record_options import RecordOptions, check_prices, plan_models
from smallfirst.models import engine_registry
from smallfirst.models.engine import Needs
from smallfirst.models.python_functions import PYTHON
from smallfirst.models.ray_cluster import connected
from smallfirst.recording.manifest import Manifest, RecordedModel
from smallfirst.recording.writer import writing
from smallfirst.students.student_engine import STUDENT


@dataclass(frozen=True)
class AnswerOptions:
    models: list[str]
    target: Target
    student: str
    seed: int
    limits_tokens: bool  # whether the user gave a limit


def label_table(
    table: InputTable, options: AnswerOptions, job: RecordOptions, out: DestinationFile | None
) -> tuple[AnswerSummary, dict[str, list[Any]]]:
    """The summary, and the columns that it adds."""
    models = _models(table, options, job)
    home = out.path.with_name(f".{out.path.stem}.recordings") if out else cache_folder() / "recordings"
    folders = [home / recording_name(model.signature) for model in models if model.signature]
    with connected(bool(job.hardware.pool)), ExitStack() as stack:
        writers = {folder: stack.enter_context(writing(folder)) for folder in dict.fromkeys(folders)}
        *cheaper, large = (
            PaidModel(model, table.inputs, writers[folder], job, table.template.text or "")
            for model, folder in zip(models, folders, strict=True)
        )
        large.needs = Needs(logprobs=False)
        hardware = job.hardware.for_model(STUDENT, job.config)
        learner = StudentTrainer(table.inputs, table.template, options.student, options.seed, hardware)
        unit: CostUnit = "money" if all(model.prices for model in models) else "seconds"
        procedure = ActiveLearner(large, cheaper, learner, table.copies, options.target, unit)
        try:
            passed, finished = procedure.run(options.seed), True
        except BudgetExhausted:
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


def _models(table: InputTable, options: AnswerOptions, job: RecordOptions) -> tuple[RecordedModel, ...]:
    """A server needs no limit on tokens, and under one a model that reasons might never answer."""
    manifest = Manifest(template=table.template)
    for name in options.models:
        unlimited = (
            not options.limits_tokens and engine_registry.find_spec(name, job.config).engine in engine_registry.SERVERS
        )
        decoding = job.decoding.model_copy(update={"max_new_tokens": 0}) if unlimited else job.decoding
        manifest = manifest.model_copy(
            update={"models": plan_models(manifest, [name], replace(job, decoding=decoding))}
        )
    if job.spending.limit is not None:
        check_prices(manifest.models)
    return manifest.models

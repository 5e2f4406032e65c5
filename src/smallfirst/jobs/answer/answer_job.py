"""`answer`, from a table and its models to the labelled table."""

import shutil
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from smallfirst.cascade.target import Target
from smallfirst.core.destination_file import DestinationFile
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.files import cache_folder
from smallfirst.core.prices import CostUnit
from smallfirst.data.template import Template
from smallfirst.jobs.answer.active_learning import ActiveLearner
from smallfirst.jobs.answer.answer_summary import AnswerSummary, added_columns, summed_up
from smallfirst.jobs.answer.cheap_answers import StudentTrainer
from smallfirst.jobs.answer.input_table import InputTable
from smallfirst.jobs.answer.labelled_table import write_table
from smallfirst.jobs.answer.paid_calls import BudgetExhausted, PaidModel, recording_name
from smallfirst.jobs.record.quality_scoring import MetricContext, score_recording
from smallfirst.jobs.record.record_options import RecordOptions, check_prices, plan_models
from smallfirst.models import engine_registry
from smallfirst.models.engine import Needs
from smallfirst.models.python_functions import PYTHON
from smallfirst.models.ray_cluster import connected
from smallfirst.recording.manifest import Manifest, RecordedModel
from smallfirst.recording.writer import RecordingWriter, writing
from smallfirst.students.student_engine import STUDENT
from smallfirst.task.answer_fields import FieldRules


@dataclass(frozen=True)
class AnswerOptions:
    models: list[str]
    target: Target
    student: str
    seed: int
    limits_tokens: bool  # whether the user gave a limit
    fields: FieldRules
    recording: Path | None


def label_table(
    table: InputTable, options: AnswerOptions, job: RecordOptions, out: DestinationFile | None
) -> tuple[AnswerSummary, dict[str, list[Any]]]:
    """The summary, and the columns that it adds."""
    models = _models(table, options, job)
    home = out.path.with_name(f".{out.path.stem}.recordings") if out else cache_folder() / "recordings"
    folders = [home / recording_name(model.signature) for model in models if model.signature]
    folders[-1] = options.recording or folders[-1]
    with connected(bool(job.hardware.pool)), ExitStack() as stack:
        writers = {folder: stack.enter_context(writing(folder)) for folder in dict.fromkeys(folders)}
        if options.recording:
            _take_up(writers[options.recording], models[-1], table.template)
        *cheaper, large = (
            PaidModel(model, table.inputs, writers[folder], job, table.template.text or "", folder == options.recording)
            for model, folder in zip(models, folders, strict=True)
        )
        large.needs = Needs(logprobs=False)
        hardware = job.hardware.for_model(STUDENT, job.config)
        inputs, inherited = large.inherit()
        learner = StudentTrainer(inputs, table, options.student, options.seed, hardware, options.fields)
        unit: CostUnit = "money" if all(model.prices for model in models) else "seconds"
        procedure = ActiveLearner(large, cheaper, learner, table.copies, options.target, unit)
        try:
            passed, finished = procedure.run(options.seed, inherited), True
        except BudgetExhausted:
            passed, finished = {}, False
        if options.recording and writers[options.recording].rows("examples"):
            score_recording(writers[options.recording], None, MetricContext(fields=options.fields, checks_fields=False))
        added = added_columns(table, procedure, passed)
        result = summed_up(table, procedure, added, finished)
        if out:
            result = replace(result, guarded_cells=write_table(out, table, added), path=out.path)
    # A function's source does not show what it calls, so its answers are kept only until the table is whole.
    for model, folder in zip(models, folders, strict=True) if finished and not out else ():
        if model.name.startswith(f"{PYTHON}:") and folder != options.recording:
            shutil.rmtree(folder, ignore_errors=True)
    return result, added


def _take_up(recording: RecordingWriter, model: RecordedModel, template: Template) -> None:
    """It must hold this model's answers to this prompt, or nothing yet."""
    assert model.signature
    before = recording.manifest
    # A function's answers depend on more than its source, and a server may move.
    folder = f"answers-{'' if model.signature.server else recording_name(model.signature)}"
    if not before.models:
        recording.update(models=(model.model_copy(update={"folder": folder.rstrip("-")}),), template=template)
        return
    last = before.models[-1]
    problems = [f"its template's {change}" for change in before.template.differences(template)]
    if before.imported_from or before.traffic is not None or not last.signature:
        problems.append("it holds imported outputs, or a gateway's traffic")
    elif changes := last.signature.differences(model.signature):
        problems += changes
    elif last.folder.startswith("answers-") and last.folder != folder:
        problems.append("the values that the function reads have changed")
    if problems:
        raise SmallfirstError(
            f"{recording.path} holds answers that were asked for in another way: {'; '.join(problems)}. "
            "Ask as before, or name a new --recording."
        )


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

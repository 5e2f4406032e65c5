"""`record`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from smallfirst.core.errors import SmallfirstError, require_positive
from smallfirst.core.files import StrPath, is_own_marker
from smallfirst.core.model_signature import Decoding
from smallfirst.core.money_formatting import format_money
from smallfirst.core.progress import log
from smallfirst.core.spending import Spending
from smallfirst.data import audio
from smallfirst.data.data_sources import Data, describe, places_in
from smallfirst.data.failed_rows import FailedRows, require_own_list
from smallfirst.data.presets import Preset, preset
from smallfirst.data.template import Template
from smallfirst.jobs.record.add_models import (
    keeps_qualities,
    models_to_run,
    plan_additions,
    require_inputs,
    require_texts,
)
from smallfirst.jobs.record.quality_scoring import MetricContext, score_recording
from smallfirst.jobs.record.record_inputs import RecordInputs
from smallfirst.jobs.record.record_options import (
    RecordOptions,
    check_prices,
    check_template,
    decoding_of,
    plan_models,
    store_examples,
    store_models,
    unreached,
)
from smallfirst.jobs.record.record_outputs import force_model, run_models
from smallfirst.jobs.record.record_signals import add_extras, check_extras
from smallfirst.metrics.metric_registry import make_metric, metric_for_fields, runs_unasked
from smallfirst.models.engine import Hardware
from smallfirst.models.model_arguments import Models, listed, model_names
from smallfirst.models.model_config import Pool, read_config
from smallfirst.models.person import is_person
from smallfirst.models.ray_cluster import connected
from smallfirst.recording.manifest import MANIFEST, Manifest, RecordedModel, Scoring
from smallfirst.recording.reader import Recording, finished_recording
from smallfirst.recording.writer import RecordingWriter, existing_manifest, require_input_elsewhere, writing
from smallfirst.task.answer_fields import GivenFieldRules, field_rules


def record(
    data: Data,
    models: Models = (),
    out: StrPath | None = None,
    *,
    task: str | None = None,
    template: str | None = None,
    reference: str | None = None,
    metric: str | None = None,
    fields: GivenFieldRules = None,
    shots: int | None = None,
    choices: Sequence[str | int] | None = None,
    limit: int | None = None,
    max_new_tokens: int | None = None,
    beams: int = 1,
    precision: str | None = None,
    language: str | None = None,
    embeddings: bool = False,
    teacher_force: bool = False,
    ensemble: Sequence[str] = (),
    max_spend: float | None = None,
    ray: bool = False,
    config: StrPath | None = None,
    device: str | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    group: str | None = None,
    encoding: str | None = None,
    samples: int | None = None,
    verifier: str | None = None,
    segment: bool = False,
    timestamps: bool = False,
) -> Recording:
    """Run each model over some examples once, and keep all that they give. Calling it again finishes what is missing.

    Args:
        data: A file, "hf:NAME", a frame, or prompts, dicts or chats. Given a recording, it adds the models to that.
        models: Cheapest first: names, functions or fitted estimators. The last may be "person", for whom the
            references stand. With none, a recording is only scored again.
        out: The recording's folder.
        task: A preset, which sets the template, the reference and the metric.
        template: The prompt, with columns in braces, such as "Which team? {ticket}".
        reference: The column of right answers. Without one, quality is agreement with the last model.
        metric: What scores an output. By default it is picked from the references.
        fields: When a field of a structured answer is the same: {"reason": "ignore", "total": "within:0.01"}.
        shots: How many solved examples go before each prompt.
        choices: The only answers that a model may give.
        limit: Record a random sample of this many rows.
        max_new_tokens: The longest output.
        beams: Above 1, local models decode by beam search.
        precision: Of local models, such as "int8" or "float32".
        language: Of the audio, such as "en". By default it is detected.
        embeddings: Keep the hidden states that the embedding rules read.
        teacher_force: Measure the entropy along the reference, for a proxy to learn.
        ensemble: Further local models, for the mutual information.
        max_spend: Stop before the calls could cost more than this.
        ray: Run the models on a Ray cluster.
        config: A `models.toml`, with models' names, addresses and prices.
        device: "cpu", "cuda", "cuda:N" or "mps". By default an NVIDIA GPU, if there is one.
        batch_size: The most inputs in one batch.
        seed: Seeds the sample and the shots.
        group: A column. Rows that share its value are never split between training and test.
        encoding: The file's encoding, where it is not UTF-8.
        samples: Further answers to each request from every model but the last, for the rule `consistency`.
        verifier: A model that says whether those models' answers are right.
        segment: Cut long audio at its pauses into examples.
        timestamps: Give each spoken phrase its time.
    """
    require_positive(samples=samples, limit=limit, max_new_tokens=max_new_tokens, beams=beams, batch_size=batch_size)
    recording = Path(data) if isinstance(data, str | os.PathLike) and is_own_marker(Path(data) / MANIFEST) else None
    names = model_names(models) if listed(models) or not recording or samples or verifier else []
    job = RecordOptions(
        read_config(config),
        decoding_of(max_new_tokens, beams, choices, language, timestamps),
        precision,
        embeddings,
        Hardware(device, batch_size, Pool() if ray else None),
        teacher_force,
        ensemble,
        FailedRows(),
        Spending(max_spend),
        samples,
        verifier,
        field_rules(fields),
    )
    if recording:
        flags = {"task": task, "template": template, "reference": reference, "shots": shots, "limit": limit}
        _refuse_flags_for_data(flags | {"group": group, "encoding": encoding, "segment": segment or None})
        if out is not None and Path(out).resolve() != recording.resolve():
            raise SmallfirstError(f"Models are added to {describe(data)} itself. Drop -o, or copy the folder first.")
        if not names:
            return _score_again(recording, job, metric)
        return _add_models(recording, names, job, metric, max_new_tokens)
    if out is None:
        raise SmallfirstError(f"{describe(data)} is no recording, so name the folder to record to with -o.")
    chosen = _task(task, template=template, reference=reference, metric=metric, shots=shots)

    # Every mistake that can be found is found before a model runs or the folder changes.
    before = existing_manifest(out) or Manifest()
    require_input_elsewhere(data, Path(out), before)
    require_own_list(Path(out))
    chosen = chosen.model_copy(update={"reference": chosen.reference or before.reference})
    group = group or before.group
    examples = RecordInputs(data, chosen, group, encoding, limit, job.failures, segment)
    examples.choose(chosen.shots, before.template, limit, seed)
    rendering = examples.template
    check_template(before, rendering, str(out))
    if timestamps and not rendering.audio:
        raise SmallfirstError("--timestamps is for speech, and this data is text. Drop it.")
    if teacher_force and not examples.has_references:
        raise SmallfirstError("--teacher-force needs references. Name their column with --reference.")
    length = max_new_tokens or chosen.max_new_tokens or (audio.MAX_NEW_TOKENS if rendering.audio else None)
    job = replace(job, decoding=decoding_of(length, beams, choices, language, timestamps))
    metric = chosen.metric or _metric(before.scoring, rendering, job.decoding)
    planned = plan_models(before.model_copy(update={"template": rendering}), names, job)
    if is_person(planned[-1].signature) and not examples.has_references:
        raise SmallfirstError("The references stand for a person's answers. Name their column with --reference.")
    check_extras(planned, job)
    _check_metric_and_prices(metric, [model for model in planned if model.name in names], job)

    with connected(ray), writing(out) as writer:
        if writer.manifest.models != before.models:  # another writer came and went meanwhile
            check_template(writer.manifest, rendering, str(out))
            planned = plan_models(writer.manifest.model_copy(update={"template": rendering}), names, job)
        store_examples(writer, examples)
        store_models(writer, rendering, planned)
        writer.update(reference=chosen.reference, group=group)
        _run_and_score(writer, names, job, metric, job.decoding.choices or chosen.fixed_labels)
        job.failures.write(writer.path, (*places_in(data), *_asked_again(planned, names)))
    return _finished(out, job)


def _add_models(
    folder: Path, names: list[str], job: RecordOptions, metric: str | None, max_new_tokens: int | None
) -> Recording:
    flags = job.decoding.model_dump(exclude_defaults=True)
    flags |= {"max_new_tokens": max_new_tokens} if max_new_tokens else {}
    require_own_list(folder)
    with connected(bool(job.hardware.pool)), writing(folder) as writer:
        before = writer.manifest
        require_inputs(writer)
        asked = models_to_run(before, names)
        planned = plan_additions(before, names, job, flags)
        metric = metric or _inherited_metric(before, folder)
        check_extras(planned, job)
        keeps = keeps_qualities(writer, planned, metric)
        _check_metric_and_prices(metric, [model for model in planned if model.name in asked], job)
        store_models(writer, before.template, planned)
        labels = before.scoring.labels if planned[-1].name == before.models[-1].name else ()
        _run_and_score(writer, asked, job, metric, labels, keeps)
        job.failures.write(folder, _asked_again(planned, asked))
    return _finished(folder, job)


def _asked_again(models: Sequence[RecordedModel], names: Sequence[str]) -> tuple[str, ...]:
    """How the errors start that this command has tried again."""
    return (*map(unreached, names), *["example "] * (models[-1].name in names))


def _score_again(folder: Path, job: RecordOptions, metric: str | None) -> Recording:
    with writing(folder) as writer:
        before = writer.manifest
        if not before.models:
            raise SmallfirstError(f"{folder} has no outputs yet. Repeat the command that was to make it.")
        if not metric and not before.scoring.metric and not job.fields:
            raise SmallfirstError(f"{folder} has no metric. Name a model to add with -m, or a --metric to score by.")
        metric = metric or _inherited_metric(before, folder)
        require_texts(writer)
        _check_metric_and_prices(metric, [], job)
        score_recording(
            writer,
            metric,
            MetricContext(before.scoring.labels, job.hardware.device, job.config, job.spending, job.fields),
        )
    return _finished(folder, job)


def _inherited_metric(manifest: Manifest, folder: Path) -> str | None:
    metric = None if manifest.scoring.picked else manifest.scoring.metric
    if metric and manifest.imported_from and not runs_unasked(metric):
        raise SmallfirstError(f"{folder} was scored by {metric}. If you trust that, give --metric {metric}.")
    return metric


def _refuse_flags_for_data(flags: dict[str, object]) -> None:
    for name, value in flags.items():
        if value is not None:
            raise SmallfirstError(
                f"--{name} is for reading data, and a recording's examples stay as they are. Drop it."
            )


def _check_metric_and_prices(metric: str | None, models: Sequence[RecordedModel], job: RecordOptions) -> None:
    if metric := metric_for_fields(metric, job.fields):
        make_metric(metric, device=job.hardware.device, config=job.config, spending=job.spending)
    if job.spending.limit is not None:
        check_prices(models)


def _run_and_score(
    writer: RecordingWriter,
    names: list[str],
    job: RecordOptions,
    metric: str | None,
    labels: Sequence[str],
    imported: bool = False,
) -> None:
    run_models(writer, names, job)
    if job.samples or job.verifier:
        add_extras(writer, names, job)
    score_recording(
        writer, metric, MetricContext(labels, job.hardware.device, job.config, job.spending, job.fields), imported
    )
    for model in map(writer.model, names):
        if model.forcing:
            force_model(writer, model, replace(job.hardware, pool=None))


def _finished(folder: StrPath, job: RecordOptions) -> Recording:
    if job.spending.stopped:
        log.warning(
            f"Stopped at --max-spend, having {job.spending}: the next call could cost "
            f"{format_money(job.spending.unaffordable)}. Repeat the command to spend as much again."
        )
    elif job.spending.total:
        log.info(f"This command {job.spending}.")
    return finished_recording(folder, job.failures)


def _task(name: str | None, **flags: str | int | None) -> Preset:
    given = {flag: value for flag, value in flags.items() if value is not None}
    task = (preset(name) if name else Preset()).model_copy(update=given)
    if task.shots < 0:
        raise SmallfirstError(f"--shots is {task.shots}. Give a whole number of at least 0.")
    return task


def _metric(before: Scoring, template: Template, decoding: Decoding) -> str | None:
    """The one that was named before, or that the job implies. None leaves it to the references."""
    if before.metric and not before.picked:
        return before.metric
    wer = "wer" if decoding.language in (None, "en") else f"wer:{decoding.language}"
    implied = wer if template.audio else "choice" if decoding.choices else None
    if implied:
        log.info(f"Scoring with the metric {implied}. Choose another with --metric.")
    return implied

"""`record`."""

from collections.abc import Sequence
from pathlib import Path

from smallfirst.batch.forcing import force_model
from smallfirst.batch.generating import run_models
from smallfirst.batch.intake import Intake
from smallfirst.batch.record import Job, check_prices, check_template, plan_models, store_examples, store_models
from smallfirst.batch.scoring import Means, score_recording
from smallfirst.core.errors import SmallfirstError, require_positive
from smallfirst.core.files import StrPath
from smallfirst.core.progress import log
from smallfirst.core.signature import Decoding
from smallfirst.core.spending import Spending
from smallfirst.data import audio
from smallfirst.data.failures import Failures, require_own_list
from smallfirst.data.source import Data
from smallfirst.data.task import Task, preset
from smallfirst.data.template import Template
from smallfirst.engines.base import Hardware
from smallfirst.engines.cluster import connected
from smallfirst.engines.spec import Pool, read_config
from smallfirst.metrics.registry import make_metric
from smallfirst.recording.manifest import Manifest, Scoring
from smallfirst.recording.recording import Recording, finished_recording
from smallfirst.recording.writer import existing_manifest, require_input_elsewhere, writing


def record(
    data: Data,
    models: Sequence[str],
    out: StrPath,
    *,
    task: str | None = None,
    template: str | None = None,
    reference: str | None = None,
    metric: str | None = None,
    shots: int | None = None,
    choices: Sequence[str] | None = None,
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
) -> Recording:
    """Run each model, cheapest first, over `data`. Calling it again finishes what is missing.

    `data` is a file, `hf:NAME`, or an iterable of prompts, of dicts or of chats.
    """
    require_positive(limit=limit, max_new_tokens=max_new_tokens, beams=beams, batch_size=batch_size)
    if max_spend is not None and not max_spend > 0:
        raise SmallfirstError(f"--max-spend is {max_spend:g}. Give an amount of money above 0.")
    names = model_names(models)
    chosen = _task(task, template=template, reference=reference, metric=metric, shots=shots)

    # Every mistake that can be found is found before a model runs or the folder changes.
    before = existing_manifest(out) or Manifest()
    require_input_elsewhere(data, Path(out), before)
    require_own_list(Path(out))
    chosen = chosen.model_copy(update={"reference": chosen.reference or before.reference})
    group = group or before.group
    failures = Failures()
    examples = Intake(data, chosen, group, encoding, failures)
    examples.choose(chosen.shots, before.template, limit, seed)
    rendering = examples.template
    check_template(before, rendering, str(out))
    if teacher_force and not examples.has_references:
        raise SmallfirstError("--teacher-force needs references. Name their column with --reference.")
    length = max_new_tokens or chosen.max_new_tokens or (audio.MAX_NEW_TOKENS if rendering.audio else None)
    decoding = _decoding(length, beams, choices).model_copy(update={"language": language and language.casefold()})
    job = Job(
        read_config(config),
        decoding,
        precision,
        embeddings,
        Hardware(device, batch_size, Pool() if ray else None),
        teacher_force,
        ensemble,
        failures,
        Spending(max_spend),
    )
    metric = chosen.metric or _metric(before.scoring, rendering, decoding)
    if metric:
        make_metric(metric, device=device, config=job.config, spending=job.spending)
    planned = plan_models(before, names, job)
    if max_spend is not None:
        check_prices([model for model in planned if model.name in names])

    with connected(ray), writing(out) as writer:
        if writer.manifest.models != before.models:  # another writer came and went meanwhile
            check_template(writer.manifest, rendering, str(out))
            planned = plan_models(writer.manifest, names, job)
        store_examples(writer, examples)
        store_models(writer, rendering, planned)
        writer.update(reference=chosen.reference, group=group)
        run_models(writer, names, job)
        score_recording(
            writer, metric, Means(decoding.choices or chosen.fixed_labels, device, job.config, job.spending)
        )
        for model in map(writer.model, names):
            if model.forcing:
                force_model(writer, model, Hardware(device, batch_size))
        failures.write(writer.path)
    if job.spending.stopped:
        log.warning(f"Stopped at --max-spend, having {job.spending}. Repeat the command to spend as much again.")
    elif job.spending.total:
        log.info(f"This command {job.spending}.")
    return finished_recording(out, failures)


def model_names(models: Sequence[str]) -> list[str]:
    names = [models] if isinstance(models, str) else [str(model) for model in models]
    if not names or len(set(names)) < len(names):
        raise SmallfirstError("Name each model once, cheapest first: -m SMALL -m LARGE.")
    return names


def _task(name: str | None, **flags: str | int | None) -> Task:
    given = {flag: value for flag, value in flags.items() if value is not None}
    task = (preset(name) if name else Task()).model_copy(update=given)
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


def _decoding(max_new_tokens: int | None, beams: int, choices: Sequence[str] | None) -> Decoding:
    if choices is None:
        return Decoding(max_new_tokens=max_new_tokens or Decoding().max_new_tokens, beams=beams)
    answers = tuple(choice.strip() for choice in (choices.split(",") if isinstance(choices, str) else choices))
    if len(answers) < 2 or len(set(answers)) < len(answers) or not all(answers):
        raise SmallfirstError(f"--choices is {list(answers)}. Give two or more different answers, such as A,B,C.")
    if beams > 1:
        raise SmallfirstError("--choices scores every answer, so there is nothing for --beams to search. Drop one.")
    return Decoding(choices=answers)

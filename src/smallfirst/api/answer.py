"""`answer`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from smallfirst.batch.record import Job, check_prices, decoding_of, plan_models
from smallfirst.cascade.target import Floors, Target, floors_of
from smallfirst.core.destination import Destination
from smallfirst.core.errors import SmallfirstError, require_positive, require_seed, unknown
from smallfirst.core.files import StrPath, cache_folder
from smallfirst.core.frames import is_frame, with_columns
from smallfirst.core.hashing import digest
from smallfirst.core.progress import log
from smallfirst.core.spending import Spending
from smallfirst.data.source import Data
from smallfirst.engines import registry
from smallfirst.engines.base import Hardware, Needs
from smallfirst.engines.cluster import connected
from smallfirst.engines.functions import PYTHON
from smallfirst.engines.naming import Models, model_names
from smallfirst.engines.person import PERSON
from smallfirst.engines.spec import Pool, read_config
from smallfirst.labelling.estimate import estimate
from smallfirst.labelling.guessing import Learner
from smallfirst.labelling.journal import journal_at
from smallfirst.labelling.output import require_room, write_table
from smallfirst.labelling.paid import OutOfMoney, Paid
from smallfirst.labelling.procedure import Procedure
from smallfirst.labelling.result import added_columns, summed_up
from smallfirst.labelling.table import Table
from smallfirst.recording.manifest import Manifest, Model
from smallfirst.students.engine import STUDENT
from smallfirst.task.answers import label_key


def answer(
    data: Data,
    models: Models,
    out: StrPath | None = None,
    *,
    template: str | None = None,
    choices: Sequence[str | int] | None = None,
    keep: float = 0.95,
    confidence: float = 0.9,
    min_recall: Floors = None,
    max_spend: float | None = None,
    dry_run: bool = False,
    student: str = "auto",
    max_new_tokens: int | None = None,
    config: StrPath | None = None,
    device: str | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    encoding: str | None = None,
    header: int | None = None,
    ray: bool = False,
) -> Any:
    """Label a table with as few calls to a large model as it takes. Calling it again pays for nothing twice.

    Args:
        data: A file, a frame or a list of texts.
        models: The model whose answers you want, after any cheaper ones, which are used where they repay their cost.
        out: A .csv, .tsv, .xlsx, .parquet or .jsonl file, which gets the table's columns and the answers.
        template: The prompt, with columns in braces, such as "Which topic? {text}".
        choices: The labels to choose from. Numbers come back as text.
        keep: Promise that this share of the rows get the last model's answer.
        confidence: The chance that the promise is true.
        min_recall: Recalls to promise too, such as {"fraud": 0.9}.
        max_spend: Stop before the calls could cost more than this.
        dry_run: Only estimate what the last model alone would cost.
        student: "auto", "none", "ngrams" or an encoder.
        max_new_tokens: The longest answer.
        config: A `models.toml`, with models' names, addresses and prices.
        device: "cpu", "cuda", "cuda:N" or "mps". By default an NVIDIA GPU, if there is one.
        batch_size: The most inputs in one batch.
        seed: Seeds the choice of rows.
        encoding: The file's encoding, where it is not UTF-8.
        header: The number of the header's line, where a table is ambiguous.
        ray: Make the last pass over the table on a Ray cluster.

    Returns:
        For a frame, that frame with `answer`, `model`, `probability` and `error`. Otherwise, and for a dry run, a
            summary with `rows`, `calls`, `new_calls`, `cost`, `large_cost`, `promise`, `labels` and `to_frame()`.
    """
    require_positive(max_new_tokens=max_new_tokens, batch_size=batch_size)
    target = Target.of(keep, None, None, None, confidence).with_floors(floors_of(min_recall, None))
    names = model_names(models)
    if PERSON in names:
        raise SmallfirstError("answer needs a model's answers. For a person, use record, fit and run.")
    decoding = decoding_of(max_new_tokens, 1, choices, None, False)
    for floor in target.floors if decoding.choices else ():
        if label_key(floor.label) not in map(label_key, decoding.choices or ()):
            raise unknown("label", floor.label, decoding.choices or ())
    hardware = Hardware(device, batch_size, Pool() if ray else None)
    job = Job(read_config(config), decoding, None, False, hardware, spending=Spending(max_spend))
    destination = None if out is None else Destination(Path(out), "labelled table").check([data])
    table = Table.read(data, template, encoding, header)
    if destination:
        require_room(table, destination)
    if dry_run:
        return estimate(table, names, decoding, job.config)
    planned = _planned(table, names, job, limited=max_new_tokens is not None)
    path = _journal_path(destination, names)
    with connected(ray), journal_at(path, destination.path if destination else path) as journal:
        *cheaper, large = (
            Paid(model, table.inputs, journal, job.spending, hardware.for_model(model.name, job.config), template or "")
            for model in planned
        )
        large.needs = Needs(logprobs=False)
        learner = Learner(
            table.inputs, table.template, student, require_seed(seed), hardware.for_model(STUDENT, job.config)
        )
        priced = all(model.prices for model in planned)
        procedure = Procedure(large, cheaper, learner, table.copies, target, "money" if priced else "seconds")
        try:
            passed, finished = procedure.run(seed), True
        except OutOfMoney:
            passed, finished = {}, False
        added = added_columns(table, procedure, passed)
        result = summed_up(table, procedure, added, finished)
        if destination:
            result = replace(result, guarded_cells=write_table(destination, table, added))
    # A function's source does not show what it calls, so its answers are kept only until the table is whole.
    if finished and not destination and any(name.startswith(f"{PYTHON}:") for name in names):
        path.unlink()
    if not is_frame(data):
        return replace(result, path=destination.path if destination else None)
    (log.info if finished and not result.errors else log.warning)(str(result))
    frame = with_columns(data, added)
    getattr(frame, "attrs", {})["smallfirst"] = result.to_dict()
    return frame


def _planned(table: Table, names: list[str], job: Job, limited: bool) -> tuple[Model, ...]:
    """A server needs no limit on tokens, and under one a model that reasons might never answer."""
    manifest = Manifest(template=table.template)
    for name in names:
        unlimited = not limited and registry.find_spec(name, job.config).engine in registry.SERVERS
        decoding = job.decoding.model_copy(update={"max_new_tokens": 0}) if unlimited else job.decoding
        manifest = manifest.model_copy(
            update={"models": plan_models(manifest, [name], replace(job, decoding=decoding))}
        )
    if job.spending.limit is not None:
        check_prices(manifest.models)
    return manifest.models


def _journal_path(destination: Destination | None, names: list[str]) -> Path:
    if destination:
        return destination.path.with_name(f".{destination.path.stem}.answers")
    return cache_folder() / "answers" / f"{digest(names)[:16]}.answers"

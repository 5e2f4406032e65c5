"""`import_` and `export`."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from smallfirst.core.dataframes import items_of
from smallfirst.core.destination_file import DestinationFile
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.files import StrPath
from smallfirst.core.timestamps import When, parse_when
from smallfirst.data.template import Template
from smallfirst.jobs.importing.import_sources import ImportOptions, Source
from smallfirst.jobs.importing.importer import import_sources
from smallfirst.logs.answer_tables import answer_columns
from smallfirst.logs.import_types import CallFilter
from smallfirst.logs.log_files import files_at
from smallfirst.metrics.metric_registry import make_metric, metric_for_fields
from smallfirst.models.model_config import read_config
from smallfirst.recording.exchange_writer import exported
from smallfirst.recording.reader import Recording, RecordingReader, finished_recording
from smallfirst.task.answer_fields import GivenFieldRules, field_rules


def import_(
    file: StrPath | Sequence[StrPath] | Iterable[Mapping[str, Any]],
    out: StrPath,
    *,
    answer: str | Sequence[str] | Mapping[str, str] = (),
    template: str | None = None,
    reference: str | None = None,
    task: str | Sequence[str] | None = None,
    model: str | None = None,
    since: When | None = None,
    metric: str | None = None,
    fields: GivenFieldRules = None,
    costs: Mapping[str, float] | None = None,
    config: StrPath | None = None,
    group: str | None = None,
    encoding: str | None = None,
) -> Recording:
    """Make a recording from answers that you already have. It calls no model.

    Args:
        file: Logs of past calls, a table, Batch files or the exchange format: one file, several, a folder, a frame or
            a list of dicts.
        out: The recording's folder.
        answer: A table's column of answers, or a dict from each model to its column, cheapest first.
        template: The prompt that a table's rows got.
        reference: The column of right answers.
        task: Where a log mixes tasks: a name, words of its instructions, or "all".
        model: Take this model's calls. By default, those of the one that cost most.
        since: Take the calls from a date, or an age such as "14d", on.
        metric: Scores the outputs that have no quality.
        fields: When a field of a structured answer is the same: {"reason": "ignore", "total": "within:0.01"}.
        costs: The price of one output by model, where the files give none.
        config: A `models.toml`, with models' names, addresses and prices.
        group: A column. Rows that share its value are never split between training and test.
        encoding: The file's encoding, where it is not UTF-8.
    """
    for name, cost in (costs or {}).items():
        if not 0 <= cost < math.inf:
            raise SmallfirstError(f"The cost of {name} is {cost}. Give the price of one output, as 0 or more.")
    tasks = [task] if isinstance(task, str) else task or ()
    options = ImportOptions(
        metric=metric,
        fields=field_rules(fields),
        costs=costs or {},
        config=read_config(config),
        group=group,
        encoding=encoding,
        answers=answer_columns(answer or ()),
        template=Template(text=template),
        reference=reference,
        choice=CallFilter(tuple(tasks), model, None if since is None else parse_when(since)),
    )
    if metric := metric_for_fields(metric, options.fields):
        make_metric(metric, config=options.config)
    failures = import_sources(sources_of(file), Path(out), options)
    return finished_recording(out, failures)


def sources_of(given: Any) -> list[Source]:
    if isinstance(given, str | os.PathLike):
        return [*files_at(Path(given))]
    items = list(items_of(given))
    if not items:
        raise SmallfirstError("There is nothing to import. Give a file, or at least one row.")
    if all(isinstance(item, str | os.PathLike) for item in items):
        return [file for item in items for file in files_at(Path(item))]
    return [items]


def export(recording: StrPath, out: StrPath, *, inputs: bool = True) -> None:
    """Write a recording as JSON Lines in the exchange format, which `import_` reads.

    Args:
        recording: Its folder.
        out: The file to write.
        inputs: False leaves out the prompts and the references.
    """
    reader = RecordingReader(recording)
    if Path(out).resolve().is_relative_to(reader.path.resolve()):
        raise SmallfirstError(f"{out} lies within the recording. Choose an -o outside it.")
    destination = DestinationFile(Path(out), "export")
    with destination.check().replacing() as file:
        file.writelines(exported(reader, inputs))

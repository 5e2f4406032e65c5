"""`answer`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from smallfirst.cascade.target import Floors, Target, floors_of
from smallfirst.core.dataframes import first_rows, is_frame, with_columns
from smallfirst.core.destination_file import DestinationFile
from smallfirst.core.errors import SmallfirstError, require_positive, require_seed, unknown
from smallfirst.core.files import StrPath
from smallfirst.core.progress import log
from smallfirst.core.spending import Spending
from smallfirst.data.data_sources import Data
from smallfirst.jobs.answer.answer_job import AnswerOptions, label_table
from smallfirst.jobs.answer.answer_schema import GivenSchema, response_format_of
from smallfirst.jobs.answer.dry_run import estimate
from smallfirst.jobs.answer.input_table import InputTable
from smallfirst.jobs.answer.labelled_table import require_room
from smallfirst.jobs.record.record_options import RecordOptions, decoding_of
from smallfirst.models.engine import Hardware
from smallfirst.models.model_arguments import Models, model_names
from smallfirst.models.model_config import Pool, read_config
from smallfirst.models.person import PERSON
from smallfirst.task.answer_fields import JUDGE, GivenFieldRules, field_rules
from smallfirst.task.answer_types import label_key


def answer(
    data: Data,
    models: Models,
    out: StrPath | None = None,
    *,
    template: str | None = None,
    choices: Sequence[str | int] | None = None,
    system: str | None = None,
    schema: GivenSchema | None = None,
    fields: GivenFieldRules = None,
    limit: int | None = None,
    recording: StrPath | None = None,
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
        system: A system prompt for every row.
        schema: A JSON schema, its file, or a pydantic model. Answers must fit it, and each field gets a column.
        fields: When a field of a structured answer is the same: {"reason": "ignore", "total": "within:0.01"}.
        limit: Take only the first rows, to try a prompt.
        recording: A folder that keeps the paid answers. The student trains on those, and none is paid twice.
        keep: Promise that this share of the rows get the last model's answer.
        confidence: The chance that the promise is true.
        min_recall: Recalls to promise too, such as {"fraud": 0.9}.
        max_spend: Stop before the calls could cost more than this.
        dry_run: Only show a prompt, and estimate what the last model alone would cost.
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
    require_positive(max_new_tokens=max_new_tokens, batch_size=batch_size, limit=limit)
    rules = field_rules(fields)
    if JUDGE in rules.values():
        raise SmallfirstError("answer has no judge. Give the field exact, within:X or ignore.")
    if schema is not None and choices:
        raise SmallfirstError("--schema and --choices both say what an answer may be. Put the labels in an enum.")
    response_format = None if schema is None else response_format_of(schema)
    target = Target.of(keep, None, None, None, confidence).with_floors(floors_of(min_recall, None))
    names = model_names(models)
    if PERSON in names:
        raise SmallfirstError("answer needs a model's answers. For a person, use record, fit and run.")
    decoding = decoding_of(max_new_tokens, 1, choices, None, False)
    for floor in target.floors if decoding.choices else ():
        if label_key(floor.label) not in map(label_key, decoding.choices or ()):
            raise unknown("label", floor.label, decoding.choices or ())
    hardware = Hardware(device, batch_size, Pool() if ray else None)
    job = RecordOptions(read_config(config), decoding, None, False, hardware, spending=Spending(max_spend))
    destination = None if out is None else DestinationFile(Path(out), "labelled table").check([data])
    table = InputTable.read(data, template, encoding, header, system, response_format, limit)
    if destination:
        require_room(table, destination)
    if dry_run:
        return estimate(table, names, decoding, job.config)
    kept = None if recording is None else Path(recording)
    options = AnswerOptions(names, target, student, require_seed(seed), max_new_tokens is not None, rules, kept)
    result, added = label_table(table, options, job, destination)
    if not is_frame(data):
        return result
    (log.info if result.promise and not result.errors else log.warning)(str(result))
    frame = with_columns(first_rows(data, len(table.rows)) if limit else data, added)
    getattr(frame, "attrs", {})["smallfirst"] = result.to_dict()
    return frame

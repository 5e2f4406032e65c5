"""Writing the exchange format, a chunk of columns at a time."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from smallfirst.core.arrow_columns import evenly, filled_columns, records_of, values_of
from smallfirst.core.decoding_settings import without_texts
from smallfirst.core.hashing import prompt_digests
from smallfirst.core.json_writer import encoded
from smallfirst.core.messages import Json
from smallfirst.core.output_table import COSTED, Outputs
from smallfirst.core.progress import log
from smallfirst.core.request import INPUT_KEYS
from smallfirst.recording.aligned_tables import AlignedTable
from smallfirst.recording.exchange_reader import OUTPUT_KEYS, SCORED
from smallfirst.recording.manifest import RecordedModel
from smallfirst.recording.parquet_parts import examples_of
from smallfirst.recording.reader import RecordingReader

CHUNK = 2048


def exported(reader: RecordingReader, inputs: bool) -> Iterator[bytes]:
    """Lines of JSON, many at a time. An example without any output is left out."""
    models = reader.manifest.models
    if reader.manifest.scoring.is_outdated:
        log.warning(
            f"These scores are from before the metric was corrected. First run: smallfirst record {reader.path}"
        )
    scoring = {name: [getattr(reader.manifest.scoring, name)] for name in ("metric", "agreement_with")}
    of_models = [_outputs(reader, model) for model in models]
    for examples, *outputs in zip(evenly(reader.chunks("examples", rows=CHUNK), CHUNK), *of_models, strict=True):
        size = len(examples)
        columns = _example_columns(examples, inputs) | {name: value * size for name, value in scoring.items()}
        columns["outputs"] = records_of({model.name: made for model, made in zip(models, outputs, strict=True)}, size)
        yield encoded(line for line in records_of(columns, size) if line["outputs"])


def _example_columns(examples: pa.Table, inputs: bool) -> dict[str, list[Any]]:
    columns = filled_columns(examples.select(["id", "split", "group", "served_by", "random"]))
    times = values_of(examples["time"].cast(pa.int64()))
    columns["time"] = [time and datetime.fromtimestamp(time / 1e6, UTC).isoformat() for time in times]
    settings = (text and json.loads(text) for text in values_of(examples["settings"]))
    columns["settings"] = [(given and (given if inputs else without_texts(given))) or None for given in settings]
    # The hash is written where the input does not give it. It keeps equal inputs together, and ties broken as before.
    hashes = values_of(examples["input_hash"])
    if not inputs:
        return columns | {"input_hash": hashes}
    filled = {name for name in INPUT_KEYS if examples[name].null_count < len(examples)}
    if filled == {"prompt"} and not examples["prompt"].null_count:
        columns["prompt"] = values_of(examples["prompt"])
        derived: list[str | None] = [*prompt_digests(columns["prompt"])]
    else:
        whole = list(examples_of(examples))
        stored = [example.stored_input() for example in whole]
        columns |= {name: [given.get(name) for given in stored] for name in INPUT_KEYS}
        derived = [None if example.audio else example.input_hash for example in whole]
    columns["references"] = [several or None for several in values_of(examples["references"])]
    columns["input_hash"] = [None if kept == again else kept for kept, again in zip(hashes, derived, strict=True)]
    return columns


def _outputs(reader: RecordingReader, model: RecordedModel) -> Iterator[list[Json | None]]:
    outputs = AlignedTable(reader, model.outputs, ["key", *dict.fromkeys((*OUTPUT_KEYS, *COSTED))]).chunks(CHUNK)
    qualities = AlignedTable(reader, model.quality, ["case", *SCORED]).chunks(CHUNK)
    for made, scored in zip(outputs, qualities, strict=True):
        costs = Outputs(made).costs("money", model.prices) if model.prices else Outputs(made).numbers("cost")
        made = made.set_column(made.column_names.index("cost"), "cost", pa.array(costs, from_pandas=True))
        differs = pc.not_equal(scored["value"], scored["quality"])
        scored = scored.set_column(
            scored.column_names.index("value"), "value", pc.if_else(differs, scored["value"], None)
        )
        columns = filled_columns(made.select(OUTPUT_KEYS)) | filled_columns(scored.select(SCORED))
        if "tool_calls" in columns:
            columns["tool_calls"] = [calls and json.loads(calls) for calls in columns["tool_calls"]]
        present = made["key"].is_valid().to_numpy().tolist()
        yield [fields if there else None for fields, there in zip(records_of(columns, len(made)), present, strict=True)]

"""The exchange format: one example on each line, with every model's output."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter, ValidationError, model_validator
from typing_extensions import TypedDict

from smallfirst.core.errors import first_problem
from smallfirst.core.example import Example
from smallfirst.core.output import FLOOR, ROUNDING, Output
from smallfirst.core.outputs import Outputs
from smallfirst.core.request import read_input
from smallfirst.core.scratch import Scratch
from smallfirst.core.settings import without_texts
from smallfirst.data.examples import hashed_columns, settings_of, split_of
from smallfirst.data.row import Row, as_number, as_text, is_blank, plain
from smallfirst.data.task import Task
from smallfirst.data.template import checked_messages, structured
from smallfirst.recording.lookup import lookup
from smallfirst.recording.manifest import Model
from smallfirst.recording.parts import examples_of
from smallfirst.recording.recording import Reader

_MOMENT = TypeAdapter(datetime)
SCORED = ("quality", "value", "weight")


def _logprob(value: Any) -> float:
    value = as_number(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not value <= ROUNDING:
        raise ValueError(f"{value!r:.20} is no log-prob. Give natural logs of probabilities (0 or less), or no list")
    return min(float(max(value, FLOOR)), 0.0)


LogProbs = list[Annotated[float, BeforeValidator(_logprob)]]
Number = Annotated[float, BeforeValidator(as_number)]
Amount = Annotated[Number, Field(ge=0, allow_inf_nan=False)]
Count = Annotated[int, Field(ge=0, lt=2**53)]
Text = Annotated[str, BeforeValidator(as_text)]


class Cue(TypedDict):
    start: Amount
    end: Amount
    text: Text


class Exchanged(BaseModel):
    """One output as the format writes it. Other keys are ignored."""

    text: Text | None = None
    logprobs: LogProbs | None = None
    tokens: list[Text] | None = None
    runner_up_logprobs: LogProbs | None = None
    entropies: list[Annotated[float, Field(ge=-ROUNDING, allow_inf_nan=False)]] | None = None
    quality: Annotated[Number, Field(ge=0, le=1, allow_inf_nan=False)] | None = None
    value: Annotated[Number, Field(allow_inf_nan=False)] | None = None
    weight: Annotated[Number, Field(gt=0, allow_inf_nan=False)] | None = None
    cost: Amount | None = None
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    cached_tokens: Count | None = None
    cache_write_tokens: Count | None = None
    seconds: Amount | None = None
    finish_reason: str | None = None
    tool_calls: list[Any] | None = None
    cues: list[Cue] | None = None
    error: str | None = None
    fault: str | None = None
    samples: list[Text] | None = None
    sample_cost: Amount | None = None
    sample_seconds: Amount | None = None
    sample_setup_cost: Amount | None = None
    sample_setup_seconds: Amount | None = None
    verdict: Annotated[Number, Field(ge=0, le=1, allow_inf_nan=False)] | None = None
    verdict_cost: Amount | None = None
    verdict_seconds: Amount | None = None

    @model_validator(mode="after")
    def _one_value_a_token(self) -> Self:
        for name in ("tokens", "runner_up_logprobs", "entropies"):
            values = getattr(self, name)
            if values and self.logprobs and len(values) != len(self.logprobs):
                raise ValueError(f"it has {len(values)} {name} and {len(self.logprobs)} logprobs. Give one a token")
        return self

    def output(self) -> Output:
        return Output(**{name: getattr(self, name) for name in OUTPUT_KEYS})


OUTPUT_KEYS = [name for name in Exchanged.model_fields if name not in SCORED]


def parse_line(row: Row, id: str, group: str | None, folder: Path, task: Task) -> tuple[Example, dict[str, Exchanged]]:
    if row.problem:
        raise row.error(row.problem)
    shape = 'Write it as "outputs": {"MODEL": {"text": "...", "logprobs": [...]}}.'
    given = row.require("outputs", shape)
    if not isinstance(given, dict) or not given:
        raise row.error(f"'outputs' names no model. {shape}")
    outputs = {}
    for model, fields in given.items():
        try:
            if fields is not None:
                named = {plain(key): value for key, value in fields.items()} if isinstance(fields, dict) else fields
                outputs[model] = Exchanged.model_validate(named)
        except ValidationError as error:
            raise row.error(f"in the output of {model}, {first_problem(error)}. Mend or remove that value.") from None
    messages = structured(row, "messages", list)
    stored = {
        "prompt": None if is_blank(row.get("prompt")) else as_text(row.get("prompt")),
        "audio": None if is_blank(row.get("audio")) else str((folder / as_text(row.get("audio"))).resolve()),
        "tools": structured(row, "tools", list),
        "response_format": structured(row, "response_format", dict),
        "messages": messages and checked_messages(row, messages),
    }
    example = Example(
        **read_input(stored),
        id=id,
        settings=settings_of(row),
        time=_time(row),
        served_by=None if is_blank(row.get("served_by")) else as_text(row.get("served_by")),
        random=drawn if isinstance(drawn := row.get("random"), bool) else None,
        references=task.references(row),
        split=split_of(row.get("split")),
        group=group,
        columns=hashed_columns(row),
    )
    return example, outputs


def _time(row: Row) -> float | None:
    """A date and time, which is in UTC unless it says otherwise, or seconds since 1970. Anything else is no time."""
    try:
        moment = _MOMENT.validate_python(row.get("time"))
    except ValidationError:
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def exported_lines(reader: Reader, inputs: bool) -> Iterator[dict[str, Any]]:
    models, scoring = reader.manifest.models, reader.manifest.scoring
    outputs = [_outputs(reader, model) for model in models]
    scored = [lookup(reader, model.quality, ["case", *SCORED], _scored) for model in models]
    for table in reader.chunks("examples", rows=1024):
        keys, cases, hashes = (table[name].to_pylist() for name in ("key", "case", "input_hash"))
        columns = [
            zip(fields.get(keys), quality.get(cases), strict=True)
            for fields, quality in zip(outputs, scored, strict=True)
        ]
        for example, input_hash, *made in zip(examples_of(table), hashes, *columns, strict=True):
            line: dict[str, Any] = {"id": example.id, "split": example.split, "group": example.group}
            line |= {"served_by": example.served_by, "random": example.random}
            line["time"] = example.time and datetime.fromtimestamp(example.time, UTC).isoformat()
            line["settings"] = dict(example.settings if inputs else without_texts(example.settings)) or None
            if inputs:
                line |= example.stored_input()
                line["references"] = list(example.references) or None
            if not inputs or example.audio or input_hash != example.input_hash:
                line["input_hash"] = input_hash  # keeps equal inputs together, and ties broken as before
            line |= {"metric": scoring.metric, "agreement_with": scoring.agreement_with}
            pairs = zip(models, made, strict=True)
            line["outputs"] = {
                model.name: fields | (quality or {}) for model, (fields, quality) in pairs if fields is not None
            }
            if line["outputs"]:
                yield _given(line)


def _outputs(reader: Reader, model: Model) -> Scratch:
    by_key = Scratch()
    for table in reader.chunks(model.outputs, ["key", *OUTPUT_KEYS], 1024):
        costs = Outputs(table).costs("money", model.prices) if model.prices else Outputs(table).numbers("cost")
        for row, cost in zip(table.to_pylist(), costs.tolist(), strict=True):
            row |= {"cost": None if is_blank(cost) else cost, "tool_calls": json.loads(row["tool_calls"] or "null")}
            by_key.update([(row.pop("key"), _given(row))])
    return by_key


def _scored(quality: float | None, value: float | None, weight: float | None) -> dict[str, Any]:
    return _given({"quality": quality, "value": None if value == quality else value, "weight": weight})


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}

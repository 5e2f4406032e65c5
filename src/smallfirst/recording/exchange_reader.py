"""Reading the exchange format: one example on each line, with every model's output."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, WrapValidator, model_validator
from typing_extensions import TypedDict

from smallfirst.core.errors import first_problem
from smallfirst.core.example import Example
from smallfirst.core.output import FLOOR, PER_TOKEN, ROUNDING, Output
from smallfirst.core.request import read_input
from smallfirst.core.timestamps import moment_of
from smallfirst.data.presets import Preset
from smallfirst.data.row import Row, as_number, as_text, is_blank, plain
from smallfirst.data.row_to_example import hashed_columns, settings_of, split_of
from smallfirst.data.template import checked_messages, structured

_SELDOM = {"messages", "audio", "tools", "response_format", "settings", "time", "served_by", "random"}
SCORED = ("quality", "value", "weight")


def _logprob(value: Any) -> float:
    value = as_number(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not value <= ROUNDING:
        raise ValueError(f"{value!r:.20} is no log-prob. Give natural logs of probabilities (0 or less), or no list")
    return min(float(max(value, FLOOR)), 0.0)


def _mended(values: Any, check: Callable[[Any], Any]) -> Any:
    try:
        return check(values)
    except ValidationError:
        return check([*map(_logprob, values)] if isinstance(values, list | tuple) else values)


LogProbs = Annotated[
    list[Annotated[float, Field(ge=FLOOR, le=0, strict=True)]],
    WrapValidator(_mended),
]
Number = Annotated[float, BeforeValidator(as_number)]
Amount = Annotated[Number, Field(ge=0, allow_inf_nan=False)]
Count = Annotated[int, Field(ge=0, lt=2**53)]
Text = Annotated[str, BeforeValidator(as_text)]


class Cue(TypedDict):
    start: Amount
    end: Amount
    text: Text


class ExchangeOutput(BaseModel):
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
    cache_write_1h_tokens: Count | None = None
    service_tier: str | None = None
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
        for name in self.model_fields_set.intersection(PER_TOKEN):
            values = getattr(self, name)
            if values and self.logprobs and len(values) != len(self.logprobs):
                raise ValueError(f"it has {len(values)} {name} and {len(self.logprobs)} logprobs. Give one a token")
        return self

    def output(self) -> Output:
        return Output(**{name: getattr(self, name) for name in self.model_fields_set if name not in SCORED})


OUTPUT_KEYS = [name for name in ExchangeOutput.model_fields if name not in SCORED]


def parse_line(
    row: Row, id: str, group: str | None, folder: Path, task: Preset
) -> tuple[Example, dict[str, ExchangeOutput]]:
    if row.problem:
        raise row.error(row.problem)
    shape = 'Write it as "outputs": {"MODEL": {"text": "...", "logprobs": [...]}}.'
    given = row.require("outputs", shape)
    if not isinstance(given, dict) or not given:
        raise row.error(f"'outputs' names no model. {shape}")
    outputs = {model: _checked(row, model, fields) for model, fields in given.items() if fields is not None}
    names = row.names
    known: dict[str, Any] = {"prompt": _text(row, "prompt")}
    if not _SELDOM.isdisjoint(names):
        messages = structured(row, "messages", list)
        audio = _text(row, "audio")
        known["audio"] = audio and str((folder / audio).resolve())
        known["tools"] = structured(row, "tools", list)
        known["response_format"] = structured(row, "response_format", dict)
        known = read_input(known | {"messages": messages and checked_messages(row, messages)})
        known |= {
            "settings": settings_of(row),
            "time": moment_of(row.get("time")),
            "served_by": _text(row, "served_by"),
        }
        known["random"] = drawn if isinstance(drawn := row.get("random"), bool) else None
    if "split" in names:
        known["split"] = split_of(row.get("split"))
    known |= {"id": id, "references": task.references(row), "group": group, "columns": hashed_columns([row])[0]}
    return Example(**known), outputs


def _checked(row: Row, model: str, fields: Any) -> ExchangeOutput:
    try:
        named = {plain(key): value for key, value in fields.items()} if isinstance(fields, dict) else fields
        return ExchangeOutput.model_validate(named)
    except ValidationError as error:
        raise row.error(f"in the output of {model}, {first_problem(error)}. Mend or remove that value.") from None


def _text(row: Row, name: str) -> str | None:
    return None if is_blank(value := row.get(name)) else as_text(value)

"""The exchange format: one example on each line, with every model's output."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator

from smallfirst.core.errors import first_problem
from smallfirst.core.example import Example
from smallfirst.core.output import FLOOR, ROUNDING, Output
from smallfirst.data.examples import hashed_columns, split_of
from smallfirst.data.row import Row, as_text, is_blank
from smallfirst.data.task import Task
from smallfirst.data.template import checked_messages, structured
from smallfirst.recording.recording import Reader
from smallfirst.recording.tables import examples_of

SCORED = ("quality", "value", "weight")


def _logprob(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value <= ROUNDING:
        raise ValueError(f"{value!r:.20} is no log-prob. Give natural logs of probabilities (0 or less), or no list")
    return min(float(max(value, FLOOR)), 0.0)


LogProbs = list[Annotated[float, BeforeValidator(_logprob)]]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Count = Annotated[int, Field(ge=0, lt=2**53)]
Text = Annotated[str, BeforeValidator(as_text)]


class Exchanged(BaseModel):
    """One output as the format writes it. Other keys are ignored."""

    text: Text | None = None
    logprobs: LogProbs | None = None
    tokens: list[Text] | None = None
    runner_up_logprobs: LogProbs | None = None
    entropies: list[Annotated[float, Field(ge=-ROUNDING, allow_inf_nan=False)]] | None = None
    quality: Annotated[float, Field(ge=0, le=1, allow_inf_nan=False)] | None = None
    value: Annotated[float, Field(allow_inf_nan=False)] | None = None
    weight: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    cost: Amount | None = None
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    seconds: Amount | None = None
    finish_reason: str | None = None
    tool_calls: list[Any] | None = None
    error: str | None = None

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
                outputs[model] = Exchanged.model_validate(fields)
        except ValidationError as error:
            raise row.error(f"in the output of {model}, {first_problem(error)}. Mend or remove that value.") from None
    messages = structured(row, "messages", list)
    example = Example(
        id=id,
        prompt=None if is_blank(row.get("prompt")) else as_text(row.get("prompt")),
        messages=messages and checked_messages(row, messages),
        audio=None if is_blank(row.get("audio")) else str((folder / as_text(row.get("audio"))).resolve()),
        tools=structured(row, "tools", list),
        response_format=structured(row, "response_format", dict),
        references=task.references(row),
        split=split_of(row.get("split")),
        group=group,
        columns=hashed_columns(row),
    )
    return example, outputs


def exported_lines(reader: Reader, inputs: bool) -> Iterator[dict[str, Any]]:
    examples = reader.table("examples")
    models = reader.manifest.models
    scoring = reader.manifest.scoring
    columns = []
    for model in models:
        outputs, scored = reader.outputs(model, examples), reader.qualities(model, examples)
        costs = outputs.costs("money", model.prices) if model.prices else outputs.numbers("cost")
        columns.append(
            zip(
                outputs.has("key"),
                outputs,
                costs.tolist(),
                *(scored[n].to_pylist() for n in SCORED),
                strict=True,
            )
        )
    for example, input_hash, *made in zip(
        examples_of(examples), examples["input_hash"].to_pylist(), *columns, strict=True
    ):
        line: dict[str, Any] = {"id": example.id, "split": example.split, "group": example.group}
        if inputs:
            line |= {
                name: getattr(example, name) for name in ("prompt", "messages", "audio", "tools", "response_format")
            }
            line["references"] = list(example.references) or None
        if not inputs or example.audio or input_hash != example.input_hash:
            line["input_hash"] = input_hash  # keeps equal inputs together, and ties broken as before
        line |= {"metric": scoring.metric, "agreement_with": scoring.agreement_with}
        line["outputs"] = {
            model.name: _fields(*rest) for model, (there, *rest) in zip(models, made, strict=True) if there
        }
        if line["outputs"]:
            yield _given(line)


def _fields(
    output: Output, cost: float, quality: float | None, value: float | None, weight: float | None
) -> dict[str, Any]:
    fields = {name: getattr(output, name) for name in OUTPUT_KEYS}
    scored = {"quality": quality, "value": None if value == quality else value, "weight": weight}
    return _given(fields | {"cost": None if is_blank(cost) else cost} | scored)


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}

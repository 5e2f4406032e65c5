"""Many lines of the exchange format at once, as columns, where they are alike and nothing in them needs mending.

Any other line goes through `exchange.py`, which also says what is wrong with it. A test holds the two ways equal.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Meta

from smallfirst.core.columns import table_of
from smallfirst.core.example import Example
from smallfirst.core.hashing import digests, prompt_digests
from smallfirst.core.output import FLOOR, PER_TOKEN
from smallfirst.recording.exchange import SCORED
from smallfirst.recording.parts import SCHEMAS

_LogProbs = list[Annotated[float, Meta(ge=FLOOR, le=0)]]
_Count = Annotated[int, Meta(ge=0, lt=2**53)]
_Amount = Annotated[float, Meta(ge=0)]
_Text = Annotated[str, Meta(pattern=r"\S")]


class RegularOutput(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    text: str | None = None
    logprobs: _LogProbs | None = None
    tokens: list[str] | None = None
    runner_up_logprobs: _LogProbs | None = None
    entropies: list[_Amount] | None = None
    input_tokens: _Count | None = None
    output_tokens: _Count | None = None
    seconds: _Amount | None = None
    cost: _Amount | None = None
    finish_reason: str | None = None
    quality: Annotated[float, Meta(ge=0, le=1)] | None = None
    value: float | None = None
    weight: Annotated[float, Meta(gt=0)] | None = None


class RegularLine(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    outputs: dict[str, RegularOutput]
    id: str | None = None
    prompt: _Text | None = None
    split: Literal["train", "test", "validation"] | None = None
    group: _Text | None = None
    metric: _Text | None = None
    agreement_with: _Text | None = None
    input_hash: Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")] | None = None
    references: tuple[_Text, ...] = ()


_DECODER = msgspec.json.Decoder(RegularLine)
_HASHED = [name for name in RegularLine.__struct_fields__ if name not in ("outputs", "references")]


@dataclass(frozen=True)
class Block:
    """Rows as a recording stores them. The outputs and the qualities are by model."""

    examples: pa.Table
    outputs: dict[str, pa.Table]
    qualities: dict[str, pa.Table]

    def where(self, wanted: list[bool]) -> "Block":
        outputs = {model: table.filter(wanted) for model, table in self.outputs.items()}
        qualities = {model: table.filter(wanted) for model, table in self.qualities.items()}
        return Block(self.examples.filter(wanted), outputs, qualities)


def regular_block(texts: Iterable[str], first_number: int) -> Block | None:
    """Where all have the same models, each scored in all or in none, and references in all or in none."""
    try:
        lines = list(map(_DECODER.decode, texts))
    except ValueError:
        return None
    if not lines[0].outputs or len({(bool(line.references), *line.outputs) for line in lines}) > 1:
        return None
    if not (examples := _examples(lines, first_number)):
        return None
    block = Block(examples, {}, {})
    for model in lines[0].outputs:
        columns = _columns([line.outputs[model] for line in lines])
        outputs = table_of(columns | {"key": examples["key"]}, SCHEMAS["outputs"])
        scores = table_of({name: columns[name] for name in SCORED} | {"case": examples["case"]}, SCHEMAS["quality"])
        unscored = scores["quality"].null_count
        if (unscored and (unscored < len(lines) or outputs["text"].null_count)) or _lengths_differ(outputs):
            return None
        block.outputs[model] = outputs
        if not unscored:
            block.qualities[model] = scores.set_column(2, "value", pc.coalesce(scores["value"], scores["quality"]))
    return block


def _columns(rows: Sequence[msgspec.Struct]) -> dict[str, Any]:
    """None for a column that is empty."""
    columns = zip(rows[0].__struct_fields__, zip(*map(msgspec.structs.astuple, rows), strict=True), strict=True)
    return {name: None if values.count(None) == len(rows) else values for name, values in columns}


def _examples(lines: list[RegularLine], first_number: int) -> pa.Table | None:
    columns = _columns(lines)
    ids = [
        (id or "").strip() or str(number)
        for number, id in enumerate(columns["id"] or [None] * len(lines), first_number)
    ]
    filled = [name for name in _HASHED if columns[name]]
    if not all(all(columns[name]) for name in filled) or ("id" in filled and tuple(ids) != columns["id"]):
        return None
    if "input_hash" in filled:
        hashes = columns["input_hash"]
    elif "prompt" in filled:
        hashes = prompt_digests(columns["prompt"])
    else:
        hashes = [Example(id=id).input_hash for id in ids]
    layout = "{" + ", ".join(f'"{name}": "%.16s"' for name in filled) + "}"
    hashed = zip(*(digests(columns[name]) for name in filled), strict=True) if filled else [()] * len(ids)
    keys = [f"id:{id}" for id in ids]
    columns |= {"id": ids, "key": keys, "input_hash": hashes, "columns": [layout % row for row in hashed]}
    columns["case"] = digests(keys, columns["references"])
    return table_of(columns, SCHEMAS["examples"])


def _lengths_differ(outputs: pa.Table) -> bool:
    tokens = pc.list_value_length(outputs["logprobs"])
    return any(pc.any(pc.not_equal(pc.list_value_length(outputs[name]), tokens)).as_py() for name in PER_TOKEN)

"""The columns of a replay that are worked out, and not stored."""

import json
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from smallfirst.core.arrays import Floats
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.messages import ResponseFormat
from smallfirst.core.outputs import Outputs
from smallfirst.core.prices import CostUnit
from smallfirst.core.progress import log
from smallfirst.data.row import Row, is_blank, listed
from smallfirst.recording.manifest import Model
from smallfirst.recording.recording import Reader


def wants_json(reader: Reader) -> pa.ChunkedArray:
    chunks = []
    for table in reader.chunks("examples", ["response_format"]):
        formats = table["response_format"]
        distinct = formats.drop_null().unique().to_pylist()
        of_json = [text for text in distinct if ResponseFormat.from_stored(json.loads(text)).kind != "other"]
        chunks.append(pc.is_in(formats, pa.array(of_json, formats.type)).combine_chunks())
    return pa.chunked_array(chunks, pa.bool_())


def groups(reader: Reader, column: str) -> pa.Array:
    """Each example's value in one of the data's other columns."""
    rows = [json.loads(kept or "{}") for kept in reader.table("examples", ["columns"])["columns"].to_pylist()]
    values = [Row("", row).get(column) for row in rows]
    if all(map(is_blank, values)):
        kept = listed(dict.fromkeys(name for row in rows[:100] for name in row))
        raise SmallfirstError(f"{reader.path} has no column {column!r} to group by. {kept} Name one of those.")
    return pa.array([None if is_blank(value) else value for value in values], pa.string())


def costs(models: Sequence[Model], outputs: Sequence[Outputs], unit: CostUnit | None) -> tuple[Floats, CostUnit | None]:
    """In `unit` if it is given, and otherwise in money where every output has it."""
    money = np.stack([made.costs("money", model.prices) for model, made in zip(models, outputs, strict=True)])
    seconds = np.stack([made.costs("seconds", None) for made in outputs])
    if unit != "seconds" and not np.isnan(money).any():
        return money, "money"
    if np.isnan(seconds).any():
        return np.full_like(seconds, np.nan), None
    if unit != "seconds" and not np.isnan(money).all():
        unpriced = models[int(np.isnan(money).any(axis=1).argmax())].name
        log.warning(f"Costs are in seconds, because {unpriced} has outputs without a price.")
    return seconds, "seconds"

"""The columns of a replay that are worked out, and not stored."""

import json
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from smallfirst.core.arrays import Floats
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.output_table import Outputs
from smallfirst.core.prices import CostUnit
from smallfirst.core.progress import log
from smallfirst.core.request import Request, read_input
from smallfirst.data.row import Row, is_blank, listed
from smallfirst.recording.manifest import RecordedModel
from smallfirst.recording.reader import RecordingReader
from smallfirst.task.conversations import conversations
from smallfirst.task.schema_validation import constraint_of

CONVERSATION = "conversation "  # how the name of such a group starts


def constraints(reader: RecordingReader) -> pa.ChunkedArray:
    """What each example's tools and response format allow of an answer. Null allows any."""
    known: dict[tuple[str | None, ...], int | None] = {}
    distinct: dict[str, int] = {}
    chunks = []
    for table in reader.chunks("examples", ["tools", "response_format", "settings"]):
        if table["tools"].null_count == table["response_format"].null_count == len(table):
            chunks.append(pa.nulls(len(table), pa.int32()))
            continue
        rows = list(zip(*(column.to_pylist() for column in table.columns), strict=True))
        for row in set(rows) - known.keys():
            tools, response_format, settings = (text and json.loads(text) for text in row)
            request = Request(
                **read_input({"tools": tools, "response_format": response_format}), settings=settings or {}
            )
            constraint = constraint_of(request)
            known[row] = None if constraint is None else distinct.setdefault(constraint, len(distinct))
        chunks.append(pa.array([known[row] for row in rows], pa.int32()))
    places = pa.chunked_array(chunks, pa.int32()).combine_chunks()
    return pa.chunked_array([pa.DictionaryArray.from_arrays(places, pa.array(list(distinct), pa.large_string()))])


def with_conversations(reader: RecordingReader, examples: pa.Table) -> pa.Array | pa.ChunkedArray:
    """Each example's group. The turns of one conversation are a group, unless the user has put them in one.

    A group of one row says nothing, since some logs make up a session for each call.
    """
    named = examples["group"]
    sizes = pc.value_counts(named.drop_null())
    is_shared = pc.is_in(named, sizes.field("values").filter(pc.greater(sizes.field("counts"), 1)))
    chats = (table["messages"] for table in reader.chunks("examples", ["messages"]))
    if pc.all(is_shared).as_py() or not any(pc.any(pc.match_substring(chat, '"assistant"')).as_py() for chat in chats):
        return named
    requests = (
        Request(**read_input({"prompt": row["prompt"], "messages": row["messages"] and json.loads(row["messages"])}))
        for table in reader.chunks("examples", ["prompt", "messages"])
        for row in table.to_pylist()
    )
    first = np.array(conversations(requests))
    continued = np.bincount(first)[first] > 1
    names = pa.array([f"{CONVERSATION}{place}" for place in first.tolist()], pa.string(), mask=~continued)
    return pc.if_else(is_shared, named, pc.coalesce(names, named))


def groups(reader: RecordingReader, column: str) -> pa.Array:
    """Each example's value in one of the data's other columns."""
    rows = [json.loads(kept or "{}") for kept in reader.table("examples", ["columns"])["columns"].to_pylist()]
    values = [Row("", row).get(column) for row in rows]
    if all(map(is_blank, values)):
        kept = listed(dict.fromkeys(name for row in rows[:100] for name in row))
        raise SmallfirstError(f"{reader.path} has no column {column!r} to group by. {kept} Name one of those.")
    return pa.array([None if is_blank(value) else value for value in values], pa.string())


def costs(
    models: Sequence[RecordedModel], outputs: Sequence[Outputs], unit: CostUnit | None
) -> tuple[Floats, CostUnit | None]:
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

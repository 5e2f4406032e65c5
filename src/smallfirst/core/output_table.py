"""Many outputs as columns: what recordings store and rules score."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from smallfirst.core.arrays import Floats, Ints, Mask
from smallfirst.core.arrow_columns import table_of
from smallfirst.core.output import FLOOR, Output
from smallfirst.core.prices import CostUnit, Prices, costs_of
from smallfirst.core.ragged import Ragged
from smallfirst.core.request import Request

SCHEMA = pa.schema(
    {
        "text": pa.large_string(),
        "logprobs": pa.large_list(pa.float64()),
        "tokens": pa.large_list(pa.large_string()),
        "runner_up_logprobs": pa.large_list(pa.float64()),
        "entropies": pa.large_list(pa.float64()),
        "input_tokens": pa.int64(),
        "output_tokens": pa.int64(),
        "seconds": pa.float64(),
        "cost": pa.float64(),
        "finish_reason": pa.string(),
        "tool_calls": pa.large_string(),
        "error": pa.string(),
        "fault": pa.string(),
        "decoder_embedding": pa.large_list(pa.float32()),
        "encoder_embedding": pa.large_list(pa.float32()),
        "first_embedding": pa.large_list(pa.float32()),
        "start_seconds": pa.float64(),
        "overlong": pa.bool_(),
        "cues": pa.large_list(pa.struct({"start": pa.float64(), "end": pa.float64(), "text": pa.string()})),
        **dict.fromkeys(("cached_tokens", "cache_write_tokens", "cache_write_1h_tokens"), pa.int64()),
        "service_tier": pa.string(),
        **dict.fromkeys(("called_at", "shared_seconds"), pa.float64()),
        "samples": pa.large_list(pa.large_string()),
        **dict.fromkeys(("sample_cost", "sample_seconds", "sample_setup_cost", "sample_setup_seconds"), pa.float64()),
        **dict.fromkeys(("verdict", "verdict_cost", "verdict_seconds"), pa.float64()),
    }
)
COSTED = (
    *("error", "cost", "seconds", "shared_seconds", "called_at", "service_tier", "input_tokens", "output_tokens"),
    *("cached_tokens", "cache_write_tokens", "cache_write_1h_tokens"),
)


def _filled(outputs: Sequence[Output]) -> list[str]:
    """The fields that may hold something. What the first output lacks, mostly all do, and one pass can tell."""
    lacked = [name for name in SCHEMA.names[1:] if outputs and getattr(outputs[0], name) is None]
    with suppress(ValueError):  # from comparing an array
        if lacked and list(map(attrgetter(*lacked), outputs)).count((None,) * len(lacked)) == len(outputs):
            return [name for name in SCHEMA.names if name not in lacked]
    return list(SCHEMA.names)


@dataclass(frozen=True)
class OutputContext:
    """What is known of some outputs beside their own columns, row by row."""

    rejected: Mask | None = None  # by the cascade's policy
    requests: Sequence[Request] | None = None
    earlier: "Mapping[str, Outputs] | None" = None  # the outputs of the stages before, by model

    def take(self, rows: Ints) -> "OutputContext":
        return OutputContext(
            None if self.rejected is None else self.rejected[rows],
            None if self.requests is None else [self.requests[row] for row in rows.tolist()],
            self.earlier and {model: outputs.take(rows) for model, outputs in self.earlier.items()},
        )


class Outputs:
    """One model's outputs. Iterate for `Output` objects, or read whole columns."""

    def __init__(
        self,
        table: pa.Table,
        rows: Ints | None = None,
        whole: dict[str, Ragged] | None = None,
        context: OutputContext | None = None,
    ) -> None:
        # A selection of rows copies a column only when it is read: folds would spend most of their time copying.
        self._table = table
        self._rows = rows
        self.context = context or OutputContext()
        self._whole = {} if whole is None else whole  # columns of all the table's rows, shared among selections
        self._ragged: dict[str, Ragged] = self._whole if rows is None else {}

    @property
    def table(self) -> pa.Table:
        return self._selected(self._table)

    def column(self, name: str) -> pa.ChunkedArray:
        return self._selected(self._table[name])

    def _selected(self, data: Any) -> Any:
        return data if self._rows is None else data.take(self._rows)

    @classmethod
    def of(cls, outputs: Sequence[Output]) -> "Outputs":
        columns = {name: list(map(attrgetter(name), outputs)) for name in _filled(outputs)}
        if "tool_calls" in columns:
            columns["tool_calls"] = [(calls and json.dumps(calls)) or None for calls in columns["tool_calls"]]
        return cls(table_of(columns, SCHEMA))

    def __len__(self) -> int:
        return len(self._table if self._rows is None else self._rows)

    def __iter__(self) -> Iterator[Output]:
        requests = self.context.requests
        earlier = {model: iter(outputs) for model, outputs in (self.context.earlier or {}).items()}
        for row, output in enumerate(self._stored()):
            output.request = requests[row] if requests else None
            if self.context.earlier is not None:
                output.earlier = {model: next(outputs) for model, outputs in earlier.items()}
            yield output

    def _stored(self) -> Iterator[Output]:
        for batch in self._selected(self._table.select(SCHEMA.names)).to_batches(max_chunksize=1024):
            for row in batch.to_pylist():
                yield Output(**{**row, "tool_calls": row["tool_calls"] and json.loads(row["tool_calls"])})

    def take(self, rows: Ints | Mask) -> "Outputs":
        if rows.dtype == np.bool_ and rows.all():
            return self
        chosen = np.flatnonzero(rows) if rows.dtype == np.bool_ else rows.astype(np.int64)
        of_table = chosen if self._rows is None else self._rows[chosen]
        return Outputs(self._table, of_table, self._whole, self.context.take(chosen))

    def with_column(self, name: str, column: pa.ChunkedArray) -> "Outputs":
        return Outputs(self.table.append_column(name, column), whole=dict(self._ragged), context=self.context)

    def with_context(self, **fields: Any) -> "Outputs":
        return Outputs(self._table, self._rows, self._whole, replace(self.context, **fields))

    def has(self, *names: str) -> Mask:
        """The rows in which every named column holds something."""
        matching = np.ones(len(self), dtype=bool)
        for name in names:
            if name in ("request", "earlier"):  # the context has these for every row
                continue
            if name.startswith("samples:"):  # at least that many
                matching &= self._sample_counts() >= int(name.partition(":")[2])
                continue
            column = self._table[name]
            lists = pa.types.is_large_list(column.type)
            if not lists and not column.null_count:
                continue
            present = pc.greater(pc.list_value_length(column), 0).fill_null(False) if lists else column.is_valid()
            matching &= self._selected(present).to_numpy()
        return matching

    def _sample_counts(self) -> Ints:
        return np.asarray(self._selected(pc.list_value_length(self._table["samples"]).fill_null(0)).to_numpy())

    def usual_samples(self) -> int:
        """How many samples most of the outputs that have any have."""
        counts = self._sample_counts()
        return int(np.bincount(counts[counts > 0], minlength=1).argmax())

    def equals(self, name: str, *texts: str) -> Mask:
        """The rows in which a column holds one of `texts`."""
        if self._table[name].null_count == len(self._table):
            return np.zeros(len(self), dtype=bool)
        return np.asarray(pc.is_in(self.column(name), pa.array(texts)).to_numpy())

    def unacceptable(self) -> Mask:
        """The rows that failed, or that a policy has rejected."""
        return self.has("error") if self.context.rejected is None else self.context.rejected

    def floored(self) -> Mask:
        """The rows with a token that the server did not measure."""
        matching = np.zeros(len(self._table), dtype=bool)
        logprobs = self._all("logprobs")
        if logprobs.lowest <= FLOOR:
            matching[logprobs.rows[logprobs.values <= FLOOR]] = True
        return matching if self._rows is None else matching[self._rows]

    def values(self, name: str) -> list[Any]:
        column = self._selected(self._table[name])
        return list(column.to_numpy() if pa.types.is_large_string(column.type) else column.to_pylist())

    def numbers(self, name: str) -> Floats:
        """A numeric column, with NaN where it is empty."""
        return np.asarray(self._selected(self._table[name]).to_numpy(), dtype=np.float64)

    def costs(self, unit: CostUnit, prices: Prices | None) -> Floats:
        """It reads the columns in `COSTED`."""
        tiers = self.values("service_tier") if prices and self.has("service_tier").any() else ()
        return costs_of(self.numbers, self.has("error"), unit, prices, tiers)

    def ragged(self, name: str) -> Ragged:
        """A column with a value for each token. Every row must have it."""
        if name not in self._ragged:
            self._ragged[name] = self._all(name) if self._rows is None else self._all(name).take(self._rows)
        return self._ragged[name]

    def _all(self, name: str) -> Ragged:
        if name not in self._whole:
            column = self._table[name]
            lengths = pc.list_value_length(column).fill_null(0).to_numpy()
            self._whole[name] = Ragged(pc.list_flatten(column).to_numpy(), lengths)
        return self._whole[name]

    def matrix(self, name: str) -> Floats:
        """An embedding column. Every row must have it."""
        return self.ragged(name).values.reshape(len(self), -1)

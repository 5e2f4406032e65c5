"""Many outputs as columns: what recordings store and rules score."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from smallfirst.core.arrays import Floats, Ints, Mask
from smallfirst.core.output import FLOOR, Output
from smallfirst.core.prices import CostUnit, Prices
from smallfirst.core.ragged import Ragged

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
        "decoder_embedding": pa.large_list(pa.float32()),
        "encoder_embedding": pa.large_list(pa.float32()),
        "first_embedding": pa.large_list(pa.float32()),
        "start_seconds": pa.float64(),
    }
)

# What a rule may read from the start of the next model, and the column where that model keeps it.
NEXT_COLUMNS = {"next_first_embedding": "first_embedding", "next_encoder_embedding": "encoder_embedding"}


class Outputs:
    """One model's outputs. Iterate for `Output` objects, or read whole columns."""

    def __init__(self, table: pa.Table, rows: Ints | None = None, whole: dict[str, Ragged] | None = None) -> None:
        # A selection of rows copies a column only when it is read: folds would spend most of their time copying.
        self._table, self._rows = table, rows
        self._whole = {} if whole is None else whole  # columns of all the table's rows, shared among selections
        self._ragged: dict[str, Ragged] = self._whole if rows is None else {}

    @property
    def table(self) -> pa.Table:
        return self._selected(self._table)

    def _selected(self, data: Any) -> Any:
        return data if self._rows is None else data.take(self._rows)

    @classmethod
    def of(cls, outputs: Sequence[Output]) -> "Outputs":
        columns = {name: [getattr(output, name) for output in outputs] for name in SCHEMA.names}
        columns["tool_calls"] = [(calls and json.dumps(calls)) or None for calls in columns["tool_calls"]]
        return cls(pa.table(columns, schema=SCHEMA))

    def __len__(self) -> int:
        return len(self._table if self._rows is None else self._rows)

    def __iter__(self) -> Iterator[Output]:
        for batch in self._selected(self._table.select(SCHEMA.names)).to_batches(max_chunksize=1024):
            for row in batch.to_pylist():
                yield Output(**{**row, "tool_calls": row["tool_calls"] and json.loads(row["tool_calls"])})

    def take(self, rows: Ints | Mask) -> "Outputs":
        if rows.dtype == np.bool_ and rows.all():
            return self
        chosen = np.flatnonzero(rows) if rows.dtype == np.bool_ else rows.astype(np.int64)
        return Outputs(self._table, chosen if self._rows is None else self._rows[chosen], self._whole)

    def with_next(self, following: "Outputs") -> "Outputs":
        """These outputs beside the embeddings from the start of the next model."""
        table = self.table
        for name, source in NEXT_COLUMNS.items():
            table = table.append_column(name, following._selected(following._table[source]))
        return Outputs(table, whole=dict(self._ragged))

    def has(self, *names: str) -> Mask:
        """The rows in which every named column holds something."""
        found = np.ones(len(self), dtype=bool)
        for name in names:
            column = self._table[name]
            lists = pa.types.is_large_list(column.type)
            if not lists and not column.null_count:
                continue
            present = pc.greater(pc.list_value_length(column), 0).fill_null(False) if lists else column.is_valid()
            found &= self._selected(present).to_numpy()
        return found

    def floored(self) -> Mask:
        """The rows with a token that the server did not measure."""
        found, logprobs = np.zeros(len(self._table), dtype=bool), self._all("logprobs")
        if logprobs.lowest <= FLOOR:
            found[logprobs.rows[logprobs.values <= FLOOR]] = True
        return found if self._rows is None else found[self._rows]

    def values(self, name: str) -> list[Any]:
        column = self._selected(self._table[name])
        return list(column.to_numpy() if pa.types.is_large_string(column.type) else column.to_pylist())

    def numbers(self, name: str) -> Floats:
        """A numeric column, with NaN where it is empty."""
        return np.asarray(self._selected(self._table[name]).to_numpy(), dtype=np.float64)

    def costs(self, unit: CostUnit, prices: Prices | None) -> Floats:
        """Each output's cost, or NaN where it is unknown. A failed call costs what it is known to have used."""
        costs = self.numbers("seconds" if unit == "seconds" else "cost")
        if unit == "money" and prices:
            used = np.stack([self.numbers(name) for name in ("input_tokens", "output_tokens", "seconds")])
            used = np.where(self.has("error"), np.nan_to_num(used), used)
            costs = np.where(np.isnan(costs), prices.of(*used), costs)
        return np.where(self.has("error"), np.nan_to_num(costs), costs)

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

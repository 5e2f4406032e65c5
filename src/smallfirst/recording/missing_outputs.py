"""The examples that a model has yet to answer."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from smallfirst.core.arrow_columns import evenly
from smallfirst.core.disk_sort import DiskSort, hashed_places
from smallfirst.core.example import Example
from smallfirst.core.output_table import Outputs
from smallfirst.recording.manifest import RecordedModel
from smallfirst.recording.parquet_parts import SCHEMAS, examples_of
from smallfirst.recording.reader import CHUNK, RecordingReader
from smallfirst.recording.record_order import places

_DRAWS = pa.schema({"key": pa.string(), "row": pa.int64(), "place": pa.float64()})
_ANSWERED = -1.0  # as a place, which is before that of any draw


class MissingOutputs:
    """Each input once, at the place of its first draw in a random order of all the rows."""

    def __init__(self, reader: RecordingReader, model: RecordedModel, embeddings: bool) -> None:
        self._reader = reader
        self.done = self.has_logprobs = self.redone = False
        draws = DiskSort(_DRAWS)
        rows = 0
        for table in reader.chunks("examples", ["id", "key", "group"]):
            numbers = np.arange(rows, rows := rows + len(table))
            draws.add(pa.table([table["key"], numbers, places(table)], schema=_DRAWS), hashed_places(table["key"]))
        for table in reader.chunks(model.outputs, ["key", "text", "logprobs", *["decoder_embedding"] * embeddings]):
            outputs = Outputs(table)
            done = outputs.has("text", *["decoder_embedding"] * embeddings)
            self.done |= bool(done.any())
            self.has_logprobs |= bool(outputs.has("logprobs").any())
            self.redone |= bool((outputs.has("text") & ~done).any())
            keys = table["key"].filter(done)
            answered = [keys, np.full(len(keys), rows), np.full(len(keys), _ANSWERED)]
            draws.add(pa.table(answered, schema=_DRAWS), hashed_places(keys))
        # For each row, its input's place if it is the first row of an unanswered one.
        self._places = DiskSort(pa.schema({"place": pa.float64()}))
        self._size = 0
        for table in draws.ranges():
            inputs = table["key"].combine_chunks().dictionary_encode().indices.to_numpy()
            earliest = np.full(len(table), np.inf)
            np.minimum.at(earliest, inputs, table["place"].to_numpy())
            wanted = np.full(len(table), np.nan)
            first = np.unique(inputs, return_index=True)[1]
            wanted[first] = earliest[inputs[first]]
            self._size += int((wanted >= 0).sum())
            numbers = table["row"].to_numpy()
            self._places.add(pa.table({"place": wanted[numbers < rows]}), numbers[numbers < rows] / rows)
        self.redone &= self._size > 0

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Example]:
        """Without their other columns' hashes, which no model needs."""
        if not self._size:
            return
        schema = SCHEMAS["examples"].remove(SCHEMAS["examples"].get_field_index("columns"))
        waiting = DiskSort(schema)
        examples = self._reader.chunks("examples", schema.names)
        for table, beside in zip(evenly(examples, CHUNK), evenly(self._places.ranges(), CHUNK), strict=True):
            place = beside["place"].to_numpy()
            waiting.add(table.filter(place >= 0), place[place >= 0])
        for table in waiting.ranges():
            yield from examples_of(table)

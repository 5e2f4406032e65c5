"""The examples that a model has yet to answer."""

import json
from collections.abc import Iterator

import pyarrow as pa

from smallfirst.core.example import Example
from smallfirst.core.outputs import Outputs
from smallfirst.core.scratch import Database
from smallfirst.recording.manifest import Model
from smallfirst.recording.order import places
from smallfirst.recording.parts import examples_of
from smallfirst.recording.recording import Reader

_ADD = "INSERT INTO left VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET place = min(place, excluded.place)"


class Missing:
    """Each input once, at the place of its first draw in a random order of all the rows."""

    def __init__(self, reader: Reader, model: Model, embeddings: bool) -> None:
        self._reader = reader
        self._left = Database("left (key TEXT PRIMARY KEY, place REAL) WITHOUT ROWID")
        self.done = self.has_logprobs = self.redone = False
        for table in reader.chunks("examples", ["id", "key", "group"]):
            pairs = zip(table["key"].to_pylist(), places(table).tolist(), strict=True)
            self._left.execute(_ADD, sorted(pairs), many=True)
        for table in reader.chunks(model.outputs, ["key", "text", "logprobs", *["decoder_embedding"] * embeddings]):
            outputs = Outputs(table)
            done = outputs.has("text", *["decoder_embedding"] * embeddings)
            self.done |= bool(done.any())
            self.has_logprobs |= bool(outputs.has("logprobs").any())
            self.redone |= bool((outputs.has("text") & ~done).any())
            keys = sorted(table["key"].filter(done).to_pylist())
            self._left.execute("DELETE FROM left WHERE key = ?", ((key,) for key in keys), many=True)
        self._size: int = self._left.execute("SELECT count(*) FROM left").fetchone()[0]
        self.redone &= self._size > 0

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Example]:
        """It can be read once. The examples are sorted on disk."""
        waiting = Database("waiting (place REAL, example TEXT)")
        for table in self._reader.chunks("examples") if self._size else ():
            place = [self._claim(key) for key in table["key"].to_pylist()]
            examples = examples_of(table.filter(pa.array(place, pa.float64()).is_valid()))
            lines = (json.dumps(example.to_dict()) for example in examples)
            pairs = zip((value for value in place if value is not None), lines, strict=True)
            waiting.execute("INSERT INTO waiting VALUES (?, ?)", pairs, many=True)
        for (line,) in waiting.execute("SELECT example FROM waiting ORDER BY place, rowid"):
            yield Example.from_dict(json.loads(line))

    def _claim(self, key: str) -> float | None:
        """The input's place, the first time that it is asked for."""
        row = self._left.execute("SELECT place FROM left WHERE key = ?", (key,)).fetchone()
        if row is None:
            return None
        self._left.execute("DELETE FROM left WHERE key = ?", (key,))
        return float(row[0])

"""The examples that a model has yet to answer."""

from collections.abc import Iterator

import pyarrow as pa

from smallfirst.core.example import Example
from smallfirst.core.outputs import Outputs
from smallfirst.core.scratch import Database
from smallfirst.recording.manifest import Model
from smallfirst.recording.parts import examples_of
from smallfirst.recording.recording import Reader

SHUFFLED = 16384  # rows


class Missing:
    """Each input once. Each stretch comes in the order of its hashes, so that a job cut short has a fair sample."""

    def __init__(self, reader: Reader, model: Model, embeddings: bool) -> None:
        self._reader, self._left = reader, Database("left (key TEXT PRIMARY KEY) WITHOUT ROWID")
        self.done = self.has_logprobs = self.redone = False
        for table in reader.chunks("examples", ["key"]):
            self._change("INSERT OR IGNORE INTO left VALUES (?)", table["key"])
        for table in reader.chunks(model.outputs, ["key", "text", "logprobs", *["decoder_embedding"] * embeddings]):
            outputs = Outputs(table)
            done = outputs.has("text", *["decoder_embedding"] * embeddings)
            self.done |= bool(done.any())
            self.has_logprobs |= bool(outputs.has("logprobs").any())
            self.redone |= bool((outputs.has("text") & ~done).any())
            self._change("DELETE FROM left WHERE key = ?", table["key"].filter(done))
        self._size: int = self._left.execute("SELECT count(*) FROM left").fetchone()[0]
        self.redone &= self._size > 0

    def _change(self, query: str, keys: pa.ChunkedArray) -> None:
        self._left.execute(query, ((key,) for key in sorted(keys.to_pylist())), many=True)

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Example]:
        """It can be read once."""
        for table in self._reader.chunks("examples", rows=SHUFFLED) if self._size else ():
            keys = table["key"].to_pylist()
            first = [self._left.execute("DELETE FROM left WHERE key = ?", (key,)).rowcount == 1 for key in keys]
            yield from examples_of(table.filter(pa.array(first)).sort_by("key"))

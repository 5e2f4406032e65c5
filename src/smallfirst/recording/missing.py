"""The examples that a model has yet to answer."""

from collections.abc import Iterator

import pyarrow.compute as pc

from smallfirst.core.example import Example
from smallfirst.recording.manifest import Model
from smallfirst.recording.recording import Reader
from smallfirst.recording.tables import examples_of


class Missing:
    """Each input once. They come in the order of their hashes, so that a job cut short has a fair sample."""

    def __init__(self, reader: Reader, model: Model, embeddings: bool) -> None:
        examples = reader.table("examples")
        recorded = reader.outputs(model, examples)
        done = recorded.has("text", "decoder_embedding") if embeddings else recorded.has("text")
        self.done, self.has_logprobs = bool(done.any()), bool(recorded.has("logprobs").any())
        self.redone = bool((recorded.has("text") & ~done).any())
        left = examples.filter(~done)
        self._left = left.take(pc.index_in(left["key"].unique(), left["key"].combine_chunks())).sort_by("key")

    def __len__(self) -> int:
        return len(self._left)

    def __iter__(self) -> Iterator[Example]:
        return examples_of(self._left)

"""A frozen sentence encoder on ONNX Runtime: one vector of length 1 for each text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from smallfirst.core.arrays import Floats, Ints, Mask
from smallfirst.core.cores import cores
from smallfirst.core.errors import SmallfirstError, first_line
from smallfirst.encoders.download import POOLING, fetch_encoder
from smallfirst.encoders.published import published_graph
from smallfirst.encoders.tokens import WindowTokenizer, batches_by_length, padded
from smallfirst.engines.checkpoint import Checkpoint

BATCH_TOKENS = 512  # a CPU gains nothing from more, and small batches hold little padding
CHUNK_ROWS = 4096  # tokenized at once


@dataclass(frozen=True)
class Encoded:
    vectors: Floats
    tokens: Ints  # those that were read, so at most the window
    overlong: Mask


class SentenceEncoder:
    """Runs in float32, so a text's vector does not depend on its batch beyond rounding. Threads may share it.

    `graph` is a tuned ONNX model to run in place of the published one.
    """

    def __init__(self, files: Checkpoint, graph: bytes | None = None, threads: int | None = None) -> None:
        self.files = files
        self.tokenizer = WindowTokenizer(files)
        self._first_token = pools_first_token(files)
        try:
            self._session = _session(graph or published_graph(files), threads)
            self._inputs = [value.name for value in self._session.get_inputs()]
            self._output = self._session.get_outputs()[0].name
            self.width: int = self._vectors(self.tokenizer([""]).ids).shape[1]
        except Exception as error:
            raise SmallfirstError(
                f"Cannot load the encoder {files.model}: {first_line(error)}. "
                "Check that its files are whole, and that it is a text encoder."
            ) from error

    @classmethod
    def load(
        cls, name: str, revision: str | None = None, *, graph: bytes | None = None, threads: int | None = None
    ) -> Self:
        """From a name on the hub, or a folder. `files.revision` then pins what was loaded."""
        return cls(fetch_encoder(name, revision, network=graph is None), graph, threads)

    def encode(self, texts: Sequence[str], advance: Callable[[int], None] | None = None) -> Encoded:
        """`advance` is told how many texts each batch finished."""
        vectors = np.empty((len(texts), self.width), dtype=np.float32)
        tokens = np.empty(len(texts), dtype=np.int64)
        overlong = np.empty(len(texts), dtype=bool)
        for start in range(0, len(texts), CHUNK_ROWS):
            chunk = slice(start, start + CHUNK_ROWS)
            tokenized = self.tokenizer(texts[chunk])
            tokens[chunk] = tokenized.lengths
            overlong[chunk] = tokenized.overlong
            for batch in batches_by_length(tokens[chunk], BATCH_TOKENS):
                vectors[start + batch] = self._vectors([tokenized.ids[row] for row in batch])
                if advance:
                    advance(len(batch))
        return Encoded(vectors, tokens, overlong)

    def _vectors(self, rows: Sequence[Sequence[int]]) -> Floats:
        ids, mask = padded(rows)
        offered = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        states = self._session.run([self._output], {name: offered[name] for name in self._inputs})[0]
        if states.ndim == 2:
            pooled = states
        elif self._first_token:
            pooled = states[:, 0]
        else:
            pooled = states.sum(axis=1, where=mask[:, :, None] > 0)
        return np.asarray(pooled / np.maximum(np.linalg.norm(pooled, axis=1, keepdims=True), 1e-12))


def pools_first_token(files: Checkpoint) -> bool:
    """Otherwise the encoder takes the mean, as most do whose files do not say."""
    pooling = files.settings(POOLING)
    return bool(pooling.get("pooling_mode_cls_token")) or pooling.get("pooling_mode") == "cls"


def _session(graph: bytes | str, threads: int | None) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    # Left to itself, it starts a thread for each of the host's cores, and pins them there.
    options.intra_op_num_threads = threads or cores()
    # Threads that spin after a batch would take the cores from the head, and from a gateway's other work.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])

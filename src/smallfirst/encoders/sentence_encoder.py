"""A frozen sentence encoder on ONNX Runtime: one vector of length 1 for each text."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy

from smallfirst.core.arrays import Floats, Ints, Mask
from smallfirst.core.cpu_cores import cores
from smallfirst.core.errors import SmallfirstError, first_line
from smallfirst.core.files import cache_folder, only_writer, replacing
from smallfirst.core.hashing import digest
from smallfirst.encoders.encoder_files import POOLING, WEIGHTS, fetch_encoder, network_of
from smallfirst.encoders.token_windows import WindowTokenizer, batches_by_length, padded
from smallfirst.models.checkpoints import Checkpoint

GRAPH_VERSION = 1  # raise it when `bert_graph` writes something else
BATCH_TOKENS = 512  # a CPU gains nothing from more, and small batches hold little padding
CHUNK_ROWS = 4096  # tokenized at once
MAX_TEXTS = 100_000


def published_graph(files: Checkpoint) -> bytes | str:
    """The model, or the path of its file. One written from a hub's weights is kept, to start seconds sooner."""
    network = network_of(files)
    if network is None or network.name != WEIGHTS:
        return str(network)
    if Path(files.model) == files.folder:
        return _written_from(files, network)
    kept = cache_folder() / "encoders" / f"{digest(files.model, files.revision, GRAPH_VERSION)}.onnx"
    if kept.is_file():
        return str(kept)
    graph = _written_from(files, network)
    # There may be nowhere to write, or another replica may be writing. Neither stops this one from starting.
    with suppress(OSError, SmallfirstError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        with only_writer(kept.with_suffix(".lock"), kept), replacing(kept) as file:
            file.write(graph)
    return graph


def _written_from(files: Checkpoint, weights: Path) -> bytes:
    from smallfirst.encoders.bert_graph import bert_graph

    return bert_graph(files.settings(), safetensors.numpy.load_file(weights))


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


class CachingEncoder(SentenceEncoder):
    def __init__(self, encoder: SentenceEncoder) -> None:
        vars(self).update(vars(encoder))
        self._known: dict[str, tuple[object, ...]] = {}

    def encode(self, texts: Sequence[str], advance: Callable[[int], None] | None = None) -> Encoded:
        new = [text for text in dict.fromkeys(texts) if text not in self._known]
        columns = vars(super().encode(new)).values() if new else ()
        fresh = dict(zip(new, zip(*columns, strict=True), strict=True))
        rows = [self._known.get(text) or fresh[text] for text in texts]
        self._known |= fresh if len(self._known) < MAX_TEXTS else {}
        if advance:
            advance(len(texts))
        return Encoded(*map(np.array, zip(*rows, strict=True))) if rows else super().encode(texts)

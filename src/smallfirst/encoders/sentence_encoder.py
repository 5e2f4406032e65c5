"""A frozen sentence encoder on ONNX Runtime: one vector of length 1 for each text."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import safetensors.numpy

from smallfirst.core.arrays import Floats, Ints, Mask
from smallfirst.core.cpu_cores import cores
from smallfirst.core.errors import SmallfirstError, first_line
from smallfirst.core.files import cache_folder, only_writer, replacing
from smallfirst.core.hashing import digest
from smallfirst.core.temp_storage import chunks
from smallfirst.encoders.encoder_files import POOLING, WEIGHTS, fetch_encoder, network_of
from smallfirst.encoders.token_windows import WindowTokenizer, batches_by_length, padded
from smallfirst.models.checkpoints import Checkpoint

GRAPH_VERSION = 1  # raise it when `bert_graph` writes something else
BATCH_TOKENS = 512  # a CPU gains nothing from more, and small batches hold little padding
CHUNK_ROWS = 4096  # tokenized at once
MAX_CACHED_BYTES = 400 * 2**20

Advance = Callable[[int], None]


# `embeddings` is the first layer alone, which knows words and not their order.
Form = Literal["float32", "int8", "embeddings"]


def published_graph(files: Checkpoint, form: Form = "float32") -> bytes | str:
    """The model, or the path of its file. One written from a hub's weights is kept, to start seconds sooner."""
    network = network_of(files)
    if network is None or network.name != WEIGHTS:
        return str(network)
    if Path(files.model) == files.folder:
        return _written_from(files, network, form)
    kept = cache_folder() / "encoders" / f"{digest(files.model, files.revision, form, GRAPH_VERSION)}.onnx"
    if kept.is_file():
        return str(kept)
    graph = _written_from(files, network, form)
    # There may be nowhere to write, or another replica may be writing. Neither stops this one from starting.
    with suppress(OSError, SmallfirstError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        with only_writer(kept.with_suffix(".lock"), kept), replacing(kept) as file:
            file.write(graph)
    return graph


def _written_from(files: Checkpoint, weights: Path, form: Form) -> bytes:
    from smallfirst.encoders.bert_graph import bert_graph

    config = files.settings() | ({"num_hidden_layers": 0} if form == "embeddings" else {})
    return bert_graph(config, safetensors.numpy.load_file(weights), int8=form == "int8")


class EncodedText(NamedTuple):
    vector: Floats
    tokens: int  # those that were read, so at most the window
    overlong: bool
    states: Floats | None  # of each token


@dataclass(frozen=True)
class Encoded:
    vectors: Floats
    tokens: Ints
    overlong: Mask
    states: list[Floats | None]


class SentenceEncoder:
    """A text's vector does not depend on its batch. Threads may share it.

    `graph` is a tuned ONNX model to run in place of the published one.
    """

    def __init__(
        self, files: Checkpoint, graph: bytes | None = None, threads: int | None = None, form: Form = "float32"
    ) -> None:
        self.files = files
        self.is_tuned = graph is not None
        network = network_of(files)
        self.form: Form = form if graph or (network and network.name == WEIGHTS) else "float32"
        self.tokenizer = WindowTokenizer(files)
        self._first_token = pools_first_token(files)
        try:
            self._session = _session(graph or published_graph(files, self.form), threads)
            self._inputs = [value.name for value in self._session.get_inputs()]
            self._output = self._session.get_outputs()[0].name
            self.width: int = self._run(self.tokenizer([""]).ids)[0].shape[1]
        except Exception as error:
            raise SmallfirstError(
                f"Cannot load the encoder {files.model}: {first_line(error)}. "
                "Check that its files are whole, and that it is a text encoder."
            ) from error

    @classmethod
    def load(
        cls,
        name: str,
        revision: str | None = None,
        *,
        graph: bytes | None = None,
        threads: int | None = None,
        form: Form = "float32",
    ) -> Self:
        """From a name on the hub, or a folder. `files.revision` then pins what was loaded."""
        return cls(fetch_encoder(name, revision, network=graph is None), graph, threads, form)

    def encode(self, texts: Sequence[str], advance: Advance | None = None, states: bool = False) -> Encoded:
        """`advance` is told how many texts each batch finished. `states` keeps those of the tokens too."""
        rows = [row for some in chunks(texts, CHUNK_ROWS) for row in self.rows(some, advance, states)]
        return Encoded(
            np.array([row.vector for row in rows], dtype=np.float32).reshape(len(rows), self.width),
            np.array([row.tokens for row in rows], dtype=np.int64),
            np.array([row.overlong for row in rows], dtype=bool),
            [row.states for row in rows],
        )

    def rows(self, texts: Sequence[str], advance: Advance | None, states: bool) -> list[EncodedText]:
        tokenized = self.tokenizer(texts)
        rows = {}
        for batch in batches_by_length(tokenized.lengths, BATCH_TOKENS):
            vectors, by_token = self._run([tokenized.ids[row] for row in batch])
            for at, row in enumerate(batch.tolist()):
                length = len(tokenized.ids[row])
                kept = by_token[at, :length].astype(np.float16) if states and by_token.ndim == 3 else None
                rows[row] = EncodedText(vectors[at], length, bool(tokenized.overlong[row]), kept)
            if advance:
                advance(len(batch))
        return [rows[row] for row in range(len(texts))]

    def _run(self, rows: Sequence[Sequence[int]]) -> tuple[Floats, Floats]:
        ids, mask = padded(rows)
        offered = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        states = self._session.run([self._output], {name: offered[name] for name in self._inputs})[0]
        if states.ndim == 2:
            pooled = states
        elif self._first_token:
            pooled = states[:, 0]
        else:
            pooled = states.sum(axis=1, where=mask[:, :, None] > 0)
        return pooled / np.maximum(np.linalg.norm(pooled, axis=1, keepdims=True), 1e-12), states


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
    """For students that are trained again and again on the same texts."""

    def __init__(self, encoder: SentenceEncoder) -> None:
        vars(self).update(vars(encoder))
        self._known: dict[tuple[str, bool], EncodedText] = {}
        self._bytes = 0

    def rows(self, texts: Sequence[str], advance: Advance | None, states: bool) -> list[EncodedText]:
        new = [text for text in dict.fromkeys(texts) if (text, states) not in self._known]
        fresh = dict(zip(new, super().rows(new, advance, states), strict=True))
        for text, row in fresh.items() if self._bytes < MAX_CACHED_BYTES else ():
            self._known[text, states] = row
            self._bytes += row.vector.nbytes + (0 if row.states is None else row.states.nbytes)
        if advance:
            advance(len(texts) - len(new))
        return [fresh.get(text) or self._known[text, states] for text in texts]

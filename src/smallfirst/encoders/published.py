"""The ONNX model of an encoder as it was published."""

from contextlib import suppress
from pathlib import Path

import safetensors.numpy

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.files import cache_folder, only_writer, replacing
from smallfirst.core.hashing import digest
from smallfirst.encoders.download import WEIGHTS, network_of
from smallfirst.engines.checkpoint import Checkpoint

GRAPH_VERSION = 1  # raise it when `bert_graph` writes something else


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

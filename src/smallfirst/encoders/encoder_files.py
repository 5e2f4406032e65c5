"""The files of a sentence encoder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from smallfirst.core.errors import SmallfirstError
from smallfirst.models.checkpoints import CONFIG, Checkpoint, Layout, fetch, read_settings

TOKENIZER = "tokenizer.json"
POOLING = "1_Pooling/config.json"
SENTENCE_CONFIG = "sentence_bert_config.json"
WEIGHTS = "model.safetensors"
GRAPHS = ("onnx/model.onnx", "model.onnx")  # never the int8 files, whose vectors depend on the batch
BERT_TYPES = ("bert", "roberta", "xlm-roberta", "mpnet")


class _SentenceLayout(Layout):
    settings = (CONFIG, TOKENIZER, POOLING, SENTENCE_CONFIG)
    cure = "Check the encoder's name and the network, or name a folder that holds it."

    def weights(self, folder: Path) -> Sequence[str]:
        """Weights come before a graph, since the same download can then be tuned."""
        return (WEIGHTS, *GRAPHS) if is_bert(read_settings(folder / CONFIG)) else GRAPHS

    def hashed(self, folder: Path) -> Sequence[str]:
        return *self.settings, *[file for file in self.weights(folder) if (folder / file).is_file()][:1]


def is_bert(config: dict[str, Any]) -> bool:
    """Whether `bert_graph` can run this model from its weights."""
    return (
        config.get("model_type") in BERT_TYPES
        and config.get("hidden_act") == "gelu"
        and config.get("position_embedding_type", "absolute") == "absolute"
        and not config.get("is_decoder")
    )


def network_of(encoder: Checkpoint) -> Path | None:
    """The file that it runs from."""
    files = (encoder.folder / file for file in _SentenceLayout().weights(encoder.folder))
    return next(filter(Path.is_file, files), None)


def fetch_encoder(name: str, revision: str | None = None, *, network: bool = True) -> Checkpoint:
    """Without `network`, only the tokenizer and the settings are downloaded."""
    files = fetch(name, revision, _SentenceLayout(), network)
    if not (files.folder / TOKENIZER).is_file():
        raise SmallfirstError(f"{name} is not an encoder: it has no {TOKENIZER}. Name a sentence encoder.")
    if network and network_of(files) is None:
        raise SmallfirstError(
            f"{name} has neither {GRAPHS[0]} nor the {WEIGHTS} of a BERT or RoBERTa model. "
            "Export it to ONNX and name that folder, or choose another encoder."
        )
    return files

"""An encoder's files on this machine, from the hub or from a folder."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from smallfirst.core.errors import SmallfirstError, first_line
from smallfirst.core.hashing import digest, file_hash
from smallfirst.core.hub import commit_of
from smallfirst.core.progress import log

CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
POOLING = "1_Pooling/config.json"
SENTENCE_CONFIG = "sentence_bert_config.json"
SETTINGS = (CONFIG, TOKENIZER, POOLING, SENTENCE_CONFIG)
WEIGHTS = "model.safetensors"
GRAPHS = ("onnx/model.onnx", "model.onnx")  # never the int8 files, whose vectors depend on the batch
BERT_TYPES = ("bert", "roberta", "xlm-roberta")


class EncoderUnavailable(SmallfirstError):
    """The hub did not give an encoder's files."""


@dataclass(frozen=True)
class EncoderFiles:
    """`revision` is the hub's commit, or a hash of the folder's files."""

    name: str
    revision: str
    folder: Path

    def settings(self, file: str = CONFIG) -> dict[str, Any]:
        """The content of a JSON file, or nothing where the encoder lacks it."""
        return _read_settings(self.folder / file)

    def network(self) -> Path | None:
        """The file that the encoder runs from."""
        return _first_present(self.folder)


def is_bert(config: dict[str, Any]) -> bool:
    """Whether `bert_graph` can run this model from its weights."""
    return (
        config.get("model_type") in BERT_TYPES
        and config.get("hidden_act") == "gelu"
        and config.get("position_embedding_type", "absolute") == "absolute"
        and not config.get("is_decoder")
    )


def fetch_encoder(name: str, revision: str | None = None, *, network: bool = True) -> EncoderFiles:
    """Without `network`, only the tokenizer and the settings are downloaded."""
    folder = Path(name).expanduser()
    files = _from_folder(folder.resolve(), revision) if folder.is_dir() else _from_hub(name, revision, network)
    for required in (CONFIG, TOKENIZER):
        if not (files.folder / required).is_file():
            raise SmallfirstError(f"{name} is not an encoder: it has no {required}. Name a sentence encoder.")
    if network and files.network() is None:
        raise SmallfirstError(
            f"{name} has neither {GRAPHS[0]} nor the {WEIGHTS} of a BERT or RoBERTa model. "
            "Export it to ONNX and name that folder, or choose another encoder."
        )
    return files


def _read_settings(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise SmallfirstError(f"Cannot read {path}: {first_line(error)}. Restore the file.") from error


def _network_files(folder: Path) -> tuple[str, ...]:
    """In order of preference. Weights come first, since the same download can then be tuned."""
    return (WEIGHTS, *GRAPHS) if is_bert(_read_settings(folder / CONFIG)) else GRAPHS


def _first_present(folder: Path) -> Path | None:
    return next((folder / file for file in _network_files(folder) if (folder / file).is_file()), None)


def _from_folder(folder: Path, revision: str | None) -> EncoderFiles:
    paths = [*(folder / file for file in SETTINGS), _first_present(folder)]
    current = digest(
        {path.relative_to(folder).as_posix(): file_hash(path) for path in paths if path and path.is_file()}
    )
    if revision not in (None, current):
        raise SmallfirstError(
            f"The files in {folder} have changed: revision was {revision} and is now {current}. "
            "Restore them, or fit again."
        )
    return EncoderFiles(str(folder), current, folder)


def _from_hub(name: str, revision: str | None, network: bool) -> EncoderFiles:
    try:
        # The hub's cache names a snapshot's folder after its commit.
        folder = _download(name, revision, SETTINGS)
        if network and _first_present(folder) is None:
            log.info(f"Downloading the encoder {name}.")
            for file in _network_files(folder):
                if (_download(name, folder.name, [CONFIG, file]) / file).is_file():
                    break
    except Exception as error:
        raise EncoderUnavailable(
            f"Cannot get the encoder {name!r}: it is not a folder, and the hub did not give it ({first_line(error)}). "
            "Check the name and the network, or name a folder that holds it."
        ) from error
    return EncoderFiles(name, folder.name, folder)


def _download(name: str, revision: str | None, files: Sequence[str]) -> Path:
    """Get those of the files that the repository has. A commit that was fetched before needs no network."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    # The hub draws a bar even where every file is here already.
    had_bars = not are_progress_bars_disabled()
    if had_bars:
        disable_progress_bars()
    try:
        return Path(snapshot_download(name, revision=commit_of(name, revision), allow_patterns=list(files)))
    finally:
        if had_bars:
            enable_progress_bars()

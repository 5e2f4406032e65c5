"""A model's files on this machine, from the hub or from a folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers

from smallfirst.core.errors import SmallfirstError, first_line
from smallfirst.core.hashing import digest, file_hash
from smallfirst.core.hub import commit_of, is_commit

PATTERNS = ["*.json", "*.safetensors", "*.model", "*.spm", "*.txt", "*.jinja"]
TORCH_WEIGHTS = "pytorch_model*.bin"


@dataclass(frozen=True)
class Checkpoint:
    """`revision` is the hub's commit, or a hash of the folder's files."""

    model: str
    revision: str
    folder: Path

    def settings(self) -> dict[str, Any]:
        with loading(self):
            return dict(json.loads((self.folder / "config.json").read_bytes()))


def fetch(model: str, revision: str | None = None) -> Checkpoint:
    folder = Path(model).expanduser()
    if folder.is_dir():
        return _from_folder(folder.resolve(), revision)
    try:
        folder = _download(model, revision, PATTERNS)
        if not any(folder.glob("*.safetensors")):
            folder = _download(model, folder.name, [*PATTERNS, TORCH_WEIGHTS])
    except Exception as error:
        raise SmallfirstError(
            f"Unknown model {model!r}: it is not a folder, and the hub did not give it ({first_line(error)}). "
            "Check the name, log in for a gated model, or define the name in a models.toml and pass -c."
        ) from error
    return Checkpoint(model, folder.name, folder)


def _download(model: str, revision: str | None, patterns: list[str]) -> Path:
    if is_commit(revision):
        # A commit never changes, so a cascade starts without the network.
        cached = huggingface_hub.try_to_load_from_cache(model, "config.json", revision=revision)
        if isinstance(cached, str) and any(any(Path(cached).parent.glob(w)) for w in ("*.safetensors", TORCH_WEIGHTS)):
            return Path(cached).parent
    # The hub draws a bar even where every file is here already.
    here = isinstance(huggingface_hub.try_to_load_from_cache(model, "config.json"), str)
    with _without_bars() if here else nullcontext():
        wanted = {"revision": commit_of(model, revision), "allow_patterns": patterns, "ignore_patterns": ["*/*"]}
        return Path(huggingface_hub.snapshot_download(model, **wanted))  # type: ignore[call-overload]


@contextmanager
def _without_bars() -> Iterator[None]:
    bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if bars:
            transformers.logging.enable_progress_bar()


@cache
def _weights_hash(path: Path, changed: int) -> str:
    """A model is fetched several times on its way to running, and its weights are slow to read."""
    return file_hash(path)


def _from_folder(folder: Path, revision: str | None) -> Checkpoint:
    if not (folder / "config.json").is_file():
        raise SmallfirstError(f"{folder} is not a model: it has no config.json. Name a folder from save_pretrained.")
    paths = {path for pattern in [*PATTERNS, TORCH_WEIGHTS] for path in folder.glob(pattern)}
    hashes = {path.name: _weights_hash(path, path.stat().st_ctime_ns) for path in paths}
    if revision not in (None, digest(hashes)):
        raise SmallfirstError(
            f"The files in {folder} have changed: revision was {revision} and is now {digest(hashes)}. "
            "Restore them, or record and fit again in a new folder."
        )
    return Checkpoint(str(folder), digest(hashes), folder)


@contextmanager
def loading(checkpoint: Checkpoint) -> Iterator[None]:
    """Keep transformers' own bars and remarks off the screen, and turn its failures into a message."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with _without_bars():
            yield
    except SmallfirstError:
        raise
    except Exception as error:
        raise SmallfirstError(
            f"Cannot load {checkpoint.model}: {first_line(error)}. Check that its files are whole and suit this job."
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)

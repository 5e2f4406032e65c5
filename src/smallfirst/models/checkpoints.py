"""The files of a model or an encoder on this machine, from the hub or from a folder."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from smallfirst.core.errors import SmallfirstError, first_line
from smallfirst.core.hashing import digest, file_hash

CONFIG = "config.json"


class NotOnTheHub(SmallfirstError):
    """The hub did not give the files."""


@dataclass(frozen=True)
class Checkpoint:
    """`revision` is the hub's commit, or a hash of the folder's files."""

    model: str
    revision: str
    folder: Path

    def settings(self, file: str = CONFIG) -> dict[str, Any]:
        return read_settings(self.folder / file)


class Layout:
    """Which files are needed, as patterns. These are the ones that transformers reads."""

    settings: Sequence[str] = ("*.json", "*.model", "*.spm", "*.txt", "*.jinja")
    cure = "Check the name, log in for a gated model, or define the name in a models.toml and pass -c."

    def weights(self, folder: Path) -> Sequence[str]:
        """The first that there is will do."""
        return "*.safetensors", "pytorch_model*.bin"

    def hashed(self, folder: Path) -> Sequence[str]:
        return *self.settings, *self.weights(folder)


def fetch(model: str, revision: str | None = None, layout: Layout | None = None, weights: bool = True) -> Checkpoint:
    layout = layout or Layout()
    folder = Path(model).expanduser()
    if folder.is_dir():
        return _from_folder(folder.resolve(), revision, layout)
    try:
        folder = _download(model, revision, layout.settings)
        for pattern in layout.weights(folder) if weights else ():
            files = [CONFIG, pattern, f"{pattern}_data"]  # where a large ONNX model has its weights
            # The hub's cache names a snapshot's folder after its commit.
            if any(_download(model, folder.name, files, not any(folder.glob(pattern))).glob(pattern)):
                break
    except Exception as error:
        raise NotOnTheHub(
            f"Unknown model {model!r}: it is not a folder, and the hub did not give it ({first_line(error)}). "
            f"{layout.cure}"
        ) from error
    return Checkpoint(model, folder.name, folder)


def read_settings(path: Path) -> dict[str, Any]:
    """Nothing where there is no such file."""
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (TypeError, ValueError) as error:
        raise SmallfirstError(f"Cannot read {path}: {first_line(error)}. Restore the file.") from error


def _download(model: str, revision: str | None, patterns: Sequence[str], bar: bool = False) -> Path:
    """Those of the files that the repository has. A commit that was fetched before needs no network."""
    from huggingface_hub import hf_hub_download, snapshot_download

    if not re.fullmatch("[0-9a-f]{40}", revision or ""):
        # The commit that the files are served from. A mirror's model page may name another.
        with _without_bars():
            revision = Path(hf_hub_download(model, CONFIG, revision=revision)).parent.name
    nested = None if any("/" in pattern for pattern in patterns) else ["*/*"]
    with nullcontext() if bar else _without_bars():  # the hub draws one even where every file is here already
        return Path(snapshot_download(model, revision=revision, allow_patterns=list(patterns), ignore_patterns=nested))


@contextmanager
def _without_bars() -> Iterator[None]:
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    if had_bars := not are_progress_bars_disabled():
        disable_progress_bars()
    try:
        yield
    finally:
        if had_bars:
            enable_progress_bars()


@cache
def _weights_hash(path: Path, changed: int) -> str:
    """A model is fetched several times on its way to running, and its weights are slow to read."""
    return file_hash(path)


def _from_folder(folder: Path, revision: str | None, layout: Layout) -> Checkpoint:
    if not (folder / CONFIG).is_file():
        raise SmallfirstError(f"{folder} is not a model: it has no {CONFIG}. Name a folder from save_pretrained.")
    paths = {path for pattern in layout.hashed(folder) for path in folder.glob(pattern)}
    hashes = {path.relative_to(folder).as_posix(): _weights_hash(path, path.stat().st_ctime_ns) for path in paths}
    if revision not in (None, digest(hashes)):
        raise SmallfirstError(
            f"The files in {folder} have changed: revision was {revision} and is now {digest(hashes)}. "
            "Restore them, or record and fit again in a new folder."
        )
    return Checkpoint(str(folder), digest(hashes), folder)


@contextmanager
def loading(checkpoint: Checkpoint) -> Iterator[None]:
    """Keep transformers' own bars and remarks off the screen, and turn its failures into a message."""
    import transformers

    verbosity, had_bars = transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except SmallfirstError:
        raise
    except Exception as error:
        raise SmallfirstError(
            f"Cannot load {checkpoint.model}: {first_line(error)}. Check that its files are whole and suit this job."
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)
        if had_bars:
            transformers.logging.enable_progress_bar()

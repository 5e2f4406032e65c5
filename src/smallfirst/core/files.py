"""Atomic writes, single writers, and JSON with a format version."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeVar

from filelock import FileLock, Timeout
from pydantic import BaseModel, ConfigDict, ValidationError

from smallfirst.core.errors import SmallfirstError, first_line, first_problem

StrPath = str | os.PathLike[str]

PARTIAL = ".smallfirst-partial"
# Other programs write files of these names too. Ours have a `format_version` and these keys.
MARKER_KEYS = {
    "manifest.json": {"parts_written"},
    "cascade.json": {"stages", "checksum"},
    "proxy.json": {"encoder"},
    "plan.json": {"is_finished", "tasks"},
}


class Stored(BaseModel):
    """Settings that are written to a file and read back."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    def differences(self, new: "Stored") -> list[str]:
        """Each field that `new` changes, in words."""
        changes = []
        for name in type(self).model_fields:
            before, after = getattr(self, name), getattr(new, name)
            if isinstance(before, Stored) and isinstance(after, Stored):
                changes += before.differences(after)
            elif before != after:
                changes.append(f"{name} was {before!r:.300} and is now {after!r:.300}")
        return changes


S = TypeVar("S", bound=Stored)
Migration = Callable[[dict[str, Any]], dict[str, Any]]


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "smallfirst"
    return Path(os.environ.get("SMALLFIRST_CACHE") or default)


def starts_like(path: Path, pattern: bytes) -> bool:
    with path.open("rb") as file:
        return bool(re.match(pattern, file.read(4096), re.DOTALL))


def require_own_file(path: Path, pattern: bytes) -> None:
    """Refuse to use a name for bookkeeping where it holds a link, or content that does not start like `pattern`."""
    if path.is_symlink() or (path.exists() and not (path.is_file() and starts_like(path, rb"\Z|" + pattern))):
        raise SmallfirstError(f"{path} is in the way, and smallfirst did not write it. Move it, or choose another -o.")


def partial_of(path: Path) -> Path:
    return path.with_name(f".{path.name}{PARTIAL}")


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole and on disk.

    This asks no questions, so a name that the user chose goes through `Destination`.
    """
    if path.is_dir():
        raise SmallfirstError(f"{path} is a folder. Name a file to write.")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_of(path)
    partial.unlink(missing_ok=True)  # what a kill left
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def only_writer(lock: Path, target: Path) -> Iterator[None]:
    """Refuse a second writer. The system frees the lock when its holder dies."""
    require_own_file(lock, rb"\Z")  # ours are empty, and taking a lock may empty it
    lock.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(lock).acquire(timeout=0)
    except Timeout:
        raise SmallfirstError(f"Another process is writing {target}. Wait for it, or choose another -o.") from None
    with held:
        yield


def require_own_folder(folder: Path, marker: str, kind: str) -> None:
    """Refuse to write a `kind` into a file, or among files that are not its own. Hidden ones may stay."""
    if (folder / marker).exists():
        usable = is_own_marker(folder / marker)
    elif folder.is_dir():
        usable = all(entry.name.startswith(".") for entry in folder.iterdir())
    else:
        usable = not folder.exists()
    if not usable:
        raise SmallfirstError(f"{folder} exists and is not a {kind}. Choose a new or empty folder for -o.")


def is_own_marker(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError):
        return starts_like(path, rb'\Z|\{\n  "format_version": \d')  # a damaged one, which may be made again
    return isinstance(content, dict) and content.keys() >= {"format_version", *MARKER_KEYS.get(path.name, ())}


def write_json(path: Path, stored: Stored) -> None:
    with replacing(path) as file:
        file.write(stored.model_dump_json(indent=2).encode() + b"\n")


def read_json(
    path: Path,
    model: type[S],
    kind: str,
    made_by: str,
    migrations: Sequence[Migration] = (),
    verify: Callable[[dict[str, Any]], None] | None = None,
) -> S:
    """Read the JSON file of a recording or a cascade, refusing a format newer than `model`'s.

    The nth of the `migrations` takes format n to the next. `verify` sees a file that needs none, as it was written.
    """
    if not path.is_file():
        problem = f"has no {path.name}" if path.parent.is_dir() else "is not a folder"
        raise SmallfirstError(f"There is no {kind} at {path.parent}: it {problem}. Make one with {made_by}.")
    cure = f"Restore it from a copy, or make the {kind} again with {made_by}."
    try:
        content: Any = json.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise SmallfirstError(f"{path} is damaged: {first_line(error)}. {cure}") from None
    version = content.get("format_version") if isinstance(content, dict) else None
    known = model.model_fields["format_version"].default
    if not isinstance(version, int) or version < 1:
        raise SmallfirstError(f"{path} has no valid format_version, so it is not a {kind}'s. {cure}")
    if version > known:
        raise SmallfirstError(
            f"{path} has format version {version}, which is newer than this smallfirst reads ({known}). "
            "Upgrade smallfirst to open it."
        )
    try:
        for migration in migrations[version - 1 :]:
            content = migration(content) | {"format_version": content["format_version"] + 1}
        stored = model.model_validate(content)
        if verify and version == known:
            verify(content)
    except ValidationError as error:
        raise SmallfirstError(f"{path} is damaged: {first_problem(error)}. {cure}") from None
    except ValueError as error:
        raise SmallfirstError(f"{path} is damaged: {error}. {cure}") from None
    except (LookupError, TypeError, AttributeError):
        raise SmallfirstError(f"{path} is damaged: it is not a whole {kind} of format {version}. {cure}") from None
    return stored

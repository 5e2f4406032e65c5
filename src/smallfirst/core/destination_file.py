"""A file that the user named as a command's output. It replaces only what smallfirst wrote there.

A hidden receipt beside the file holds its hash, so that a file which someone else wrote or edited is told apart.
"""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.files import partial_of, replacing
from smallfirst.core.hashing import file_hash


def require_not_an_input(out: Path, inputs: Iterable[object], flag: str = "-o") -> None:
    """Symbolic and hard links count as the file that they lead to. Inputs that are not paths are passed over."""
    for source in inputs:
        if isinstance(source, str | os.PathLike):
            with suppress(OSError, ValueError):
                if out.is_file() and out.samefile("/dev/stdin" if os.fspath(source) == "-" else source):
                    raise SmallfirstError(f"{out} is the input, and would be lost. Choose another {flag}.")


@dataclass(frozen=True)
class DestinationFile:
    """`kind` names the content, such as "report". One kind never replaces another."""

    path: Path
    kind: str
    flag: str = "-o"

    def check(self, inputs: Iterable[object] = ()) -> "DestinationFile":
        """Refuse before the work starts."""
        if self.path.exists() and not self.path.is_file():
            what = "a folder" if self.path.is_dir() else "not a regular file"
            raise SmallfirstError(f"{self.path} is {what}. Name a file for {self.flag}.")
        require_not_an_input(self.path, inputs, self.flag)
        if not self._is_replaceable():
            raise self._refusal()
        return self

    @contextmanager
    def replacing(self) -> Iterator[IO[bytes]]:
        """Write through a symbolic link, which is the user's."""
        target = self.path.resolve()
        with replacing(target) as file:
            yield file
            file.flush()
            if not self._is_replaceable():  # it may have changed during the work
                raise self._refusal()
            written = file_hash(partial_of(target))
            present = file_hash(target) if target.is_file() else None
            # Both hashes count until the file is in place, so a kill at any moment leaves one that is known.
            self._write_receipt(written=present, pending=written)
        self._write_receipt(written=written)

    def keep_receipt(self) -> None:
        """For a file that was written a line at a time."""
        self._write_receipt(written=file_hash(self.path))

    def was_written(self) -> bool:
        return bool(self._receipt().get("written"))

    def drop_receipt(self) -> None:
        self._receipt_path.unlink(missing_ok=True)

    @property
    def _receipt_path(self) -> Path:
        target = self.path.resolve()
        return target.with_name(f".{target.name}.smallfirst")

    def _receipt(self) -> dict[str, Any]:
        try:
            receipt = json.loads(self._receipt_path.read_bytes())
        except (OSError, ValueError):
            return {}
        return receipt if isinstance(receipt, dict) else {}

    def _write_receipt(self, **hashes: str | None) -> None:
        with replacing(self._receipt_path) as file:
            file.write(json.dumps({"kind": self.kind, **hashes}).encode())

    def _is_replaceable(self) -> bool:
        if not self.path.exists() or not self.path.stat().st_size:
            return True
        receipt = self._receipt()
        known = (receipt.get("written"), receipt.get("pending"))
        return receipt.get("kind") == self.kind and file_hash(self.path) in known

    def _refusal(self) -> SmallfirstError:
        if self._receipt().get("kind") == self.kind:
            return SmallfirstError(f"{self.path} has been edited, and that would be lost. Choose another {self.flag}.")
        return SmallfirstError(
            f"{self.path} exists, and is no {self.kind} that smallfirst wrote. Move it, or choose another {self.flag}."
        )

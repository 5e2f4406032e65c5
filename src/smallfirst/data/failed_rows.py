"""The rows that a job went on without."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.files import replacing
from smallfirst.core.formatting import count
from smallfirst.core.progress import log
from smallfirst.core.temp_storage import Spool

FILE = "errors.jsonl"
_OWN_LINE = re.compile(rb'\{"id": "(?:[^"\\]++|\\.)*+", "error": "(?:[^"\\]++|\\.)*+"\}\n')
HOPELESS = 1000  # bad rows before any good one, which show a mistake in the command and not in the rows


class FailedRows:
    def __init__(self) -> None:
        self._lines = Spool[dict[str, str]]()
        self.first: str | None = None
        self.any_good = False

    def __len__(self) -> int:
        return len(self._lines)

    def add(self, id: str, error: str) -> None:
        self._lines.append({"id": id, "error": error})
        self.first = self.first or error
        if len(self) == HOPELESS:
            self.require_a_good_row()

    def require_a_good_row(self) -> None:
        if self.first and not self.any_good:
            raise SmallfirstError(self.first)

    def write(self, folder: Path, tried_again: tuple[str, ...] = ("",)) -> None:
        """List them in a recording. An earlier command's stay, but for those whose errors start like `tried_again`."""
        earlier = Spool[dict[str, str]]()
        ids = {line["id"] for line in self._lines}
        for line in listed_in(folder):
            if not line["error"].startswith(tried_again) and line["id"] not in ids:
                earlier.append(line)
        if self.first or len(earlier):
            require_own_list(folder)
            with replacing(folder / FILE) as file:
                file.writelines(json.dumps(line).encode() + b"\n" for line in chain(earlier, self._lines))
        elif _is_own_list(folder / FILE):
            (folder / FILE).unlink()

    def warn(self, folder: Path) -> None:
        if self.first:
            log.warning(f"Went on without {count(len(self), 'row')}, which {folder / FILE} lists.")


def listed_in(folder: Path) -> Iterator[dict[str, str]]:
    if _is_own_list(folder / FILE):
        with (folder / FILE).open("rb") as file:
            yield from map(json.loads, file)


def require_own_list(folder: Path) -> None:
    path = folder / FILE
    if (path.exists() or path.is_symlink()) and not _is_own_list(path):
        raise SmallfirstError(f"{path} is not a list that smallfirst wrote, and would be lost. Move it elsewhere.")


def _is_own_list(path: Path) -> bool:
    if not path.is_file() or path.is_symlink():
        return False
    with path.open("rb") as file:
        return all(map(_OWN_LINE.fullmatch, file))

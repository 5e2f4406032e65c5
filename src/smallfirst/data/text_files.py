"""Lines of text, within the limits."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from smallfirst.core.errors import SmallfirstError
from smallfirst.data.row import MAX_ROW_SIZE, Row

Line = tuple[str, str, str | None]  # its place and text, and what is wrong with it
_NUL = (
    "it has a NUL character, so this is not plain text. Save it as UTF-8, or name its encoding with --encoding "
    "(such as utf-16)."
)


@contextmanager
def open_text(path: Path, encoding: str | None, own_ends: bool = False) -> Iterator[IO[str]]:
    """Unless `own_ends`, every line end is read as one newline, so that a file from Windows gives the same prompts."""
    try:
        opener = gzip.open if path.suffix.lower() == ".gz" else open
        file: Any = opener(path, "rt", encoding=encoding or "utf-8-sig", newline="" if own_ends else None)
    except LookupError:
        raise SmallfirstError(f"Unknown --encoding {encoding!r}. Give a name such as cp1252 or utf-16.") from None
    try:
        with file:
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise SmallfirstError(f"{path} is not a whole gzip file. Download or compress it again.") from None
    except UnicodeError:
        raise SmallfirstError(
            f"{path} is not {encoding or 'UTF-8'} text. Save it as UTF-8, or name its encoding with "
            "--encoding (such as cp1252 or utf-16)."
        ) from None


def checked_lines(path: Path, encoding: str | None, own_ends: bool = False) -> Iterator[Line]:
    with open_text(path, encoding, own_ends) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_ROW_SIZE + 1), ""), 1):
            where = f"{path}, line {number}"
            if "\0" in line and number == 1:
                raise SmallfirstError(f"{where}: {_NUL}")
            if len(line) <= MAX_ROW_SIZE:
                yield (where, "", _NUL) if "\0" in line else (where, line, None)
                continue
            yield where, "", f"it has over {MAX_ROW_SIZE:,} characters. Put one example on each line."
            while line and not line.endswith("\n"):
                line = file.readline(MAX_ROW_SIZE)


def lines(path: Path, encoding: str | None) -> Iterator[str]:
    """For a format whose records may span lines, so that none can be skipped. Each line keeps its own end."""
    for where, line, problem in checked_lines(path, encoding, own_ends=True):
        if problem:
            raise SmallfirstError(f"{where}: {problem}")
        yield line


def read_lines(path: Path, encoding: str | None, column: str) -> Iterator[Row]:
    for where, line, problem in checked_lines(path, encoding):
        if problem or line.strip():
            yield Row(where, {} if problem else {column: line.strip()}, problem)

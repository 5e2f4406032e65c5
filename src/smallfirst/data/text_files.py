"""Lines of text, JSON Lines and JSON."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, compress, starmap
from pathlib import Path
from typing import IO, Any

import msgspec

from smallfirst.core.errors import SmallfirstError
from smallfirst.data.row import MAX_NESTING, MAX_ROW_SIZE, Cells, Row, WrittenFloat

MAX_JSON_FILE_BYTES = 2**30
RUN_CHARACTERS = 2**15
UNREAD = "unread_line"  # the column in which a line that is no row comes back
_DECODER = json.JSONDecoder(parse_float=WrittenFloat)
_QUICK_DECODER = msgspec.json.Decoder(float_hook=WrittenFloat)
Line = tuple[str, str, str | None]  # its place and text, and what is wrong with it
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_NUL = (
    "it has a NUL character, so this is not plain text. Save it as UTF-8, or name its encoding with --encoding "
    "(such as utf-16)."
)
_TOO_DEEP = f"values are nested more than {MAX_NESTING} levels deep. Flatten them."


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


@dataclass(frozen=True)
class Lines:
    """A run of a file's lines, each with its end."""

    file: str
    first_number: int
    texts: list[str]
    sound: bool  # whether it is known that none has a problem

    @property
    def places(self) -> list[str]:
        numbers = range(self.first_number, self.first_number + len(self.texts))
        return [f"{self.file}, line {number}" for number in numbers]

    def __iter__(self) -> Iterator[Line]:
        for where, line in zip(self.places, self.texts, strict=True):
            if len(line) > MAX_ROW_SIZE:
                yield where, "", f"it has over {MAX_ROW_SIZE:,} characters. Put one example on each line."
            else:
                yield (where, "", _NUL) if "\0" in line else (where, line, None)


def runs_of_lines(
    path: Path, encoding: str | None, characters: int = RUN_CHARACTERS, *, own_ends: bool = False
) -> Iterator[Lines]:
    """A pipe gives a line at a time, since its writer may wait for an answer."""
    characters = characters if path.is_file() else 0
    number = 1
    with open_text(path, encoding, own_ends) as file:
        while text := file.read(characters) + file.readline(MAX_ROW_SIZE + 1):
            texts = io.StringIO(text, "" if own_ends else "\n").readlines()
            if number == 1 and "\0" in texts[0]:
                raise SmallfirstError(f"{path}, line 1: {_NUL}")
            yield Lines(str(path), number, texts, len(text) <= MAX_ROW_SIZE and "\0" not in text)
            number += len(texts)
            while len(texts[-1]) > MAX_ROW_SIZE and text and not text.endswith("\n"):
                text = file.readline(MAX_ROW_SIZE)


def checked_lines(path: Path, encoding: str | None) -> Iterator[Line]:
    return (line for run in runs_of_lines(path, encoding) for line in run)


def lines(path: Path, encoding: str | None) -> Iterator[str]:
    """For a format whose records may span lines, so that none can be skipped. Each line keeps its own end."""
    for where, line, problem in chain.from_iterable(runs_of_lines(path, encoding, own_ends=True)):
        if problem:
            raise SmallfirstError(f"{where}: {problem}")
        yield line


def read_lines(path: Path, encoding: str | None, column: str) -> Iterator[Row]:
    for where, line, problem in checked_lines(path, encoding):
        if problem or line.strip():
            yield Row(where, {} if problem else {column: line.strip()}, problem)


def read_json_lines(path: Path, encoding: str | None) -> Iterator[Row]:
    for run in runs_of_lines(path, encoding):
        yield from map(Row, run.places, objects) if (objects := _all_objects(run)) else json_rows(run)


def _all_objects(run: Lines) -> list[dict[str, Any]] | None:
    """Where no line needs a closer look. msgspec itself refuses half of a character."""
    try:
        values = list(map(_QUICK_DECODER.decode, run.texts))
    except (ValueError, RecursionError):
        return None
    if not run.sound or set(map(type, values)) != {dict}:
        return None
    long_lines = compress(zip(values, run.texts, strict=True), [len(text) > 2 * MAX_NESTING for text in run.texts])
    return None if any(starmap(_is_too_deep, long_lines)) else values


def json_rows(lines: Iterable[Line]) -> Iterator[Row]:
    """A line that msgspec refuses is read by Python's own parser, which takes NaN and says what is wrong."""
    for where, line, problem in lines:
        if problem:
            yield Row(where, {}, problem)
        # Files that were joined keep their byte-order marks.
        if not (line := line.removeprefix("\ufeff")).strip():
            continue
        try:
            try:
                value = _QUICK_DECODER.decode(line)
            except ValueError:
                value = _DECODER.decode(line)
            row = json_row(where, value, line)
        except RecursionError:
            row = Row(where, {}, _TOO_DEEP)
        except ValueError as error:
            reason = f"{error.msg} at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            row = Row(where, {}, f"this is not valid JSON ({reason}). Mend it: each line holds one JSON object.")
        if row.problem:
            row.cells = Cells([UNREAD], [UNREAD], [line.rstrip("\n")])
        yield row


def read_json(path: Path, encoding: str | None) -> Iterator[Row]:
    """A list of objects, alone or as the only list in an object."""
    if path.stat().st_size > MAX_JSON_FILE_BYTES:
        raise SmallfirstError(f"{path} is over 1 GiB, and JSON is read whole. Save it as JSON Lines (.jsonl).")
    with open_text(path, encoding) as file:
        text = file.read()
    try:
        content = _DECODER.decode(text) if text.strip() else []
    except RecursionError:
        raise SmallfirstError(f"{path}: {_TOO_DEEP}") from None
    except ValueError as error:
        raise SmallfirstError(
            f"{path} is not valid JSON: {error}. Mend it or, if it has an object on each line, name it .jsonl."
        ) from None
    if isinstance(content, dict):
        lists = [value for value in content.values() if isinstance(value, list)]
        content = lists[0] if len(lists) == 1 and all(isinstance(item, dict) for item in lists[0]) else None
    if not isinstance(content, list):
        raise SmallfirstError(f'{path} holds no list of examples. Write it as [{{"prompt": "..."}}, ...].')
    for number, item in enumerate(content, 1):
        yield json_row(f"{path}, item {number}", item, json.dumps(item))


def json_row(where: str, value: Any, source: str) -> Row:
    if not isinstance(value, dict):
        return Row(where, {}, 'this is not a JSON object. Write each example as {"prompt": "..."}.')
    if _is_too_deep(value, source):
        return Row(where, {}, _TOO_DEEP)
    if _SURROGATE_ESCAPE.search(source) and re.search("[\ud800-\udfff]", json.dumps(value, ensure_ascii=False)):
        return Row(where, {}, "a text has half of a character (a lone \\ud800 to \\udfff escape). Remove it.")
    return Row(where, value)


def _is_too_deep(value: Any, source: str) -> bool:
    return source.count("{") + source.count("[") > MAX_NESTING and too_deep(value)


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return False
    return True

"""Rows from JSON: an object on each line, a list, or printed objects one after another."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ijson

from smallfirst.core.errors import SmallfirstError, first_line
from smallfirst.data.row import MAX_NESTING, Cells, Row, WrittenFloat
from smallfirst.data.text_files import checked_lines, open_text

MAX_JSON_FILE_BYTES = 2**30
SNIFFED = 2**16  # characters
UNREAD = "unread_line"  # the column in which a line that is no row comes back
_DECODER = json.JSONDecoder(parse_float=WrittenFloat)
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_TOO_DEEP = f"values are nested more than {MAX_NESTING} levels deep. Flatten them."


def read_json_lines(path: Path, encoding: str | None) -> Iterator[Row]:
    for where, line, problem in checked_lines(path, encoding):
        if problem:
            yield Row(where, {}, problem)
        # Files that were joined keep their byte-order marks.
        if not (line := line.removeprefix("\ufeff")).strip():
            continue
        try:
            row = json_row(where, _DECODER.decode(line), line)
        except RecursionError:
            row = Row(where, {}, _TOO_DEEP)
        except ValueError as error:
            reason = f"{error.msg} at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            row = Row(where, {}, f"this is not valid JSON ({reason}). Mend it: each line holds one JSON object.")
        if row.problem:
            row.cells = Cells([UNREAD], [UNREAD], [line.rstrip("\n")])
        yield row


def stream_json(path: Path, encoding: str | None) -> Iterator[Row]:
    """A log of any size, however it was saved."""
    with open_text(path, encoding) as file:
        top = file.read(SNIFFED)
    if _has_an_object_a_line(path, top):
        yield from read_json_lines(path, encoding)
        return
    with open_text(path, encoding) as file:
        as_bytes = SimpleNamespace(read=lambda size: file.read(size).encode())
        values = ijson.items(as_bytes, "item" if top.lstrip().startswith("[") else "", multiple_values=True)
        number = 0
        try:
            for number, value in enumerate(values if top.strip() else (), 1):
                where = f"{path}, item {number}"
                is_deep = isinstance(value, dict | list) and too_deep(value)
                yield Row(where, {}, _TOO_DEEP) if is_deep else json_row(where, _with_floats(value), "")
        except ijson.JSONError as error:
            raise SmallfirstError(
                f"{path} is not valid JSON at item {number + 1}: {first_line(error)}. "
                "Mend it, or save it with an object on each line, which may hold NaN too."
            ) from None


def _has_an_object_a_line(path: Path, top: str) -> bool:
    """Then a broken line costs only itself."""
    first, *others = list(islice(filter(None, map(str.strip, top.split("\n"))), 2)) or [""]
    if "\0" in first:
        return True  # whose reader names the cause
    if (first.startswith(("[", "{")) and not first.strip("[{ ")) or re.match(r"\[\s*\{", first):
        return False
    named_json = ".json" in (suffix.lower() for suffix in path.suffixes[-2:])
    return not named_json or (bool(others) and first.endswith("}"))


def _with_floats(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_floats(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [*map(_with_floats, value)]
    return WrittenFloat(str(value)) if isinstance(value, Decimal) else value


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

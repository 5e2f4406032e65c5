"""JSON in any of the ways that logs are saved: one object a line, a list, or printed objects one after another."""

import json
import re
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from typing import IO

from smallfirst.core.errors import SmallfirstError
from smallfirst.data.row import MAX_NESTING, Row, WrittenFloat
from smallfirst.data.text_files import MAX_JSON_FILE_BYTES, json_row, open_text, read_json_lines

BLOCK = 2**16  # characters
_DECODER = json.JSONDecoder(parse_float=WrittenFloat)
_BETWEEN = re.compile(r"[\s,\[\]\ufeff]*")  # so the items of a list come one by one


def read_json_values(path: Path, encoding: str | None) -> Iterator[Row]:
    if has_a_value_a_line(path, encoding):
        yield from read_json_lines(path, encoding)
        return
    with open_text(path, encoding) as file:
        yield from _values(path, file)


def has_a_value_a_line(path: Path, encoding: str | None) -> bool:
    """Then a broken line costs only itself."""
    with open_text(path, encoding) as file:
        top = file.read(BLOCK)
    first, *others = list(islice(filter(None, map(str.strip, top.split("\n"))), 2)) or [""]
    if "\0" in first:
        return True  # whose reader names the cause
    if (first.startswith(("[", "{")) and not first.strip("[{ ")) or re.match(r"\[\s*\{", first):
        return False
    named_json = ".json" in (suffix.lower() for suffix in path.suffixes[-2:])
    return not named_json or (bool(others) and first.endswith("}"))


def _values(path: Path, file: IO[str]) -> Iterator[Row]:
    text = ""
    start = 0
    lines_before = 0
    numbers = count(1)
    while True:
        between = _BETWEEN.match(text, start)
        start = between.end() if between else start
        try:
            value, end = _DECODER.raw_decode(text, start)
        except RecursionError:
            raise SmallfirstError(f"{path}: values are nested over {MAX_NESTING} levels deep. Flatten them.") from None
        except ValueError as error:
            rest = text[start:]
            if len(rest) > MAX_JSON_FILE_BYTES:
                raise SmallfirstError(f"{path} has a value of over 1 GiB. Save it as JSON Lines (.jsonl).") from None
            more = file.read(max(BLOCK, len(rest))) if _may_be_cut(error, text) else ""
            if not more and not rest:
                return
            if not more:
                line = lines_before + getattr(error, "lineno", 1)
                reason = getattr(error, "msg", error)
                raise SmallfirstError(f"{path} is not valid JSON at line {line}: {reason}. Mend it.") from None
            lines_before += text.count("\n", 0, start)
            text = rest + more
            start = 0
        else:
            yield json_row(f"{path}, item {next(numbers)}", value, text[start:end])
            start = end


def _may_be_cut(error: ValueError, text: str) -> bool:
    """Whether more text could mend it. A word such as `false`, or an escape, fails a few characters from its end."""
    return isinstance(error, json.JSONDecodeError) and (error.pos > len(text) - 16 or "Unterminated" in error.msg)

"""Reading CSV and TSV."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice, pairwise
from pathlib import Path

from smallfirst.core.errors import SmallfirstError
from smallfirst.data.header_detection import HEADER_WITHIN, Header, HeaderCandidate, chosen, is_header, no_header, width
from smallfirst.data.row import MAX_ROW_SIZE, Cells, Row, Wanted
from smallfirst.data.text_files import lines

SEPARATORS = ",;\t|"
NO_SEPARATOR = "\x1f"
LINE_END = "\r\n"
UNPAIRED = 'its quotes do not pair up. Put the cell in quotes, and double each one inside ("").'

Record = tuple[int, list[str], str | None]  # the line that it starts on, its cells, and what is wrong with it


def read_delimited(path: Path, encoding: str | None, wanted: Wanted, header_line: int | None) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    top = list(islice(lines(path, encoding), header_line or HEADER_WITHIN))
    numbers = range(header_line or 1, len(top) + 1)
    splits = {separator: [_split(line, separator) for line in top] for separator in SEPARATORS}
    lined = [HeaderCandidate(number, split, separator) for number in numbers for separator, split in splits.items()]
    if not (candidates := [one for one in lined if is_header(one.cells, wanted)]):
        if header_line or any(line.strip() for line in top):
            raise no_header(str(path), [one.cells for one in lined], wanted, header_line)
        return
    found = max(candidates, key=lambda one: width(one.cells)) if header_line else chosen(f"{path}, line", candidates)
    header = Header(str(path), found.cells, wanted)
    size = len(found.cells)
    separator = (size > 1 and found.separator) or NO_SEPARATOR  # in a single column, a comma is text
    for number, cells, problem in _records(path, encoding, separator, found.number, size):
        if len(cells) > size and width(cells[size:]):
            problem = problem or (
                f"it has {len(cells)} cells and the header has {size}. Put a text with {separator!r} in quotes."
            )
            # The spare separators are most likely the input's, which leaves an id after it in its own column.
            start = header.inputs[0]
            end = start + len(cells) - size + 1
            cells[start:end] = [separator.join(cells[start:end])]
        if cells:
            yield header.row(f"{path}, line {number}", Cells(header.cells, header.names, cells), problem)


def _split(line: str, separator: str) -> list[str]:
    return _with_spaces(next(csv.reader([line], delimiter=separator, skipinitialspace=True), []), [line], separator)


def _with_spaces(cells: list[str], raw: list[str], separator: str) -> list[str]:
    """The spaces before a cell are its own, unless an opening quote follows them."""
    if not any(line.startswith(" ") or f"{separator} " in line for line in raw):
        return cells
    spaced = next(csv.reader(raw, delimiter=separator), [])
    if len(spaced) != len(cells):
        return cells
    return [whole if whole.lstrip(" ") == cell else cell for whole, cell in zip(spaced, cells, strict=True)]


def _records(path: Path, encoding: str | None, separator: str, skip: int, size: int) -> Iterator[Record]:
    raw: list[str] = []

    def remembered() -> Iterator[str]:
        for line, following in pairwise(chain(islice(lines(path, encoding), skip, None), [""])):
            if separator == "\t" and not raw and '"' in line and _quotes_are_text(line, following, size):
                cells = line.rstrip(LINE_END).split("\t")
                line = "\t".join('"' + cell.replace('"', '""') + '"' for cell in cells) + "\n"
            raw.append(line)
            yield line

    reader = csv.reader(remembered(), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        number = skip + reader.line_num + 1
        raw.clear()
        try:
            yield number, _with_spaces(next(reader), raw, separator), None
        except StopIteration:
            return
        except csv.Error:
            if len(raw) > 1:
                raise SmallfirstError(
                    f"{path}, line {number}: a quote opens here and is not closed at the end of its cell. "
                    'Put the cell in quotes, and double each quote inside it ("").'
                ) from None
            yield number, *_loosely(raw[0].rstrip(LINE_END), separator)


def _quotes_are_text(line: str, following: str, size: int) -> bool:
    """Most programs write TSV without quoting. A quote is then text, though it would swallow a tab or the next row."""
    if line.count("\t") != size - 1:
        return False
    cells = next(csv.reader([line], delimiter="\t", skipinitialspace=True))
    return len(cells) < size or (cells[-1].endswith(tuple(LINE_END)) and following.count("\t") == size - 1)


def _loosely(line: str, separator: str) -> tuple[list[str], str | None]:
    """One line as people type it: spaces after a closing quote, or a quote that only starts a cell."""
    mark = re.escape(separator)
    try:
        trimmed = re.sub(f'" +(?={mark}|$)', '"', line)
        return next(csv.reader([trimmed], delimiter=separator, skipinitialspace=True, strict=True)), None
    except csv.Error:
        return line.split(separator), None if separator in ("\t", NO_SEPARATOR) else UNPAIRED

"""Adding columns to a copy of a workbook.

The sheet's XML is extended, and all else is copied. Saving through openpyxl would drop charts and formulas' values.
"""

import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any
from xml.parsers import expat
from xml.sax.saxutils import escape

from smallfirst.data.table_writers import SHEET_COLUMNS, cell_text

BLOCK = 2**16  # bytes


@dataclass
class _SheetRow:
    number: int
    prefix: str  # of its XML namespace
    start: int
    end: int = 0  # where its closing tag starts
    cells: list[tuple[int, int]] = field(default_factory=list)  # each one's column and start
    filled: int = 0  # the last column that holds anything


def add_columns(source: Path, file: IO[bytes], part: str, added: Mapping[int, Sequence[Any]]) -> None:
    """`added` are the new cells by the number of their row, which has cells already. They go right of all others."""
    with zipfile.ZipFile(source) as book, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as copy:
        for entry in book.infolist():
            content = book.read(entry)
            copy.writestr(entry, b"".join(_extended(content, added)) if entry.filename == part else content)


def _extended(xml: bytes, added: Mapping[int, Sequence[Any]]) -> Iterator[bytes]:
    from openpyxl.utils import get_column_letter

    filled = rows = 0
    for row in _rows(xml):
        filled, rows = max(filled, row.filled), row.number
    last = filled + max(map(len, added.values()))
    if last > SHEET_COLUMNS:
        raise OverflowError(f"more than {SHEET_COLUMNS:,} columns")
    done = 0
    for row in _rows(xml):
        if not done:
            size = rf'\1"A1:{get_column_letter(last)}{rows}"'.encode()
            yield re.sub(rb"""(<(?:\w+:)?dimension ref=)["'][^"']*["']""", size, xml[: row.start])
            done = row.start
        if row.number in added:
            # Cells further right hold only a style, and give way.
            cut = next((start for column, start in row.cells if column > filled), row.end)
            yield xml[done : row.start]
            yield re.sub(rb' spans="[^"]*"', b"", xml[row.start : row.cells[0][1]])
            yield xml[row.cells[0][1] : cut]
            for column, value in enumerate(added[row.number], filled + 1):
                yield _cell(f"{get_column_letter(column)}{row.number}", value, row)
            done = row.end
    yield xml[done:]


def _cell(name: str, value: Any, row: _SheetRow) -> bytes:
    if value is None:
        return b""
    x = row.prefix
    if isinstance(value, bool):
        return f'<{x}c r="{name}" t="b"><{x}v>{int(value)}</{x}v></{x}c>'.encode()
    if not isinstance(value, str):
        return f'<{x}c r="{name}"><{x}v>{value}</{x}v></{x}c>'.encode()
    text = f'<{x}t xml:space="preserve">{escape(cell_text(value, row.number))}</{x}t>'
    return f'<{x}c r="{name}" t="inlineStr"><{x}is>{text}</{x}is></{x}c>'.encode("ascii", "xmlcharrefreplace")


def _rows(xml: bytes) -> Iterator[_SheetRow]:
    from openpyxl.utils import coordinate_to_tuple

    parser = expat.ParserCreate()
    finished: list[_SheetRow] = []
    row = _SheetRow(0, "", 0, end=-1)

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal row
        name = tag.rpartition(":")[2]
        if name == "row" and "sheetData" in within:
            number = int(float(attributes.get("r", row.number + 1)))
            row = _SheetRow(number, tag.removesuffix(name), parser.CurrentByteIndex)
        elif name == "c" and not row.end:
            before = row.cells[-1][0] if row.cells else 0
            column = coordinate_to_tuple(attributes["r"])[1] if "r" in attributes else before + 1
            row.cells.append((column, parser.CurrentByteIndex))
        elif name in ("v", "f", "is") and not row.end and row.cells:
            row.filled = row.cells[-1][0]
        within.append(name)

    def end(_: str) -> None:
        if within.pop() == "row" and not row.end:
            row.end = parser.CurrentByteIndex
            finished.append(row)

    within: list[str] = []
    parser.StartElementHandler, parser.EndElementHandler = start, end
    for at in range(0, len(xml), BLOCK):
        parser.Parse(xml[at : at + BLOCK], at + BLOCK >= len(xml))
        yield from finished
        finished.clear()

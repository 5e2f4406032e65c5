"""A job's lines as CSV, Parquet or xlsx. No text becomes a formula."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from smallfirst.core.formatting import count
from smallfirst.core.temp_storage import chunks
from smallfirst.data.row import Heading

Columns = dict[str, pa.DataType]
Rows = Iterator[list[Any]]

SHEET_ROWS, SHEET_COLUMNS, CELL_CHARACTERS = 1_048_576, 16_384, 32_767
_CELL = r"\$?[A-Za-z]{1,3}\$?\d+"
_TERM = rf"[ (]*(?:{_CELL}|[\d.]+%?)[ )]*"
# After +, - or @ it takes a call, a link to another sheet or program, or a sum. A number, a phone number, a handle or
# a list's dash computes nothing, and a guard would break every join on it.
FORMULA = re.compile(
    rf"\s*+(?:=\s*+\S|(?=[-+@])(?:.*?(?:[^\W\d][\w.]{{0,40}}+\(|[-+@*/&^,=(]\s*+[^\W\d][\w.]{{0,40}}+\s++\(|[\w'\]]!{_CELL})"
    rf"|[^|]*+\|[^!]*+!|(?=.*?(?:[A-Za-z]\$?\d|[\d%) ][+*/^&=<>]))[-+]++{_TERM}(?:[-+*/^&=<>:]++{_TERM})*+\Z))",
    re.DOTALL,
)
NOT_XML = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def _delimited(separator: str) -> Callable[[IO[bytes], Columns, Rows], int]:
    def write(file: IO[bytes], columns: Columns, rows: Rows) -> int:
        guarded = 0

        def inert(value: Any) -> Any:
            nonlocal guarded
            if not isinstance(value, str) or not FORMULA.match(value):
                return value
            guarded += 1
            return f"'{value}"

        # Excel reads UTF-8 only after a byte-order mark.
        text = io.TextIOWrapper(file, "utf-8-sig", newline="")
        writer = csv.writer(text, delimiter=separator)
        writer.writerow(map(inert, _header(columns)))
        writer.writerows([*map(inert, row)] for row in rows)
        text.detach()
        return guarded

    return write


def _header(columns: Columns) -> list[str]:
    return [name.written if isinstance(name, Heading) else name for name in columns]


def guarded_note(cells: int) -> str:
    return f" {count(cells, 'cell')} would have run as a formula, and got a ' in front." if cells else ""


def cell_text(text: str, row: int) -> str:
    """As a workbook stores it."""
    text = NOT_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", text)
    if len(text) > CELL_CHARACTERS:
        raise OverflowError(f"row {row}, which has a text of over {CELL_CHARACTERS:,} characters")
    return text


def _parquet(file: IO[bytes], columns: Columns, rows: Rows) -> int:
    schema = pa.schema(columns)
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        for some in chunks(rows, 8192):
            writer.write_table(pa.table([*map(list, zip(*some, strict=True))], schema=schema))
    return 0


def _xlsx(file: IO[bytes], columns: Columns, rows: Rows) -> int:
    import openpyxl

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()

    def cells(number: int, row: Sequence[Any]) -> Iterator[Any]:
        if number > SHEET_ROWS or len(row) > SHEET_COLUMNS:
            raise OverflowError(f"more than {SHEET_ROWS:,} rows or {SHEET_COLUMNS:,} columns")
        for value in row:
            if isinstance(value, str):
                value = openpyxl.cell.WriteOnlyCell(sheet, cell_text(value, number))
                value.data_type = "s"  # never a formula
            yield value

    try:
        sheet.append([*cells(1, _header(columns))])
        for number, row in enumerate(rows, 2):
            sheet.append([*cells(number, row)])
    except BaseException:
        sheet.close()
        raise
    book.save(file)
    return 0


# Each gives the number of cells that it guarded.
TABLES = {".csv": _delimited(","), ".tsv": _delimited("\t"), ".parquet": _parquet, ".xlsx": _xlsx}

"""A job's lines as CSV, Parquet or xlsx. No text becomes a formula."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from smallfirst.core.scratch import chunks

Columns = dict[str, pa.DataType]
Rows = Iterator[list[Any]]

SHEET_ROWS, SHEET_COLUMNS, CELL_CHARACTERS = 1_048_576, 16_384, 32_767
FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
NUMBER = re.compile(r"-\d+([.,]\d+)?")
NOT_XML = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def _delimited(separator: str) -> Callable[[IO[bytes], Columns, Rows], None]:
    def write(file: IO[bytes], columns: Columns, rows: Rows) -> None:
        # Excel reads UTF-8 only after a byte-order mark.
        text = io.TextIOWrapper(file, "utf-8-sig", newline="")
        writer = csv.writer(text, delimiter=separator)
        writer.writerow(map(_inert, columns))
        writer.writerows([*map(_inert, row)] for row in rows)
        text.detach()

    return write


def _inert(value: Any) -> Any:
    """A spreadsheet would run a text that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and FORMULA.match(value) and not NUMBER.fullmatch(value) else value


def _parquet(file: IO[bytes], columns: Columns, rows: Rows) -> None:
    schema = pa.schema(columns)
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        for some in chunks(rows, 8192):
            writer.write_table(pa.table([*map(list, zip(*some, strict=True))], schema=schema))


def _xlsx(file: IO[bytes], columns: Columns, rows: Rows) -> None:
    import openpyxl

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()

    def cells(number: int, row: Sequence[Any]) -> Iterator[Any]:
        if number > SHEET_ROWS or len(row) > SHEET_COLUMNS:
            raise OverflowError(f"more than {SHEET_ROWS:,} rows or {SHEET_COLUMNS:,} columns")
        for value in row:
            if isinstance(value, str):
                text = NOT_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", value)
                if len(text) > CELL_CHARACTERS:
                    raise OverflowError(f"row {number}, which has a text of over {CELL_CHARACTERS:,} characters")
                value = openpyxl.cell.WriteOnlyCell(sheet, text)
                value.data_type = "s"  # never a formula
            yield value

    try:
        sheet.append([*cells(1, [*columns])])
        for number, row in enumerate(rows, 2):
            sheet.append([*cells(number, row)])
    except BaseException:
        sheet.close()
        raise
    book.save(file)


TABLES = {".csv": _delimited(","), ".tsv": _delimited("\t"), ".parquet": _parquet, ".xlsx": _xlsx}

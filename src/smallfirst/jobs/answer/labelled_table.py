"""Writing the user's table with the answers beside it. Its own cells stay as they were, as far as the format allows."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from smallfirst.core.dataframes import arrow_of, is_frame
from smallfirst.core.destination_file import DestinationFile
from smallfirst.core.errors import SmallfirstError
from smallfirst.data.data_sources import describe
from smallfirst.data.row import WrittenFloat, as_text, is_blank
from smallfirst.data.table_writers import SHEET_ROWS, TABLES
from smallfirst.data.xlsx_writer import add_columns
from smallfirst.jobs.answer.input_table import InputTable
from smallfirst.jobs.run.run_inputs import plain

SUFFIXES = (*TABLES, ".jsonl")
EXACT_IN_A_SHEET = 10**15
Added = Mapping[str, Sequence[Any]]  # by the names that they have beside the table's own


def require_room(table: InputTable, out: DestinationFile) -> None:
    if out.path.suffix.lower() not in SUFFIXES:
        raise SmallfirstError(f"-o is {out.path}. Name a file that ends in {', '.join(SUFFIXES)}.")
    if out.path.suffix.lower() == ".xlsx" and len(table.rows) >= SHEET_ROWS:
        raise SmallfirstError(f"A sheet holds {SHEET_ROWS - 1:,} rows, and there are more. Write a .csv.")


def write_table(out: DestinationFile, table: InputTable, added: Added) -> int:
    """Gives the number of cells that were guarded against running as formulas."""
    added = table.renamed(added)
    suffix = out.path.suffix.lower()
    try:
        with out.replacing() as file:
            if suffix == ".jsonl":
                _write_lines(file, table, added)
            elif suffix == ".xlsx" and table.sheet:
                _extend_workbook(file, table, added)
            elif suffix == ".parquet" and (own := _arrow_table(table)) is not None:
                own = own.slice(0, len(table.rows))
                for name, values in added.items():
                    kind, cells = _typed_added(name, values, suffix)
                    own = own.append_column(name, pa.array(cells, kind))
                pq.write_table(own, file, compression="zstd")
            else:
                return _write_cells(file, suffix, table, added)
    except OverflowError as error:
        raise SmallfirstError(
            f"{out.path} cannot hold {error}. Repeat the command with a .csv of that name: nothing is paid twice."
        ) from None
    return 0


def _typed_added(name: str, values: Sequence[Any], suffix: str) -> tuple[pa.DataType, Sequence[Any]]:
    if all(value is None or isinstance(value, float) for value in values) and name.endswith("probability"):
        return pa.float64(), values
    if all(value is None or isinstance(value, str) for value in values):
        return pa.string(), values
    return _typed(values, suffix)


def _write_lines(file: IO[bytes], table: InputTable, added: Added) -> None:
    for row, cells in zip(table.rows, zip(*added.values(), strict=True), strict=True):
        file.write(_json({**row.own(typed=True), **dict(zip(added, cells, strict=True))}).encode() + b"\n")


def _json(value: Any) -> str:
    """A number keeps its spelling, such as 3.00."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(str(name))}: {_json(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_json, value))}]"
    return value.written if isinstance(value, WrittenFloat) else json.dumps(plain(value))


def _extend_workbook(file: IO[bytes], table: InputTable, added: Added) -> None:
    assert table.sheet
    by_row: dict[int, Sequence[Any]] = {table.sheet.header: list(added)}
    for row, cells in zip(table.rows, zip(*added.values(), strict=True), strict=True):
        if row.cells and row.cells.place and not row.is_filler:
            by_row[row.cells.place.row] = cells
    add_columns(table.unchanged_file(), file, table.sheet.part, by_row)


def _arrow_table(table: InputTable) -> pa.Table | None:
    """Where the data has a schema of its own."""
    if is_frame(table.data):
        return arrow_of(table.data)
    path = Path(describe(table.data))
    if path.suffix.lower() == ".parquet" and path.is_file():
        with pq.ParquetFile(table.unchanged_file()) as file:
            return file.read()
    return None


def _write_cells(file: IO[bytes], suffix: str, table: InputTable, added: Added) -> int:
    has_types = suffix in (".parquet", ".xlsx")
    columns = {name: _typed(values, suffix) for name, values in table.columns(typed=has_types).items()}
    columns |= {name: _typed_added(name, values, suffix) for name, values in added.items()}
    rows = map(list, zip(*(values for _, values in columns.values()), strict=True))
    return TABLES[suffix](file, {name: kind for name, (kind, _) in columns.items()}, rows)


def _typed(values: Sequence[Any], suffix: str) -> tuple[pa.DataType, Sequence[Any]]:
    """Numbers and dates stay such where the format has types."""
    if suffix == ".xlsx":
        return pa.null(), list(map(_for_sheet, values))
    try:
        kind = pa.array(values).type if suffix == ".parquet" else pa.string()
    except (pa.ArrowException, OverflowError):
        kind = pa.string()
    if kind == pa.string():
        return kind, [None if value is None else as_text(value) for value in values]
    return kind, values


def _for_sheet(value: Any) -> Any:
    """What a cell cannot hold as it is, such as a long id or a time with a zone, becomes text."""
    from openpyxl.cell.cell import KNOWN_TYPES

    if not isinstance(value, str) and is_blank(value):
        return None
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else as_text(value)
    is_too_long = isinstance(value, int) and abs(value) >= EXACT_IN_A_SHEET
    fits = isinstance(value, KNOWN_TYPES) and not isinstance(value, bytes) and not getattr(value, "tzinfo", None)
    return value if fits and not is_too_long else as_text(value)

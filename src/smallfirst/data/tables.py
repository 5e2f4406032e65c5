"""CSV, TSV and xlsx. The header is the first row that names the wanted columns, whatever stands above it."""

import csv
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, TypeVar

from smallfirst.core.errors import SmallfirstError, first_line
from smallfirst.data.row import MAX_ROW_SIZE, Row, Wanted, as_text, listed, plain
from smallfirst.data.text_files import lines

SEPARATORS = ",;\t|"
NO_SEPARATOR = "\x1f"
HEADER_WITHIN = 50  # lines
TITLE_LINES = 3
MAX_WORKBOOK_BYTES = 2**30

T = TypeVar("T")
Record = tuple[int, list[str] | None]  # the line that it starts on, and its cells unless their quotes do not pair up


def read_delimited(path: Path, encoding: str | None, wanted: Wanted) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    top = list(islice(lines(path, encoding), HEADER_WITHIN))
    splits = [
        (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
        for number, line in enumerate(top, 1)
        for separator in SEPARATORS
    ]
    headers = [split for split in splits if _is_header(split[2], wanted)]
    if not headers:
        if any(line.strip() for line in top):
            raise _no_header(path, [cells for _, _, cells in splits], wanted)
        return
    number, separator, header = _likeliest(headers)
    if len(header) == 1:
        separator = NO_SEPARATOR  # in a single column, a comma is text
    yield from _rows(
        f"{path}, line", header, _records(path, encoding, separator, number, len(header)), separator, wanted
    )


def _records(path: Path, encoding: str | None, separator: str, skip: int, width: int) -> Iterator[Record]:
    raw: list[str] = []

    def remembered() -> Iterator[str]:
        for line, following in pairwise(chain(islice(lines(path, encoding), skip, None), [""])):
            if separator == "\t" and not raw and '"' in line and _quotes_are_text(line, following, width):
                line = "\t".join('"' + cell.replace('"', '""') + '"' for cell in line.rstrip("\n").split("\t")) + "\n"
            raw.append(line)
            yield line

    reader = csv.reader(remembered(), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        number = skip + reader.line_num + 1
        raw.clear()
        try:
            yield number, next(reader)
        except StopIteration:
            return
        except csv.Error:
            if len(raw) > 1:
                raise SmallfirstError(
                    f"{path}, line {number}: a quote opens here and is not closed at the end of its cell. "
                    'Put the cell in quotes, and double each quote inside it ("").'
                ) from None
            yield number, _loosely(raw[0], separator)


def _quotes_are_text(line: str, following: str, width: int) -> bool:
    """Most programs write TSV without quoting. A quote is then text, though it would swallow a tab or the next row."""
    if line.count("\t") != width - 1:
        return False
    cells = next(csv.reader([line], delimiter="\t", skipinitialspace=True))
    return len(cells) < width or (cells[-1].endswith("\n") and following.count("\t") == width - 1)


def _loosely(line: str, separator: str) -> list[str] | None:
    """One line as people type it: spaces after a closing quote, or a quote that only starts a cell."""
    mark = re.escape(separator)
    try:
        trimmed = re.sub(f'" +(?={mark}|$)', '"', line.rstrip("\n"))
        return next(csv.reader([trimmed], delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return line.rstrip("\n").split(separator) if separator in ("\t", NO_SEPARATOR) else None


def read_xlsx(path: Path, wanted: Wanted) -> Iterator[Row]:
    """The first sheet that has the wanted columns."""
    try:
        yield from _read_sheet(path, wanted)
    except (SmallfirstError, PermissionError):
        raise
    except Exception as error:  # zip, XML and openpyxl each have many, and raise them at any row
        raise SmallfirstError(f"{path} is not an xlsx workbook ({first_line(error)}). Save it again.") from None


def _read_sheet(path: Path, wanted: Wanted) -> Iterator[Row]:
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        if sum(part.file_size for part in archive.infolist()) > MAX_WORKBOOK_BYTES:
            raise SmallfirstError(f"{path} unpacks to over 1 GiB, and its texts are read whole. Save it as .csv.")
    seen: list[list[str]] = []
    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some programs write a size that is too small
            top = [[_cell_text(cell) for cell in cells] for cells in islice(sheet.iter_rows(), HEADER_WITHIN)]
            seen += top
            headers = [(number, None, cells) for number, cells in enumerate(top, 1) if _is_header(cells, wanted)]
            if headers:
                skip, _, header = _likeliest(headers)
                below = islice(enumerate(sheet.iter_rows(), 1), skip, None)
                records = ((number, [_cell_text(cell) for cell in cells]) for number, cells in below)
                yield from _rows(f"{path}, sheet {sheet.title!r}, row", header, records, None, wanted)
                return
    if any(_width(cells) for cells in seen):
        raise _no_header(path, seen, wanted)


def _cell_text(cell: Any) -> str:
    """A cell as the sheet shows it, so that 007 and 3.00 keep their zeros."""
    value = cell.value
    if isinstance(value, int | float) and not isinstance(value, bool):
        zeros = re.fullmatch(r"(0+)(?:\.(0+))?", cell.number_format or "")
        decimals = len(zeros[2] or "") if zeros else 0
        if zeros and round(value, decimals) == value:
            return f"{value:0{len(zeros[0])}.{decimals}f}"
        return f"{value:.15g}" if isinstance(value, float) else str(value)
    return as_text(value)


def _width(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _is_header(cells: list[str], wanted: Wanted) -> bool:
    names = {plain(cell) for cell in cells}
    return any(all(plain(column) in names for column in columns) for columns in wanted)


def _likeliest(headers: Sequence[tuple[int, T, list[str]]]) -> tuple[int, T, list[str]]:
    """A title can be a wanted column's name, but a wider header follows it closely. Further down, that is data."""
    return max((one for one in headers if one[0] <= headers[0][0] + TITLE_LINES), key=lambda one: _width(one[2]))


def _no_header(path: Path, candidates: list[list[str]], wanted: Wanted) -> SmallfirstError:
    first = next((cells for cells in candidates if _width(cells)), [])
    likely = next((cells for cells in candidates if _width(cells) > 1), first)
    names = {plain(cell) for cell in likely}
    missing = next(column for column in wanted[0] if plain(column) not in names)
    return SmallfirstError(
        f"{path}: there is no column {missing!r} in a header within the first {HEADER_WITHIN} lines. "
        f"{listed(cell.strip() for cell in likely if cell.strip())} "
        "Rename a column, or name yours with --template '{column}' and --reference."
    )


def _rows(
    place: str, header: list[str], records: Iterable[Record], separator: str | None, wanted: Wanted
) -> Iterator[Row]:
    names, repeated = _numbered([cell.strip() for cell in header])
    named = [plain(cell) for cell in header if cell.strip()]
    if twice := next((name for name in repeated if plain(name) in map(plain, ("id", *chain(*wanted)))), None):
        raise SmallfirstError(f"{place.rpartition(',')[0]}: two columns are named {plain(twice)!r}. Rename one.")
    for number, cells in records:
        where = f"{place} {number}"
        if cells is None:
            yield Row(where, {}, 'its quotes do not pair up. Put the cell in quotes, and double each one inside ("").')
        elif not _width(cells) or [plain(cell) for cell in cells if 0 < len(cell) < 200] == named:
            continue  # an empty row, or the header again where two files were joined
        elif separator and _width(cells[len(names) :]):
            problem = f"it has {len(cells)} cells and the header has {len(names)}."
            yield Row(where, {}, f"{problem} Put a text that contains {separator!r} in quotes.")
        else:
            padded = cells + [""] * (len(names) - len(cells))
            fields = {name: cell.strip() for name, cell in zip(names, padded, strict=False) if name}
            yield Row(where, fields, repeated=repeated)


def _numbered(header: list[str]) -> tuple[list[str], tuple[str, ...]]:
    """The names, with a second `Labels` as `Labels (2)`, and the first spelling of each that repeats."""
    first = {plain(name): name for name in reversed(header)}
    seen = Counter[str]()
    names = []
    for name in header:
        seen[plain(name)] += bool(name)
        names.append(f"{name} ({seen[plain(name)]})" if seen[plain(name)] > 1 else name)
    return names, tuple(first[key] for key, times in seen.items() if times > 1)

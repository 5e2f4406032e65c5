"""Reading xlsx."""

import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from smallfirst.core.errors import SmallfirstError, first_line
from smallfirst.core.progress import log
from smallfirst.data.header_detection import HEADER_WITHIN, Header, HeaderCandidate, chosen, is_header, no_header, width
from smallfirst.data.number_formats import shown
from smallfirst.data.row import Cells, Row, SheetPlace, Wanted, as_text

MAX_WORKBOOK_BYTES = 2**30
_CONTROL_CHARACTER = re.compile(r"_x(00[01][0-9A-F])_")
_CURE = "Open the workbook in a spreadsheet, and save it."


def read_xlsx(path: Path, wanted: Wanted, header: int | None) -> Iterator[Row]:
    """The first sheet that has the wanted columns."""
    try:
        with ExitStack() as opened:
            yield from _read_sheet(path, wanted, header, opened)
    except (SmallfirstError, PermissionError):
        raise
    except Exception as error:  # zip, XML and openpyxl each have many, and raise them at any row
        raise SmallfirstError(f"{path} is not an xlsx workbook ({first_line(error)}). Save it again.") from None


def _sheets(path: Path, opened: ExitStack, values: bool) -> list[Any]:
    import openpyxl

    sheets = list(opened.enter_context(closing(openpyxl.load_workbook(path, read_only=True, data_only=values))))
    for sheet in sheets:
        sheet.reset_dimensions()  # some programs write a size that is too small
    return sheets


def _read_sheet(path: Path, wanted: Wanted, header: int | None, opened: ExitStack) -> Iterator[Row]:
    with zipfile.ZipFile(path) as archive:
        if sum(part.file_size for part in archive.infolist()) > MAX_WORKBOOK_BYTES:
            raise SmallfirstError(f"{path} unpacks to over 1 GiB, and its texts are read whole. Save it as .csv.")
    seen: list[list[str]] = []
    for index, sheet in enumerate(_sheets(path, opened, values=True)):
        top = [[_text(cell) for cell in cells] for cells in islice(sheet.iter_rows(), header or HEADER_WITHIN)]
        lines = list(enumerate(top, 1))[(header or 1) - 1 :]
        seen += [cells for _, cells in lines]
        if candidates := [HeaderCandidate(number, top) for number, cells in lines if is_header(cells, wanted)]:
            place = f"{path}, sheet {sheet.title!r}"
            found = candidates[0] if header else chosen(f"{place}, row", candidates)
            formulas = _Formulas(path, index, opened)
            yield from _rows(place, sheet, found.number, Header(place, found.cells, wanted), formulas)
            return
    if header or any(map(width, seen)):
        raise no_header(str(path), seen, wanted, header)


class _Formulas:
    """openpyxl gives either values or formulas, so the sheet is read a second time once a cell lacks a value."""

    def __init__(self, path: Path, index: int, opened: ExitStack) -> None:
        self._path = path
        self._index = index
        self._opened = opened

    @cached_property
    def _rows(self) -> Iterator[tuple[int, Sequence[Any]]]:
        return enumerate(_sheets(self._path, self._opened, values=False)[self._index].iter_rows(), 1)

    def without_value(self, number: int, cells: Sequence[Any]) -> dict[int, str]:
        """By their place in the row. A formula that gave an empty text has the type "str"."""
        empty = [at for at, cell in enumerate(cells) if cell.value is None and hasattr(cell, "row")]
        if not (empty := [at for at in empty if cells[at].data_type != "str"]):
            return {}
        written = next(row for at, row in self._rows if at == number)
        formulas = {at: written[at].value for at in empty if written[at].data_type == "f"}
        return {at: str(getattr(formula, "text", formula)) for at, formula in formulas.items()}


def _rows(place: str, sheet: Any, skip: int, header: Header, formulas: _Formulas) -> Iterator[Row]:
    part = sheet._worksheet_path  # noqa: SLF001
    warned = False
    for number, cells in islice(enumerate(sheet.iter_rows(), 1), skip, None):
        texts = [_text(cell) for cell in cells]
        values = [text if isinstance(cell.value, str) else cell.value for cell, text in zip(cells, texts, strict=True)]
        showing = {
            name: text
            for name, cell in zip(header.names, cells, strict=False)
            if name and cell.value is not None and (text := shown(cell.value, cell.number_format or "General"))
        }
        unsaved = formulas.without_value(number, cells)
        needed = next((header.names[at] for at in header.inputs if at in unsaved), None)
        problem = needed and f"{needed!r} is a formula without a saved value. {_CURE}"
        written = Cells(header.cells, header.names, texts, values, showing, SheetPlace(part, skip, number))
        row = header.row(f"{place}, row {number}", written, problem)
        for at, formula in unsaved.items():
            texts[at] = values[at] = formula
        if unsaved and not needed and not warned:
            warned = True
            log.warning(f"{row.where}: a formula has no saved value, so only the formula can be passed on. {_CURE}")
        yield row


def _text(cell: Any) -> str:
    """The whole value, with the zeros of 007 and 3.00."""
    value = cell.value
    if isinstance(value, str):
        return _CONTROL_CHARACTER.sub(lambda found: chr(int(found[1], 16)), value)
    if isinstance(value, int | float) and not isinstance(value, bool):
        zeros = re.fullmatch(r"(0+)(?:\.(0+))?", cell.number_format or "")
        decimals = len(zeros[2] or "") if zeros else 0
        if zeros and round(value, decimals) == value:
            return f"{value:0{len(zeros[0])}.{decimals}f}"
        return f"{value:.15g}" if isinstance(value, float) else str(value)
    return as_text(value)

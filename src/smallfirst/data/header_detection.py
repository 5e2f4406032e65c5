"""Which row of a table is its header, and the rows below it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from smallfirst.core.errors import SmallfirstError
from smallfirst.data.row import Cells, Row, Wanted, listed, plain

HEADER_WITHIN = 50  # lines
TITLE_LINES = 3
ROWS_OF_EVIDENCE = 3


@dataclass(frozen=True)
class HeaderCandidate:
    """A line that names the wanted columns, with the cells of the lines around it when they are split like it."""

    number: int
    lines: Sequence[list[str]]
    separator: str | None = None  # None in a workbook

    @property
    def cells(self) -> list[str]:
        return self.lines[self.number - 1]

    @property
    def fits(self) -> list[bool]:
        """For each row below, whether it has as many cells."""
        below = [cells for cells in self.lines[self.number :] if width(cells)]
        return [not self.separator or len(cells) == len(self.cells) for cells in below]


def width(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def is_header(cells: list[str], wanted: Wanted) -> bool:
    names = {plain(cell) for cell in cells}
    return any(all(plain(column) in names for column in columns) for columns in wanted)


def chosen(place: str, candidates: Sequence[HeaderCandidate]) -> HeaderCandidate:
    """The first, unless that is plainly a title. `place` ends in "line" or "row".

    A title can be a wanted column's name, with a wider header close below. But so can a text in a single column.
    """
    first = max((one for one in candidates if one.number == candidates[0].number), key=lambda one: width(one.cells))
    near = (one for one in candidates if one.number <= first.number + TITLE_LINES)
    wider = max(near, key=lambda one: width(one.cells))
    if wider.number > first.number and 2 * sum(wider.fits) >= len(wider.fits):
        if not (wider.fits and (_is_set_apart(wider, first.number) or _is_regular(wider))):
            raise _ambiguous(place, first.number, wider.number)
        return wider
    above = first.lines[: first.number - 1]
    # The file's own header may lack the column, and a cell of its data have that word.
    is_one_more_row = width(first.cells) > 1 and all(width(cells) == width(first.cells) for cells in above)
    is_prose = 2 * sum(first.fits) < len(first.fits) and width(first.cells) > 1 and all(map(width, above))
    if above and (is_one_more_row or is_prose):
        raise _ambiguous(place, 1, first.number)
    return first


def _is_set_apart(header: HeaderCandidate, title: int) -> bool:
    return not all(map(width, header.lines[title : header.number - 1]))


def _is_regular(header: HeaderCandidate) -> bool:
    """Sentences have a space after their commas, and one comma each only by chance."""
    is_spaced = any(cell.startswith(" ") for cell in header.cells)
    evidence = len(header.fits) >= ROWS_OF_EVIDENCE and 10 * sum(header.fits) >= 9 * len(header.fits)
    return not header.separator or (evidence and not is_spaced)


def _ambiguous(place: str, first: int, second: int) -> SmallfirstError:
    file, _, unit = place.rpartition(", ")
    return SmallfirstError(
        f"{file}: the header could be {unit} {first} or {unit} {second}. Tell answer or run with --header {first} or "
        f"--header {second}. For other commands, put an empty {unit} below a title, and quotes around a text."
    )


def no_header(file: str, lines: list[list[str]], wanted: Wanted, number: int | None) -> SmallfirstError:
    first = next((cells for cells in lines if width(cells)), [])
    likely = next((cells for cells in lines if width(cells) > 1), first)
    names = {plain(cell) for cell in likely}
    missing = next(column for column in wanted[0] if plain(column) not in names)
    where = f"the line that --header {number} names" if number else f"a header within the first {HEADER_WITHIN} lines"
    return SmallfirstError(
        f"{file}: there is no column {missing!r} in {where}. "
        f"{listed(cell.strip() for cell in likely if cell.strip())} "
        "Rename a column, or name yours with --template '{column}' and --reference."
    )


class Header:
    def __init__(self, file: str, cells: list[str], wanted: Wanted) -> None:
        self.cells = cells
        self.names, self._repeated = _numbered([cell.strip() for cell in cells])
        self._wanted = set(map(plain, chain(*wanted)))
        self._plain_names = [plain(cell) for cell in cells if cell.strip()]
        if twice := next((name for name in self._repeated if plain(name) in {"id", *self._wanted}), None):
            raise SmallfirstError(f"{file}: two columns are named {plain(twice)!r}. Rename one.")

    @cached_property
    def inputs(self) -> list[int]:
        """The places of the wanted columns."""
        return [at for at, name in enumerate(self.names) if plain(name) in self._wanted]

    def row(self, where: str, cells: Cells, problem: str | None = None) -> Row:
        texts = cells.texts
        padded = texts + [""] * (len(self.names) - len(texts))
        fields = {name: _tidy(text) for name, text in zip(self.names, padded, strict=False) if name}
        # Where two files were joined, the header comes again. In a single column, that may as well be a text.
        is_header_again = len(texts) > 1 and [plain(text) for text in texts if 0 < len(text) < 200] == self._plain_names
        is_filler = not problem and (is_header_again or not width(texts))
        return Row(where, fields, problem, self._repeated, cells, is_filler)


def _tidy(text: str) -> str:
    """So that a file from Windows gives the same prompts."""
    return text.replace("\r\n", "\n").replace("\r", "\n").strip() if "\r" in text else text.strip()


def _numbered(header: list[str]) -> tuple[list[str], tuple[str, ...]]:
    """The names, with a second `Labels` as `Labels (2)`, and the first spelling of each that repeats."""
    first = {plain(name): name for name in reversed(header)}
    seen = Counter[str]()
    names = []
    for name in header:
        seen[plain(name)] += bool(name)
        names.append(f"{name} ({seen[plain(name)]})" if seen[plain(name)] > 1 else name)
    return names, tuple(first[key] for key, times in seen.items() if times > 1)

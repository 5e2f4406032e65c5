"""pandas, Polars and other data frames, through narwhals."""

import importlib.util
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from smallfirst.core.errors import SmallfirstError, first_line

Records = Sequence[Mapping[str, Any]]


def _frame(data: Any) -> Any:
    """None for anything else."""
    if not hasattr(data, "columns") and not hasattr(data, "collect_schema"):
        return None
    import narwhals.stable.v2 as nw

    try:
        frame = nw.from_native(data, pass_through=True)
    except nw.exceptions.NarwhalsError as error:
        raise SmallfirstError(f"Cannot read the frame: {first_line(error)}. Give each column its own name.") from None
    return frame.collect() if isinstance(frame, nw.LazyFrame) else frame if isinstance(frame, nw.DataFrame) else None


def is_frame(data: Any) -> bool:
    return _frame(data) is not None


def items_of(data: Any) -> Iterable[Any]:
    """Iterating over a data frame would give its columns."""
    frame = _frame(data)
    items: Iterable[Any] = data if frame is None else frame.iter_rows(named=True)
    return items


def arrow_of(data: Any) -> Any:
    """A frame as an Arrow table, or None if a column mixes types."""
    import pyarrow as pa

    try:
        return _frame(data).to_arrow()
    except (pa.ArrowException, OverflowError):
        return None


def free_name(name: str, taken: Collection[Any]) -> str:
    """For a column of ours beside the user's, which keep their names."""
    folded = {str(other).casefold() for other in taken}
    while name.casefold() in folded:
        name = f"smallfirst_{name}"
    return name


def with_columns(data: Any, added: Mapping[str, Sequence[Any]]) -> Any:
    """A frame of the same kind, and for pandas with the same index."""
    import narwhals.stable.v2 as nw

    frame = _frame(data)
    backend = frame.implementation
    for name, values in added.items():
        kinds = {type(value) for value in values if value is not None}
        cells = (
            [v if v is None else float(v) if kinds == {int, float} else str(v) for v in values]
            if len(kinds) > 1
            else values
        )
        frame = frame.with_columns(nw.new_series(free_name(name, frame.columns), cells, backend=backend))
    return frame.to_native()


def first_rows(data: Any, rows: int) -> Any:
    return _frame(data).head(rows).to_native()


def frame_of(records: Records, backend: str | None) -> Any:
    import narwhals.stable.v2 as nw

    wanted = [backend] if backend else ["pandas", "polars"]
    installed = [name for name in wanted if importlib.util.find_spec(name)]
    if not installed:
        raise SmallfirstError(f"A frame needs {' or '.join(wanted)}. Run: pip install {wanted[0]}")
    names = dict.fromkeys(name for record in records for name in record)
    columns = {name: [record.get(name) for record in records] for name in names}
    return nw.from_dict(columns, backend=installed[0]).to_native()

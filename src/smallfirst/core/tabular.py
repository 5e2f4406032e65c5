"""Results as frames, and as tables in a notebook."""

from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any

from smallfirst.core.dataframes import frame_of
from smallfirst.core.errors import unknown

Tables = dict[str, Callable[[], Iterable[Mapping[str, Any]]]]  # by name; each is made when it is wanted

SHOWN_ROWS = 30


class Tabular:
    def _tables(self) -> Tables:
        raise NotImplementedError

    def _caption(self) -> str:
        return ""

    def to_frame(self, table: str | None = None, backend: str | None = None) -> Any:
        """The main table, or the one of that name. `backend` is "pandas" or "polars": by default, the one you have."""
        tables = self._tables()
        if table is not None and table not in tables:
            raise unknown("table", table, tables)
        return frame_of(list(tables[table or next(iter(tables))]()), backend)

    def _repr_html_(self) -> str:
        from html import escape

        from tabulate import tabulate

        parts = [f"<p>{escape(self._caption())}</p>"]
        for name, make in self._tables().items():
            if rows := list(islice(make(), SHOWN_ROWS + 1)):
                cut = f" (the first {SHOWN_ROWS} rows)" if len(rows) > SHOWN_ROWS else ""
                cells = [{key: _cell(value) for key, value in row.items()} for row in rows[:SHOWN_ROWS]]
                parts += [f"<p><b>{name}</b>{cut}</p>", tabulate(cells, "keys", "html", disable_numparse=True)]
        return "".join(parts)


def _cell(value: Any) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)[:200]

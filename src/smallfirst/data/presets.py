"""How a data set is prompted and scored. The presets are data, in presets.toml."""

import json
import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import resources

import numpy as np

from smallfirst.core.errors import unknown
from smallfirst.core.files import Stored
from smallfirst.data.row import MISSING, Row, as_text, is_blank, listed
from smallfirst.data.template import fields_of, fill

UNLABELLED = "-1"  # how hub data sets mark a withheld answer


class Preset(Stored):
    """Flags override a preset's fields."""

    template: str | None = None
    cut_last_word: str | None = None
    reference: str | None = None
    labels: dict[str, str] = {}  # from the reference column's values to answers, which may name columns
    metric: str | None = None
    shots: int = 0
    max_new_tokens: int | None = None
    id_prefix: str | None = None  # picks one language from a data set that mixes them
    hub: str | None = None

    @property
    def fixed_labels(self) -> list[str]:
        return [] if any(map(fields_of, self.labels.values())) else list(dict.fromkeys(self.labels.values()))

    def includes(self, row: Row) -> bool:
        return not self.id_prefix or is_blank(row.get("id")) or as_text(row.get("id")).startswith(self.id_prefix)

    def references(self, row: Row) -> tuple[str, ...]:
        if self.reference:
            value = row.require(self.reference, "Name the answers' column with --reference.")
        elif "reference" not in row.names and "references" not in row.names:
            return ()
        else:
            value = row.get("references") if row.get("reference") is MISSING else row.get("reference")
        if isinstance(value, Mapping) and self.metric != "json":
            name = self.reference or "reference"
            raise row.error(
                f"{name!r} holds fields. {listed(value)} Name one, as in --reference {name}.FIELD, "
                "or compare them all with --metric json."
            )
        values = [value] if self.metric == "json" and not isinstance(value, list | np.ndarray) else _several(value)
        texts = [as_text(item) for item in values if not is_blank(item)]
        if self.labels:
            texts = [self._answer(row, text) for text in texts if text != UNLABELLED]
        return tuple(texts)

    def _answer(self, row: Row, label: str) -> str:
        if label.casefold() not in self.labels:
            raise row.error(f"{self.reference!r} is {label!r}. This task takes {', '.join(self.labels)}.")
        return fill(self.labels[label.casefold()], row)


def _several(value: object) -> list[object]:
    """A list, also as a data frame or a table's cell holds one."""
    if isinstance(value, str) and re.fullmatch(r'\[\s*".*"\s*\]', value, re.DOTALL):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    return list(value) if isinstance(value, list | tuple | np.ndarray) else [value]


@cache
def presets() -> dict[str, Preset]:
    content = tomllib.loads(resources.files(__package__).joinpath("presets.toml").read_text(encoding="utf-8"))
    return {name: Preset(**fields) for name, fields in content.items()}


def preset(name: str) -> Preset:
    key = name.casefold().replace("_", "-")
    if key not in presets():
        raise unknown("task", name, presets())
    return presets()[key]

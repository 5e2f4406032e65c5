"""A user's own rule: `package.module:Class`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from smallfirst.core.arrays import Floats
from smallfirst.core.errors import SmallfirstError, first_line, unknown
from smallfirst.core.lazy_imports import import_named
from smallfirst.core.output_table import Outputs
from smallfirst.rules.rule import LearningRows, Rule
from smallfirst.rules.signals import SIGNALS

FREE = [name for name, signal in SIGNALS.items() if not signal.paid_call]

OFFSETS = "smallfirst.offsets"  # no attribute of the user's has this name


class CustomRule(Rule):
    """Wraps a class with `score(outputs)`, and optionally `fit(outputs, small_quality, large_quality)` and `needs`."""

    def __init__(self, path: str) -> None:
        self.name = path
        kind = import_named(path)
        if not isinstance(kind, type) or not hasattr(kind, "score"):
            raise SmallfirstError(f"{path} is not a rule. A rule is a class with a method score(outputs).")
        with self._calling("__init__()"):
            self.inner: Any = kind()
        self.needs = tuple(getattr(self.inner, "needs", Rule.needs))
        for name in set(self.needs) - set(FREE):
            raise unknown(f"field in {path}.needs:", name, FREE)
        self.learns = hasattr(self.inner, "fit")

    @contextmanager
    def _calling(self, method: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise SmallfirstError(
                f"The rule {self.name} failed in {method}: {type(error).__name__}: {first_line(error)}. Mend it."
            ) from error

    def fit(self, learning: LearningRows) -> None:
        with self._calling("fit(outputs, small_quality, large_quality)"):
            self.inner.fit(list(learning.outputs), learning.small.copy(), learning.large.copy())

    def score(self, outputs: Outputs) -> Floats:
        with self._calling("score(outputs), which returns one number for each output"):
            return np.asarray(self.inner.score(list(outputs)), dtype=np.float64).reshape(len(outputs))

    def state(self) -> dict[str, Any]:
        return dict(vars(self.inner)) | ({OFFSETS: self.offsets} if self.offsets else {})

    def restore(self, state: dict[str, Any]) -> None:
        self.offsets = state.pop(OFFSETS, None)
        vars(self.inner).update(state)


class Unloaded(Rule):
    """A user's rule, by its name alone."""

    def __init__(self, name: str) -> None:
        self.name = name

    def restore(self, state: dict[str, Any]) -> None:
        self.offsets = state.get(OFFSETS)

    def score(self, outputs: Outputs) -> Floats:
        raise SmallfirstError(f"The rule {self.name} is not loaded.")

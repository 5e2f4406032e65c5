"""A user's own metric: `package.module:function`."""

import math
from collections.abc import Sequence

from smallfirst.core.errors import SmallfirstError, first_line
from smallfirst.core.lazy_imports import import_named
from smallfirst.metrics.metric import Metric, References


class CustomMetric(Metric):
    """Calls `function(text, references)`. Its range is 0 to 1, or its attribute `range = (worst, best)`."""

    rewards_equality = False  # the function may judge by something else, such as whether code runs

    def __init__(self, path: str) -> None:
        self.path = path
        self.function = import_named(path)
        try:
            self.worst, self.best = map(float, getattr(self.function, "range", (0, 1)))
        except (TypeError, ValueError):
            self.worst = self.best
        if self.worst == self.best or not math.isfinite(self.best - self.worst):
            raise SmallfirstError(f"The range of {path} is not two different numbers. Set it to (worst, best).")

    def score(self, texts: Sequence[str], references: Sequence[References]) -> list[float]:
        return [self._one(text, list(several)) for text, several in zip(texts, references, strict=True)]

    def _one(self, text: str, references: list[str]) -> float:
        try:
            value = float(self.function(text, references))
        except Exception as error:
            raise SmallfirstError(
                f"The metric {self.path} failed on {text!r:.80}: {first_line(error)}. It is called as "
                "function(text, references) and returns a number. Mend it and repeat the command."
            ) from error
        if not min(self.worst, self.best) <= value <= max(self.worst, self.best):
            raise SmallfirstError(
                f"The metric {self.path} gave {value} for {text!r:.80}, outside its range of {self.worst:g} to "
                f"{self.best:g}. Mend it, or declare its range as function.range = (worst, best)."
            )
        return value

"""What a student says of some texts."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from smallfirst.core.arrays import Floats, Ints, Mask

DECIMALS = 6  # far above float64's rounding, which differs from one size of batch to another


def best_and_margin(scores: Floats) -> tuple[Ints, Floats]:
    """The best label, and its lead over the next class. The last class is the rare answers, and is never chosen."""
    rounded = np.round(scores.astype(np.float64), DECIMALS)
    rows = np.arange(len(rounded))
    best = rounded[:, :-1].argmax(axis=1)
    top = rounded[rows, best]
    rounded[rows, best] = -np.inf
    return best, top - rounded.max(axis=1)


@dataclass(frozen=True)
class Predictions:
    labels: list[str]  # the likeliest answer among those that the student can give
    margin: Floats  # its lead over the next answer, mostly from 0 to 1: the score to defer by
    probability: Floats  # that it is the answer learned from; rises with the margin
    familiarity: Floats
    rare: Mask  # an answer that is too rare to learn is likelier still
    novel: Mask  # the text is unlike those that the student learned from
    overlong: Mask  # only the two ends of the text were read
    tokens: Ints

    # Of an answer that was filled field by field:
    field_shares: list[list[float]] | None = None  # each one's share of the doubt
    copied: list[list[str]] | None = None  # the parts of the text that it holds

    def replaced(self, rows: Ints, others: "Predictions") -> "Predictions":
        """With the labels of `others` in these rows."""
        labels = np.array(self.labels, dtype=object)
        labels[rows] = others.labels
        arrays = {name: value.copy() for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        for name, array in arrays.items():
            array[rows] = getattr(others, name)
        return Predictions(labels.tolist(), **arrays)  # type: ignore[arg-type]

    def take(self, rows: Ints) -> "Predictions":
        columns: dict[str, Any] = {
            name: value[rows] if isinstance(value, np.ndarray) else [value[row] for row in rows]
            for name, value in vars(self).items()
            if value is not None
        }
        return Predictions(**columns)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def must_defer(self) -> Mask:
        """Whatever the threshold."""
        return self.rare | self.novel

    @property
    def chance(self) -> Floats:
        """Nothing for an answer that is never given."""
        return np.where(self.must_defer, 0.0, self.probability)

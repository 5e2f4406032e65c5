"""Rows of different lengths in one flat array."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from smallfirst.core.arrays import Floats, Ints


@dataclass(frozen=True)
class Ragged:
    """A row's results never depend on the other rows, so a replay equals a live run."""

    values: Floats
    lengths: Ints

    @cached_property
    def starts(self) -> Ints:
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def rows(self) -> Ints:
        """The row of each value."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @cached_property
    def positions(self) -> Ints:
        """The place of each value in its row."""
        return np.arange(len(self.values)) - self.starts[self.rows]

    @cached_property
    def lowest(self) -> float:
        return float(self.values.min(initial=np.inf))

    @cached_property
    def sorted(self) -> "Ragged":
        # Rows of one length sort as a matrix, which is many times faster than sorting by row and value.
        values = self.values.copy()
        for length in np.unique(self.lengths[self.lengths > 1]).tolist():
            places = self.starts[self.lengths == length, None] + np.arange(length)
            values[places] = np.sort(values[places], axis=1)
        return self.like(values)

    def take(self, rows: Ints) -> "Ragged":
        """Some rows, which stay sorted if these were."""
        lengths = self.lengths[rows]
        if np.ptp(self.lengths) == 0:
            values = self.values.reshape(len(self.lengths), self.lengths[0])[rows].ravel()
        else:
            shifts = np.repeat(self.starts[rows] - lengths.cumsum() + lengths, lengths)
            values = self.values[shifts + np.arange(len(shifts))]
        taken = Ragged(values, lengths)
        if "sorted" in vars(self):
            vars(taken)["sorted"] = self.sorted.take(rows)
        return taken

    def like(self, values: Floats) -> "Ragged":
        return Ragged(values, self.lengths)

    def sum(self) -> Floats:
        return np.asarray(np.bincount(self.rows, self.values, len(self.lengths)), dtype=np.float64)

    def mean(self) -> Floats:
        return self.sum() / self.lengths

    def quantiles(self, levels: Sequence[float]) -> Floats:
        """A column for each level, interpolated linearly as NumPy does."""
        place = np.outer(self.lengths - 1, levels)
        below = np.floor(place).astype(np.int64)
        low = self.sorted.values[self.starts[:, None] + below]
        high = self.sorted.values[self.starts[:, None] + np.ceil(place).astype(np.int64)]
        return np.asarray(low + (high - low) * (place - below))

    def padded(self, width: int) -> Floats:
        """The first `width` values of each row, followed by zeros."""
        matrix = np.zeros((len(self.lengths), width))
        kept = self.positions < width
        matrix[self.rows[kept], self.positions[kept]] = self.values[kept]
        return matrix

"""Encoder states on disk, so that the encoder runs once and memory does not grow with the data."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO

import numpy as np
import torch
from torch import Tensor

from smallfirst.core.arrays import Ints
from smallfirst.proxies.proxy_head import batched


class StateCache:
    """Under mean pooling, only each example's mean is kept."""

    def __init__(self, file: IO[bytes], size: int, pooled: bool) -> None:
        self._file = file
        self._pooled = pooled
        self._offsets = np.zeros(size, dtype=np.int64)
        self.lengths = np.zeros(size, dtype=np.int64)  # 0 where an example has no states
        self.width = 0

    def put(self, row: int, states: Tensor) -> None:
        self._offsets[row] = self._file.seek(0, 2)
        self.lengths[row], self.width = states.shape
        self._file.write((states.mean(0) if self._pooled else states).numpy().tobytes())

    def get(self, row: int) -> Tensor:
        states = np.empty((1 if self._pooled else self.lengths[row], self.width), dtype=np.float32)
        self._file.seek(self._offsets[row])
        self._file.readinto(states)  # type: ignore[attr-defined]
        return torch.from_numpy(states)

    def batch(self, rows: Ints | Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        return batched([self.get(int(row)) for row in rows], self.lengths[rows].tolist())

    def moments(self, rows: Ints) -> tuple[Tensor, Tensor]:
        """The mean and deviation of the mean states, and in the last place those of the log length."""
        sums = torch.zeros(2, self.width + 1, dtype=torch.float64)
        for row in rows.tolist():
            values = torch.cat([self.get(row).mean(0), torch.tensor([np.log(self.lengths[row])])])
            sums += torch.stack([values, values**2])
        mean, square = sums / len(rows)
        deviation = (square - mean**2).clamp(min=0).sqrt()
        return mean.float(), deviation.where(deviation > 1e-5, 1).float()


@contextmanager
def state_cache(size: int, pooled: bool) -> Iterator[StateCache]:
    with tempfile.TemporaryFile() as file:
        yield StateCache(file, size, pooled)

"""What post-hoc-transformer reads, and its shape."""

from collections.abc import Iterator

import numpy as np

from smallfirst.core.arrays import Floats, Ints, Mask
from smallfirst.core.output_table import Outputs

WIDTH = 16
HEADS = 2
INPUTS = 6
MAX_TOKENS = 256
NORM_EPSILON = 1e-5


class Sequences:
    """A few numbers for each of the first tokens of each output."""

    def __init__(self, outputs: Outputs) -> None:
        logprobs = outputs.ragged("logprobs")
        values, place, length = logprobs.values, logprobs.positions, logprobs.lengths[logprobs.rows]
        columns = [np.exp(values), np.log1p(-values), place == 0, place == length - 1, place / length]
        self.tokens = np.column_stack([*columns, np.log(length) / 3]) * 2 - 1
        self.starts, self.lengths = logprobs.starts, np.minimum(logprobs.lengths, MAX_TOKENS)

    def batches(self, rows: Ints, size: int) -> Iterator[tuple[Ints, Floats, Mask]]:
        """Rows of similar length, their padded tokens, and which of those are real."""
        rows = rows[np.argsort(self.lengths[rows], kind="stable")]
        for first in range(0, len(rows), size):
            batch = rows[first : first + size]
            places = np.arange(self.lengths[batch].max())
            real = places < self.lengths[batch, None]
            yield batch, self.tokens[self.starts[batch, None] + places * real], real

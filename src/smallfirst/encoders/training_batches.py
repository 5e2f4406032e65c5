"""Random batches for training."""

import numpy as np

from smallfirst.core.arrays import Ints

BATCHES_SORTED_TOGETHER = 16  # enough to spare most padding, and few enough to leave the batches random


def shuffled_batches(lengths: Ints, batch_rows: int, random: np.random.Generator) -> list[Ints]:
    """Every position once, in batches of similar length."""
    order = random.permutation(len(lengths))
    pool_rows = batch_rows * BATCHES_SORTED_TOGETHER
    batches: list[Ints] = []
    for pool in np.split(order, range(pool_rows, len(order), pool_rows)):
        by_length = pool[np.argsort(lengths[pool], kind="stable")]
        batches += np.split(by_length, range(batch_rows, len(pool), batch_rows))
    return [batches[index] for index in random.permutation(len(batches))]

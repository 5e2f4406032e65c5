"""The random order in which `record` asks, which makes a recording that was stopped early a fair sample."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from smallfirst.core.arrays import Floats, Mask
from smallfirst.core.hashing import digests, unit_interval


def places(examples: pa.Table) -> Floats:
    """Where each row's draw stands, in [0, 1). It follows the row and not its input, so each repeat has its own."""
    groups = examples["group"]
    kinds = pc.if_else(groups.is_valid(), "group", "row")
    return unit_interval(digests(kinds.to_pylist(), pc.coalesce(groups, examples["id"]).to_pylist()))


def reached(examples: pa.Table, answered: Mask) -> Mask:
    """The answered rows that stand before the first unanswered one.

    Equal inputs share an output, so a frequent input has one at every place in the order as soon as it has been asked
    once. To count the copies beyond the stop would make it most of the sample.
    """
    keys = np.asarray(examples["key"].combine_chunks().dictionary_encode().indices)
    inputs = len(np.unique(keys[answered]))
    if answered.all() or inputs == answered.sum():
        return answered
    place = places(examples)
    before_stop = place < place[~answered].min()
    # Otherwise the outputs were not made in this order, and the gaps say nothing of where it stopped.
    return before_stop if 2 * len(np.unique(keys[before_stop])) >= inputs else answered

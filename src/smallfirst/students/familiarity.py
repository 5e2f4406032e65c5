"""How like the learned inputs a text is, from 0 to 1.

It is the cosine to the nearest learned input, or without an encoder, the share of the text's n-grams that are known.
A margin cannot tell this: far from all that it learned, a head falls back on the commonest answer, and may be sure.
"""

import numpy as np
from scipy.sparse import csr_array

from smallfirst.core.arrays import Floats, Ints
from smallfirst.students.kernel import blocks
from smallfirst.students.student_features import Features, cosines

NOVEL_SHARE = 0.01  # of inputs like the learned ones
MAX_FLOOR = 0.998  # where all inputs are copies of a few, rounding must not make a copy novel


def known_share(ngrams: csr_array) -> Floats:
    return np.asarray(ngrams.power(2).sum(axis=1))


def out_of_fold_familiarity(features: Features, groups: Ints) -> Floats:
    """Each row's familiarity to a student that learned from the other groups. Groups are numbered from 0."""
    if features.vectors is None:
        assert features.ngrams is not None
        entries = features.ngrams.tocoo()
        group_count = int(groups.max()) + 1
        pairs = np.unique(entries.col.astype(np.int64) * group_count + groups[entries.row])
        in_several_groups = np.bincount(pairs // group_count, minlength=entries.shape[1]) > 1
        return known_share(features.ngrams[:, in_several_groups])
    nearest = np.empty(len(features))
    for block in blocks(len(features)):
        similarities = cosines(features.vectors[block], features.vectors)
        nearest[block] = similarities.max(axis=1, where=groups[block, None] != groups, initial=0)
    return nearest


def novelty_floor(familiarities: Floats) -> float:
    """An input is novel below this."""
    return min(float(np.quantile(familiarities, NOVEL_SHARE, method="lower")), MAX_FLOOR)

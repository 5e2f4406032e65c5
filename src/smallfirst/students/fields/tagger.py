"""Marks the spans of a text that are values, each with its role, such as the field that it fills.

Tag 0 is outside any span. Role r has the tag 2r + 1 on a span's first piece, and 2r + 2 on the others.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from smallfirst.core.arrays import Floats, Ints, Mask
from smallfirst.core.saved_state import Arrays
from smallfirst.encoders.token_windows import batches_by_length
from smallfirst.students.fields.crf import IMPOSSIBLE, best_tags, marginals
from smallfirst.students.fields.document import PieceRange

BATCH_PIECES = 8192
PREFIX = "tagger_"  # of its arrays


@dataclass(frozen=True)
class TaggerInput:
    features: Ints  # for each piece: hashes, or once they are looked up, rows of the weights
    states: Floats | None  # for each piece: the encoder's
    roles: Mask  # that its answer may have


@dataclass(frozen=True)
class Tagging:
    """For each role, its spans with their probabilities, and the most that any other piece has for it."""

    spans: dict[int, list[tuple[PieceRange, float]]]
    rivals: Floats


class PieceBatch:
    """Texts of like length, whose features have been looked up."""

    def __init__(self, inputs: Sequence[TaggerInput], feature_count: int, dtype: type) -> None:
        lengths = np.array([len(one.features) for one in inputs])
        self.real: Mask = np.arange(lengths.max())[:, None] < lengths
        self.rows = np.repeat(np.arange(len(inputs)), lengths)
        self.steps = np.concatenate([np.arange(length) for length in lengths])
        features = np.concatenate([one.features for one in inputs])
        self.used, columns = np.unique(features.ravel(), return_inverse=True)
        starts = np.arange(0, features.size + 1, features.shape[1])
        known: Floats = (features.ravel() < feature_count).astype(dtype)
        self.sparse = csr_array((known, columns, starts), shape=(len(features), len(self.used)))
        self.used = np.minimum(self.used, feature_count - 1)
        states = [one.states for one in inputs if one.states is not None]
        self.states: Floats = np.concatenate(states, dtype=dtype) if states else np.zeros((len(features), 0), dtype)
        allowed = np.stack([np.r_[True, one.roles.repeat(2)] for one in inputs])
        self.barred: Floats = np.where(allowed, 0, IMPOSSIBLE).astype(dtype)

    def padded(self, scores: Floats) -> Floats:
        whole = np.zeros((*self.real.shape, scores.shape[1]), dtype=scores.dtype)
        whole[self.steps, self.rows] = scores
        whole += self.barred
        whole[0, :, 2::2] = IMPOSSIBLE
        return whole


def barred_moves(tags: int) -> Floats:
    """A span goes on only from its own pieces."""
    before, after = np.indices((tags, tags))
    goes_on = (after > 0) & (after % 2 == 0)
    return np.where(goes_on & (before != after) & (before != after - 1), IMPOSSIBLE, 0).astype(np.float32)


@dataclass(frozen=True)
class Tagger:
    hashes: Ints  # sorted
    feature_weights: Floats
    state_weights: Floats
    transitions: Floats

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        return cls(*(arrays[PREFIX + field.name] for field in fields(cls)))

    def arrays(self) -> Arrays:
        return {PREFIX + name: np.ascontiguousarray(array) for name, array in vars(self).items()}

    def tag(self, inputs: Sequence[TaggerInput]) -> list[Tagging]:
        """Their features have been looked up. Sums are in float64, so that a batch cannot move a rounded chance."""
        roles = len(self.transitions) // 2
        taggings = [Tagging({}, np.zeros(roles))] * len(inputs)
        lengths = np.array([len(one.features) for one in inputs])
        written = np.flatnonzero(lengths)
        moves = (self.transitions + barred_moves(len(self.transitions))).astype(np.float64)
        for places in batches_by_length(lengths[written], BATCH_PIECES):
            rows = written[places].tolist()
            batch = PieceBatch([inputs[row] for row in rows], len(self.hashes), np.float64)
            scores = batch.padded(batch.sparse @ self.feature_weights[batch.used] + batch.states @ self.state_weights)
            # Each request can have only some of the roles, and the search takes the square of their number.
            tags = np.flatnonzero((batch.barred == 0).any(axis=0))
            scores, among = scores[:, :, tags], moves[np.ix_(tags, tags)]
            chances = np.zeros((*batch.real.shape, len(moves)))
            chances[:, :, tags] = marginals(scores, among, batch.real)[0]
            best = tags[best_tags(scores, among, batch.real)]
            for at, row in enumerate(rows):
                taggings[row] = _tagging(best[: lengths[row], at], chances[: lengths[row], at])
        return taggings


def looked_up(features: Ints, hashes: Ints) -> Ints:
    """A feature that is unknown gets the number after the last."""
    places = np.searchsorted(hashes, features)
    return np.where(hashes[np.minimum(places, len(hashes) - 1)] == features, places, len(hashes)).astype(np.int32)


def _tagging(tags: Ints, chances: Floats) -> Tagging:
    own = chances[np.arange(len(tags)), tags]
    by_role = chances[:, 1::2] + chances[:, 2::2]
    spans = defaultdict[int, list[tuple[PieceRange, float]]](list)
    for start in np.flatnonzero(tags % 2).tolist():
        role, stop = int(tags[start]) // 2, start + 1
        while stop < len(tags) and tags[stop] == tags[start] + 1:
            stop += 1
        spans[role].append(((start, stop), float(own[start:stop].min())))
        by_role[start:stop, role] = 0
    return Tagging(dict(spans), by_role.max(axis=0))

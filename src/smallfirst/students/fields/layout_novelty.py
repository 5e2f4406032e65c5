"""Whether a text is laid out like those that were learned. On a new layout, a tagger is sure and wrong.

A layout is the runs of three pieces, with numbers and uncommon words, such as names, blanked out.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from smallfirst.core.arrays import Floats, Ints
from smallfirst.students.fields.document import Document
from smallfirst.students.fields.piece_features import mixed, piece_codes

COMMON_SHARE = 0.015  # of the texts, that have a word which is part of a layout
MIN_TEXTS = 3


def _words(document: Document) -> Ints:
    is_number = np.array([piece.isdigit() for piece in document.pieces], dtype=bool)
    return np.where(is_number, 1, piece_codes(document)[:, 0]).astype(np.uint64)


def _runs(words: Ints, common: Ints) -> Ints:
    kept = np.r_[np.uint64(2), words * np.isin(words, common), np.uint64(2), np.uint64(2)]
    return np.unique(mixed(kept[:-2], kept[1:-1], kept[2:]))


@dataclass(frozen=True)
class KnownLayouts:
    words: Ints
    runs: Ints

    @classmethod
    def fit(cls, documents: Sequence[Document]) -> tuple["KnownLayouts", Floats]:
        """With each text's known share, had it been left out."""
        words = list(map(_words, documents))
        distinct, texts = np.unique(np.concatenate([np.unique(own) for own in words]), return_counts=True)
        common = distinct[texts >= max(MIN_TEXTS, COMMON_SHARE * len(documents))]
        runs = [_runs(own, common) for own in words]
        distinct, texts = np.unique(np.concatenate(runs), return_counts=True)
        return cls(common, distinct), np.array([np.mean(texts[np.searchsorted(distinct, own)] > 1) for own in runs])

    def known_share(self, document: Document) -> float:
        runs = _runs(_words(document), self.words)
        return float(np.mean(self.runs[np.searchsorted(self.runs, runs).clip(max=len(self.runs) - 1)] == runs))

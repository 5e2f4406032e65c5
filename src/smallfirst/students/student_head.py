"""A student's fitted head: from features to a score for each class."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from smallfirst.core.arrays import Floats
from smallfirst.core.saved_state import Arrays
from smallfirst.students.familiarity import known_share
from smallfirst.students.kernel import CONSTANT, Kernel
from smallfirst.students.student_features import Features, cosines

HEAD_ROWS = 128  # compared with every learned row at once


@dataclass(frozen=True)
class StudentHead:
    """The kernel's linear parts are folded into plain weights, so only the sentence vectors are kept row by row."""

    kernel: Kernel
    intercepts: Floats
    vectors: Floats | None
    vector_weights: Floats | None
    ngram_weights: Floats | None

    @classmethod
    def from_weights(cls, kernel: Kernel, learned: Features, weights: Floats) -> Self:
        arrays: Arrays = {"intercepts": CONSTANT * weights.sum(axis=0, dtype=np.float64)}
        if learned.vectors is not None:
            arrays |= {"vectors": learned.vectors, "vector_weights": weights}
        if kernel.ngram_share and learned.ngrams is not None:
            arrays["ngram_weights"] = kernel.ngram_share * (learned.ngrams.T @ weights)
        return cls.from_arrays(kernel, arrays)

    @classmethod
    def from_arrays(cls, kernel: Kernel, arrays: Arrays) -> Self:
        has_vectors = "vectors" in arrays
        return cls(
            kernel=kernel,
            intercepts=arrays["intercepts"],
            vectors=arrays["vectors"].astype(np.float32) if has_vectors else None,
            # Summed in float32, a score would depend on the size of its batch in the sixth decimal.
            vector_weights=arrays["vector_weights"].astype(np.float64) if has_vectors else None,
            ngram_weights=arrays.get("ngram_weights"),
        )

    def arrays(self) -> Arrays:
        """In the smallest types that lose nothing."""
        arrays: Arrays = {"intercepts": self.intercepts}
        if self.vectors is not None and self.vector_weights is not None:
            arrays["vectors"] = self.vectors.astype(np.int16)
            arrays["vector_weights"] = self.vector_weights.astype(np.float32)
        if self.ngram_weights is not None:
            arrays["ngram_weights"] = self.ngram_weights
        return arrays

    def scores_and_familiarity(self, features: Features) -> tuple[Floats, Floats]:
        if len(features) > HEAD_ROWS:
            blocks = np.split(np.arange(len(features)), range(HEAD_ROWS, len(features), HEAD_ROWS))
            of_blocks, familiarity = zip(
                *(self.scores_and_familiarity(features.take(rows)) for rows in blocks), strict=True
            )
            return np.concatenate(of_blocks), np.concatenate(familiarity)
        scores = np.tile(self.intercepts, (len(features), 1))
        if self.ngram_weights is not None and features.ngrams is not None:
            scores += features.ngrams @ self.ngram_weights
        if self.vectors is None or self.vector_weights is None or features.vectors is None:
            return scores, known_share(features.ngrams)
        similarities = cosines(features.vectors, self.vectors)
        scores += self.kernel.of_cosines(similarities) @ self.vector_weights
        return scores, similarities.max(axis=1, initial=0)

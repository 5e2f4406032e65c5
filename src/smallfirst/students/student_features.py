"""What a student reads of a text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from smallfirst.core.arrays import Floats, Ints, Mask
from smallfirst.encoders.ngrams import Ngrams
from smallfirst.encoders.sentence_encoder import SentenceEncoder

# Vectors are scaled to this length and rounded. Their dot products are then whole numbers below 2**24, which float32
# adds exactly in any order, so the size of a batch cannot move a score across a threshold.
GRID = 2048


@dataclass(frozen=True)
class Features:
    vectors: Floats | None  # on the grid
    ngrams: csr_array | None
    tokens: Ints
    overlong: Mask

    def __len__(self) -> int:
        return len(self.tokens)

    def take(self, rows: Ints) -> "Features":
        return Features(
            vectors=None if self.vectors is None else self.vectors[rows],
            ngrams=None if self.ngrams is None else self.ngrams[rows],
            tokens=self.tokens[rows],
            overlong=self.overlong[rows],
        )


def read_features(
    texts: Sequence[str],
    encoder: SentenceEncoder | None,
    ngrams: Ngrams | None,
    advance: Callable[[int], None] | None = None,
) -> Features:
    """Tokens and the window are the encoder's, where there is one."""
    counted = ngrams.encode(texts) if ngrams else None
    if encoder is None:
        assert counted is not None
        return Features(None, counted.features, counted.words, counted.overlong)
    encoded = encoder.encode(texts, advance)
    vectors = np.rint(encoded.vectors * GRID)
    return Features(vectors, counted.features if counted else None, encoded.tokens, encoded.overlong)


def cosines(first: Floats, second: Floats) -> Floats:
    """Between every pair of vectors on the grid."""
    products = first @ second.T
    products /= GRID**2
    return products

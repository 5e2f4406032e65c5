"""How alike two inputs are: a Gaussian kernel on sentence vectors, plus a linear one on n-grams, plus a constant."""

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array

from smallfirst.core.arrays import Floats
from smallfirst.core.files import Stored
from smallfirst.students.student_features import GRID, Features, cosines

CONSTANT = 0.25  # gives the head an intercept
TYPICAL_DECAY = 2.0  # of the log kernel, between two inputs drawn at random
MIN_SPREAD = 0.01
BLOCK_ROWS = 1024
DENSE_SHARE = 0.03  # n-grams in more of the rows than this multiply faster as dense columns


class Kernel(Stored):
    sharpness: float = Field(ge=0, allow_inf_nan=False)
    ngram_share: float = Field(ge=0, le=1)

    def of_cosines(self, similarities: Floats) -> Floats:
        """The sentence vectors' part."""
        return np.asarray((1 - self.ngram_share) * np.exp(self.sharpness * (similarities - 1)))

    def matrix(self, features: Features) -> Floats:
        """Between every pair of rows, built in blocks so that memory holds one such matrix only."""
        if self.ngram_share and features.ngrams is not None:
            matrix = _ngram_products(features.ngrams)
            matrix *= self.ngram_share
        else:
            matrix = np.zeros((len(features), len(features)), dtype=np.float32)
        if features.vectors is not None:
            for block in blocks(len(features)):
                matrix[block] += self.of_cosines(cosines(features.vectors[block], features.vectors))
        matrix += CONSTANT
        return matrix


def sharpness_for(features: Features) -> float:
    """Scaled to the inputs' own spread, since some encoders and some tasks put every vector in a narrow cone."""
    if features.vectors is None:
        return 0.0
    centre = features.vectors.mean(axis=0, dtype=np.float64) / GRID
    return TYPICAL_DECAY / max(1 - float(centre @ centre), MIN_SPREAD)


def blocks(rows: int) -> list[slice]:
    return [slice(start, start + BLOCK_ROWS) for start in range(0, rows, BLOCK_ROWS)]


def _ngram_products(ngrams: csr_array) -> Floats:
    rows, columns = ngrams.shape
    common = np.bincount(ngrams.indices, minlength=columns) > DENSE_SHARE * rows
    dense = ngrams[:, common].toarray()
    sparse = ngrams[:, ~common]
    transposed = sparse.T.tocsr()
    products = np.empty((rows, rows), dtype=np.float32)
    for block in blocks(rows):
        products[block] = dense[block] @ dense.T + (sparse[block] @ transposed).toarray()
    return products

"""What a student reads of a text: its sentence vector and its n-grams, or how its slots compare."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from smallfirst.core.arrays import Floats, Ints, Mask
from smallfirst.core.saved_state import Arrays
from smallfirst.encoders.ngrams import WINDOW_CHARACTERS, Ngrams
from smallfirst.encoders.sentence_encoder import Advance, Encoded, SentenceEncoder
from smallfirst.encoders.token_windows import both_ends
from smallfirst.students.pair_features import SLOT_BREAK, comparisons, differences

# Vectors are scaled to this length and rounded. Their dot products are then whole numbers below 2**24, which float32
# adds exactly in any order, so the size of a batch cannot move a score across a threshold.
GRID = 2048

LONG_CHARACTERS = 50_000  # that are read in windows
CHARACTERS_PER_TOKEN = 3  # few enough that a window nearly always fits
COMPARISON_SCALE = 0.4  # so small that the sphere is nearly flat there


@dataclass(frozen=True)
class Features:
    vectors: Floats | None  # on the grid
    ngrams: csr_array | None
    tokens: Ints
    overlong: Mask
    states: Sequence[Floats | None] = ()

    def __len__(self) -> int:
        return len(self.tokens)

    def take(self, rows: Ints) -> "Features":
        return Features(
            vectors=None if self.vectors is None else self.vectors[rows],
            ngrams=None if self.ngrams is None else self.ngrams[rows],
            tokens=self.tokens[rows],
            overlong=self.overlong[rows],
        )


@dataclass(frozen=True)
class FeatureReader:
    """`compared` are the slots that it compares, and `scaling` the centres and the spreads of those comparisons."""

    encoder: SentenceEncoder | None = None
    in_windows: bool = False
    compared: tuple[int, ...] = ()
    ngrams: Ngrams | None = field(default=None, repr=False)
    scaling: Floats | None = field(default=None, repr=False)

    @property
    def characters(self) -> int:
        return LONG_CHARACTERS if self.in_windows else WINDOW_CHARACTERS

    def fitted(
        self, texts: Sequence[str], max_ngrams: int, advance: Advance | None = None, states: bool = False
    ) -> tuple[Self, Features]:
        """With the features of these texts."""
        reader = replace(self, ngrams=Ngrams.fit(list(map(_plain, texts)), max_ngrams, self.characters))
        if not self.compared:
            return reader, reader.read(texts, advance, states)
        compared = reader._comparisons(texts)  # noqa: SLF001
        reader = replace(reader, scaling=np.stack([compared.mean(axis=0), compared.std(axis=0) + 1e-3]))
        return reader, reader._of_pairs(texts, compared)  # noqa: SLF001

    def arrays(self) -> Arrays:
        vocabulary = {"ngram_hashes": self.ngrams.hashes, "ngram_idf": self.ngrams.weights} if self.ngrams else {}
        return vocabulary | ({} if self.scaling is None else {"comparison_scaling": self.scaling})

    def with_arrays(self, arrays: Arrays) -> Self:
        has_ngrams = "ngram_hashes" in arrays
        ngrams = Ngrams(arrays["ngram_hashes"], arrays["ngram_idf"], self.characters) if has_ngrams else None
        return replace(self, ngrams=ngrams, scaling=arrays.get("comparison_scaling"))

    def read(self, texts: Sequence[str], advance: Advance | None = None, states: bool = False) -> Features:
        """Tokens and the window are the encoder's, where there is one."""
        if self.compared:
            return self._of_pairs(texts, self._comparisons(texts))
        texts = list(map(_plain, texts))
        counted = self.ngrams.encode(texts) if self.ngrams else None
        if self.encoder is None:
            assert counted is not None
            return Features(None, counted.features, counted.words, counted.overlong)
        encoded = _in_windows(self.encoder, texts) if self.in_windows else self.encoder.encode(texts, advance, states)
        vectors = np.rint(encoded.vectors * GRID)
        return Features(
            vectors, counted.features if counted else None, encoded.tokens, encoded.overlong, encoded.states
        )

    def _parted(self, text: str) -> tuple[str, str]:
        """The slots that are compared, and the others."""
        slots = dict(enumerate(text.split(SLOT_BREAK)))
        return SLOT_BREAK.join(slots.pop(place, "") for place in self.compared), " ".join(slots.values())

    def _comparisons(self, texts: Sequence[str]) -> Floats:
        assert self.ngrams
        return comparisons([self._parted(text)[0] for text in texts], self.ngrams, self.encoder)

    def _of_pairs(self, texts: Sequence[str], compared: Floats) -> Features:
        """The comparisons stand in for a sentence vector, as a point on the sphere."""
        assert self.ngrams
        assert self.scaling is not None
        standard = ((compared - self.scaling[0]) / self.scaling[1]).clip(-4, 4) / np.sqrt(compared.shape[1])
        points = np.c_[COMPARISON_SCALE * standard, np.ones(len(texts))]
        vectors = np.rint(GRID * points / np.linalg.norm(points, axis=1, keepdims=True)).astype(np.float32)
        counted = self.ngrams.encode([f"{differences(pair)} {rest}" for pair, rest in map(self._parted, texts)])
        overlong = np.array([max(map(len, text.split(SLOT_BREAK))) > WINDOW_CHARACTERS for text in texts], dtype=bool)
        return Features(vectors, counted.features, np.array([len(text.split()) for text in texts]), overlong)


def _plain(text: str) -> str:
    return text.replace(SLOT_BREAK, " ")


def _in_windows(encoder: SentenceEncoder, texts: Sequence[str]) -> Encoded:
    """Each number is the highest of any window, since a mean would drown the one that matters."""
    size = encoder.tokenizer.window * CHARACTERS_PER_TOKEN
    windows = [textwrap.wrap(both_ends(text, LONG_CHARACTERS), size) or [""] for text in texts]
    encoded = encoder.encode([window for own in windows for window in own])
    starts = np.cumsum([0, *map(len, windows)])[:-1]
    pooled = np.maximum.reduceat(encoded.vectors, starts)
    overlong = np.array([len(text) > LONG_CHARACTERS for text in texts], dtype=bool)
    vectors = pooled / np.linalg.norm(pooled, axis=1, keepdims=True)
    return Encoded(vectors, np.add.reduceat(encoded.tokens, starts), overlong, [])


def cosines(first: Floats, second: Floats) -> Floats:
    """Between every pair of vectors on the grid."""
    products = first @ second.T
    products /= GRID**2
    return products

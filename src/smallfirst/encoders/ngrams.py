"""TF-IDF over words, pairs of words and runs of characters. It needs no download, and stores hashes, never text.

Saved students depend on these hashes. They are computed on arrays, since scikit-learn's vectorizers loop over every
n-gram in Python, which would cost a good part of the encoder's own time.
"""

import re
import unicodedata
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import csr_array, vstack

from smallfirst.core.arrays import Floats, Ints, Mask
from smallfirst.encoders.token_windows import both_ends, without_surrogates

WINDOW_CHARACTERS = 4000
LONGEST_RUN = 4
MAX_FEATURES = 100_000
CHUNK_ROWS = 1024
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
WORD = re.compile(r"\w+|[^\w\s]")


@dataclass(frozen=True)
class NgramCounts:
    """`features` has a row for each text, of length 1 less what its unknown n-grams would have added."""

    features: csr_array
    words: Ints
    overlong: Mask


@dataclass(frozen=True)
class Ngrams:
    hashes: Ints  # sorted; the lowest bit tells words from characters
    weights: Floats  # the inverse document frequency of each hash, and last that of an unknown one
    window: int = WINDOW_CHARACTERS

    @classmethod
    def fit(cls, texts: Sequence[str], max_features: int = MAX_FEATURES, window: int = WINDOW_CHARACTERS) -> Self:
        """Keeps the commonest n-grams."""
        chunks = [_count(some, window)[1] for some in _runs_of_texts(texts, window)]
        hashes, frequency = np.unique(np.concatenate(chunks), return_counts=True)
        kept = np.sort(np.argsort(-frequency, kind="stable")[:max_features])
        weights = 1 + np.log((1 + len(texts)) / (1 + np.append(frequency[kept], 1)))
        return cls(hashes[kept], weights.astype(np.float32), window)

    def encode(self, texts: Sequence[str]) -> NgramCounts:
        if len(runs := _runs_of_texts(texts, self.window)) > 1:
            parts = list(map(self.encode, runs))
            return NgramCounts(
                features=vstack([part.features for part in parts], format="csr"),
                words=np.concatenate([part.words for part in parts]),
                overlong=np.concatenate([part.overlong for part in parts]),
            )
        rows, hashes, counts, words = _count(texts, self.window)
        columns = np.searchsorted(self.hashes, hashes)
        known = columns < len(self.hashes)
        known[known] = self.hashes[columns[known]] == hashes[known]
        values = (1 + np.log(counts)) * self.weights[np.where(known, columns, -1)]
        # Words and characters get half of the length each, or the many runs would drown the few words.
        halves = 2 * rows + (hashes & 1)
        values /= np.sqrt(2 * np.bincount(halves, values**2))[halves]
        starts = np.searchsorted(rows[known], np.arange(len(texts) + 1))
        entries = (values[known].astype(np.float32), columns[known].astype(np.int32), starts.astype(np.int32))
        overlong = np.array([len(text) > self.window for text in texts], dtype=bool)
        return NgramCounts(csr_array(entries, shape=(len(texts), len(self.hashes))), words, overlong)


def _runs_of_texts(texts: Sequence[str], window: int) -> list[Sequence[str]]:
    """Counting takes some hundred bytes for each character."""
    rows = max(
        CHUNK_ROWS * WINDOW_CHARACTERS // max(min(max(map(len, texts), default=0), window), WINDOW_CHARACTERS), 1
    )
    return [texts[start : start + rows] for start in range(0, len(texts), rows)]


def split_words(text: str, window: int = WINDOW_CHARACTERS) -> list[str]:
    readable = without_surrogates(both_ends(text, window))
    return WORD.findall(unicodedata.normalize("NFKC", readable).casefold())


def _count(texts: Sequence[str], window: int) -> tuple[Ints, Ints, Ints, Ints]:
    """The row, hash and count of each distinct n-gram of each text, in that order, and each text's number of words."""
    words = [split_words(text, window) for text in texts]
    lines = [f" {' '.join(row)} " for row in words]
    word_counts = np.array([len(row) for row in words], dtype=np.int64)
    word_codes = np.array([zlib.crc32(word.encode()) for row in words for word in row], dtype=np.uint64)
    line_lengths = np.array([len(line) for line in lines], dtype=np.int64)
    letter_codes = np.frombuffer("".join(lines).encode("utf-32-le"), dtype="<u4").astype(np.uint64)
    keys = [
        *_runs(word_codes, word_counts, range(1, 3), kind=0),
        *_runs(letter_codes, line_lengths, range(2, LONGEST_RUN + 1), kind=1),
    ]
    distinct, counts = np.unique(np.concatenate(keys), return_counts=True)
    return distinct >> 32, (distinct & 0xFFFFFFFF).astype(np.uint32), counts, word_counts


def _runs(codes: Ints, lengths: Ints, sizes: range, kind: int) -> list[Ints]:
    """For each size, a key for each run of that many codes within a row: the row, and then 32 bits of hash."""
    rows = np.repeat(np.arange(len(lengths)), lengths)
    state = np.zeros(len(codes) + 1, dtype=np.uint64)
    keys = []
    for size in range(1, sizes.stop):
        state = (state[:-1] + codes[size - 1 :] + np.uint64(1)) * MULTIPLIER
        state ^= state >> np.uint64(29)
        if size in sizes:
            within = rows[: len(state)] == rows[size - 1 :]
            hashes = (state[within] >> np.uint64(33)).astype(np.int64)
            keys.append((rows[: len(state)][within] << 32) | (hashes << 1) | kind)
    return keys

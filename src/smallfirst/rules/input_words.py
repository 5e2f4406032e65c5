"""Which words of an input go with a gain from deferring. It keeps their hashes, and never text."""

import zlib
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np

from smallfirst.core.arrays import Floats, Ints
from smallfirst.core.request import Request
from smallfirst.encoders.ngrams import split_words
from smallfirst.encoders.token_windows import both_ends

CHARACTERS = 1000
MAX_SHARE = 0.5  # of the inputs; a commoner word belongs to the template
PRIOR_ROWS = 10  # a word's effect counts for half after this many
NOISE_LEVELS = (1.0, 2.0, 3.0)  # standard errors that are taken off each effect: few for topics, many for key words
NEEDED_EVIDENCE = 3.0  # standard errors

WordWeights = tuple[Ints, Floats]  # sorted hashes, and what each adds to the gain


def fit_words(requests: Sequence[Request], unexplained: Floats) -> WordWeights | None:
    """None unless the words clearly predict rows that they did not learn from."""
    rows, hashes = _entries(requests, _remembered_hashes)
    known, columns, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    residual = unexplained - unexplained.mean()
    sums = _totals(columns, residual[rows], len(known))
    varies = counts <= MAX_SHARE * len(requests)
    best = None
    most_evidence = NEEDED_EVIDENCE
    for noise in residual.std() * np.array(NOISE_LEVELS):
        without_row = _effects(sums[columns] - residual[rows], counts[columns] - 1, noise) * varies[columns]
        predicted = _totals(rows, without_row, len(requests))
        predicted = predicted - predicted.mean()
        products = predicted * residual
        if products.sum() > most_evidence * np.linalg.norm(products):
            most_evidence = float(products.sum() / np.linalg.norm(products))
            weights = products.sum() / (predicted @ predicted) * _effects(sums, counts, noise) * varies * (counts > 1)
            best = known[weights != 0], weights[weights != 0]
    return best


def gain_from_words(requests: Sequence[Request], known: Ints, weights: Floats) -> Floats:
    rows, hashes = _entries(requests, _hashes)
    present = np.isin(hashes, known)
    return _totals(rows[present], weights[np.searchsorted(known, hashes[present])], len(requests))


def _totals(places: Ints, values: Floats, size: int) -> Floats:
    return np.bincount(places, values, minlength=size).astype(np.float64)


def _effects(sums: Floats, counts: Ints, noise: float) -> Floats:
    return np.asarray(np.sign(sums) * np.maximum(np.abs(sums) - noise * np.sqrt(counts), 0) / (counts + PRIOR_ROWS))


def _entries(requests: Sequence[Request], hashes_of: Callable[[str], Ints]) -> tuple[Ints, Ints]:
    """A row and a hash for each word and pair of words of each input."""
    each = [hashes_of(_text(request)) for request in requests]
    return np.repeat(np.arange(len(each)), list(map(len, each))), np.concatenate(each)


def _text(request: Request) -> str:
    turns = (message.text or "" for message in request.chat(None) if not message.is_instruction)
    return both_ends("\n".join(turns), CHARACTERS)


def _hashes(text: str) -> Ints:
    words = split_words(text)
    distinct = {zlib.crc32(ngram.encode()) for ngram in (*words, *map(" ".join, pairwise(words)))}
    return np.array(sorted(distinct), dtype=np.uint32)


_remembered_hashes = lru_cache(maxsize=20_000)(_hashes)  # each model and each fold learns from the same inputs

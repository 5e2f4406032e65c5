"""Training a tagger by Adagrad on its log-likelihood, with dropout."""

import math
from collections.abc import Sequence

import numpy as np

from smallfirst.core.arrays import Floats, Ints
from smallfirst.encoders.training_batches import shuffled_batches
from smallfirst.students.fields.crf import marginals
from smallfirst.students.fields.tagger import PieceBatch, Tagger, TaggerInput, barred_moves

MIN_TEXTS = 2  # that a feature must be in
MAX_WEIGHTS = 6_000_000  # features times tags
BATCH_ROWS = 32
EPOCHS = 10
STEPS = (250, 900)  # which few rows get at least, and many at most
FEATURE_RATE = 0.15
STATE_RATE = 0.04
TRANSITION_RATE = 0.3
DROPOUT = 0.5
START = 0.1  # of Adagrad's sums, so that a first tiny gradient takes no whole step


def common_features(features: Sequence[Ints], tags: int) -> Ints:
    """Their hashes, sorted."""
    hashes, texts = np.unique(np.concatenate([np.unique(one) for one in features]), return_counts=True)
    commonest = np.argsort(-texts, kind="stable")[: max(min(MAX_WEIGHTS // tags, int((texts >= MIN_TEXTS).sum())), 1)]
    return np.asarray(hashes[np.sort(commonest)])


class _Adagrad:
    def __init__(self, rows: int, tags: int, rate: float) -> None:
        self.weights: Floats = np.zeros((rows, tags), dtype=np.float32)
        self._squares = np.full_like(self.weights, START)
        self._rate = rate

    def step(self, gradient: Floats, rows: Ints | slice = slice(None)) -> None:
        self._squares[rows] = squares = self._squares[rows] + gradient**2
        self.weights[rows] -= self._rate * gradient / np.sqrt(squares)


def train_tagger(inputs: Sequence[TaggerInput], tags: Sequence[Ints], hashes: Ints, seed: int) -> Tagger:
    """The features have been looked up among `hashes`."""
    random = np.random.default_rng(seed)
    count = 2 * len(inputs[0].roles) + 1
    width = 0 if inputs[0].states is None else inputs[0].states.shape[1]
    features = _Adagrad(len(hashes) + 1, count, FEATURE_RATE)
    states = _Adagrad(width, count, STATE_RATE)
    transitions = _Adagrad(count, count, TRANSITION_RATE)
    barred = barred_moves(count)
    written = np.flatnonzero(list(map(len, tags)))
    batches = []
    for places in shuffled_batches(np.array([len(tags[row]) for row in written.tolist()]), BATCH_ROWS, random):
        rows = written[places].tolist()
        # Unknown features get a row of their own here, which is dropped at the end.
        batch = PieceBatch([inputs[row] for row in rows], len(hashes) + 1, np.float32)
        batch.sparse.data *= batch.used[batch.sparse.indices] < len(hashes)
        right = np.concatenate([tags[row] for row in rows])
        onward = np.flatnonzero(batch.steps)
        moves = np.bincount(right[onward - 1] * count + right[onward], minlength=count**2).reshape(count, count)
        batches.append((batch, batch.sparse.data.copy(), right, moves.astype(np.float32)))
    epochs = math.ceil(np.clip(EPOCHS * len(batches), *STEPS) / max(len(batches), 1))
    for number in (number for _ in range(epochs) for number in random.permutation(len(batches))):
        batch, known, right, moves = batches[number]
        batch.sparse.data = _dropped(known, random)
        read = _dropped(batch.states, random)
        scores = batch.padded(batch.sparse @ features.weights[batch.used] + read @ states.weights)
        chances, expected_moves = marginals(scores, transitions.weights + barred, batch.real)
        errors = chances[batch.steps, batch.rows]
        errors[np.arange(len(right)), right] -= 1
        features.step(batch.sparse.T @ errors, batch.used)
        states.step(read.T @ errors)
        transitions.step(expected_moves - moves)
    return Tagger(hashes, features.weights[:-1], states.weights, transitions.weights)


def _dropped(values: Floats, random: np.random.Generator) -> Floats:
    return np.asarray(values * (random.random(values.shape, dtype=np.float32) >= DROPOUT) / np.float32(1 - DROPOUT))

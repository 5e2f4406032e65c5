"""`auto`: ridge regression on the gain from deferring, drawn toward a simple rule."""

from collections import Counter

import numpy as np

from smallfirst.core.arrays import Floats
from smallfirst.core.outputs import Outputs
from smallfirst.rules import auto_features
from smallfirst.rules.base import LearningRows, Rule, steady
from smallfirst.rules.features import spread
from smallfirst.stats.curves import midranks
from smallfirst.stats.ridge import ridge

KNOTS = 33
MAX_ANSWERS = 20
MIN_REPEATS = 10
PRIOR_CORRELATION = 0.15  # between doubt and gain, before any row is seen
CAUTION = 0.5  # log-likelihood given up for a stronger pull toward the simple rule
SIMPLE_WEIGHT = 2.0
ANSWER_WEIGHT = 4.0
EMBEDDING_WEIGHTS = (4.0, 12.0)
MIN_RELATIVE_COST = 0.2


class Auto(Rule):
    """With few rows or a weak signal the penalty grows, and what is left ranks like Chow-Sum and Chow-Average."""

    name = "auto"
    learns = True

    def __init__(self, reads_next: bool = False) -> None:
        self.needs = ["logprobs", "next_first_embedding"] if reads_next else ["logprobs"]
        self.embeddings: list[str] = []

    def fit(self, learning: LearningRows) -> None:
        outputs = learning.outputs
        required = self.needs[1:]
        self.needs = ["logprobs", *(name for name in auto_features.OPTIONAL if outputs.has(name).all())]
        repeats = Counter(auto_features.answers(outputs) if "text" in self.needs else ()).most_common(MAX_ANSWERS)
        self.answers = [answer for answer, times in repeats if times >= MIN_REPEATS]
        raw = auto_features.features(outputs, self.needs)
        self.knots, self.ranks = zip(*map(_rank_curve, raw.T), strict=True)
        self.centre, self.scale = raw.mean(axis=0), spread(raw)
        features = self._features(outputs, raw)

        # What is learned is the departure from the prior belief that a doubtful output gains most.
        prior = np.zeros(features.shape[1])
        prior[0] = -PRIOR_CORRELATION * max(float(learning.gain.std()), 1e-6) / SIMPLE_WEIGHT
        unexplained = learning.gain - features @ prior
        best = ridge(features, unexplained, CAUTION)
        self.weights, self.embedding_weights, self.intercept = best.weights + prior, np.zeros(0), best.intercept
        offered = [*(["decoder_embedding"] if outputs.has("decoder_embedding").all() else []), *required]
        if offered:
            embedded = np.hstack([outputs.matrix(name) for name in offered])
            centre, unit = embedded.mean(axis=0), embedded.shape[1] ** -0.5 / spread(embedded)
            for weight in EMBEDDING_WEIGHTS:
                both = np.hstack([features, (embedded - centre) * (unit * weight)], dtype=np.float32)
                joint = ridge(both, unexplained.astype(np.float32), CAUTION)
                if joint.evidence > best.evidence + CAUTION:
                    best, self.embeddings = joint, offered
                    self.weights = joint.weights[: len(prior)] + prior
                    self.embedding_weights = joint.weights[len(prior) :] * unit * weight
                    self.intercept = joint.intercept - float(centre @ self.embedding_weights)
        self.needs += self.embeddings
        self._fit_cost(learning)

    def _fit_cost(self, learning: LearningRows) -> None:
        """The cost of deferring, relative to its mean, from the lengths that are known by then."""
        sizes = self._sizes(learning.outputs)
        self.cost_weights, self.cost_intercept = np.zeros(sizes.shape[1]), 1.0
        if learning.cost is not None and learning.cost.any():
            fitted = ridge(sizes / spread(sizes), learning.cost / learning.cost.mean())
            self.cost_weights, self.cost_intercept = fitted.weights / spread(sizes), fitted.intercept

    def _sizes(self, outputs: Outputs) -> Floats:
        read = [outputs.numbers("input_tokens")] if "input_tokens" in self.needs else []
        return np.column_stack([outputs.ragged("logprobs").lengths.astype(np.float64), *read])

    def _features(self, outputs: Outputs, raw: Floats) -> Floats:
        """Each signal as a rank and as itself, and each repeated answer alone and times its confidence."""
        ranks = np.column_stack([np.interp(*curve) for curve in zip(raw.T, self.knots, self.ranks, strict=True)])
        confidence = ranks[:, :2].mean(axis=1, keepdims=True)
        columns = [
            SIMPLE_WEIGHT * confidence,
            confidence**2,
            ranks,
            ((raw - self.centre) / self.scale).clip(-4, 4),
        ]
        if self.answers:
            index = {answer: column for column, answer in enumerate(self.answers)}
            given = np.array([index.get(answer, -1) for answer in auto_features.answers(outputs)])
            named = ANSWER_WEIGHT * (given[:, None] == np.arange(len(index)))
            columns += [named, named * confidence / 2]
        return np.hstack(columns)

    def score(self, outputs: Outputs) -> Floats:
        gain = self._features(outputs, auto_features.features(outputs, self.needs)) @ self.weights + self.intercept
        if self.embeddings:
            gain += np.hstack([outputs.matrix(name) for name in self.embeddings]) @ self.embedding_weights
        cost = np.maximum(self._sizes(outputs) @ self.cost_weights + self.cost_intercept, MIN_RELATIVE_COST)
        return steady(-gain / cost)


def _rank_curve(values: Floats) -> tuple[Floats, Floats]:
    """Points through which a value maps to its rank, scaled to unit variance."""
    distinct, first = np.unique(values, return_index=True)
    chosen = np.unique(np.searchsorted(distinct, np.quantile(values, np.linspace(0, 1, KNOTS), method="nearest")))
    return distinct[chosen], (midranks(values)[first[chosen]] - 0.5) * 12**0.5

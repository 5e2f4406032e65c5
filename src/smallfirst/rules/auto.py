"""`auto`: ridge regression on the gain from deferring, drawn toward a simple rule."""

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from smallfirst.core.arrays import Floats, Mask
from smallfirst.core.output_table import Outputs
from smallfirst.rules import auto_features, risk
from smallfirst.rules.answer_similarity import Likeness
from smallfirst.rules.input_words import WordWeights, fit_words, gain_from_words
from smallfirst.rules.output_features import spread
from smallfirst.rules.rule import LearningRows, Rule, steady
from smallfirst.stats.ridge import ridge

MAX_ANSWERS = 20
MIN_REPEATS = 10
MAX_ANSWERS_ALONE = 100  # without log-probs, which answer it is may be all that there is to read
MIN_REPEATS_ALONE = 3
PRIOR_CORRELATION = 0.15  # between doubt and gain, before any row is seen
CAUTION = 0.5  # log-likelihood given up for a stronger pull toward the simple rule
SIMPLE_WEIGHT = 2.0
ANSWER_WEIGHT = 4.0
EMBEDDING_WEIGHTS = (4.0, 12.0)
MIN_RELATIVE_COST = 0.2


class Auto(Rule):
    """With few rows or a weak signal the penalty grows, and what is left ranks like Chow-Sum and Chow-Average.

    Without log-probs, what is left defers the unusual answers first, and it may also read the input's words.
    """

    name = "auto"
    learns = True
    # Older cascades do not have these.
    forms: Sequence[str] = ()
    opinions: dict[str, Any] | None = None
    words: WordWeights | None = None

    def __init__(self, reads_next: bool = False) -> None:
        self.needs: list[str] = ["next_first_embedding"] if reads_next else []
        self.embeddings: list[str] = []

    def may_read(self, outputs: Outputs) -> Sequence[str]:
        return () if _measured(outputs).mean() >= 0.5 else ("request",)

    def fit(self, learning: LearningRows) -> None:
        required = self.needs
        measured = _measured(learning.outputs)
        if measured.mean() >= 0.5:
            learning = learning.take(measured)
            self._read_logprobs(learning.outputs)
        else:
            self._read_answers_alone(learning.outputs)
        outputs = learning.outputs
        raw = self._raw(outputs)
        self.knots, self.ranks = zip(*map(risk.rank_curve, raw.T), strict=True)
        self.centre = raw.mean(axis=0)
        self.scale = spread(raw)
        features = self._features(outputs, raw)

        # What is learned is the departure from the prior belief that a doubtful output gains most.
        prior = np.zeros(features.shape[1])
        prior[0] = -PRIOR_CORRELATION * max(float(learning.gain.std()), 1e-6) / SIMPLE_WEIGHT
        unexplained = learning.gain - features @ prior
        best = ridge(features, unexplained, CAUTION)
        self.weights = best.weights + prior
        self.embedding_weights = np.zeros(0)
        self.intercept = best.intercept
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
        if requests := outputs.context.requests:
            self.words = fit_words(requests, learning.gain - self._gain(outputs))
            self.needs += ["request"] if self.words else []
        self._fit_cost(learning)

    def _read_logprobs(self, outputs: Outputs) -> None:
        self.needs = ["logprobs", *(name for name in auto_features.OPTIONAL if outputs.has(name).all())]
        answers = auto_features.answers(outputs) if "text" in self.needs else []
        self.answers = _frequent(answers, MAX_ANSWERS, MIN_REPEATS)

    def _read_answers_alone(self, outputs: Outputs) -> None:
        self.needs = ["input_tokens"] if outputs.has("input_tokens").all() else []
        self.answers = _frequent(auto_features.answers_and_calls(outputs), MAX_ANSWERS_ALONE, MIN_REPEATS_ALONE)
        self.forms = _frequent(auto_features.forms(outputs), MAX_ANSWERS, MIN_REPEATS_ALONE)

    def _raw(self, outputs: Outputs) -> Floats:
        if "logprobs" in self.needs:
            return auto_features.features(outputs, self.needs)
        return auto_features.answer_features(outputs, self.needs, self.answers, self.forms)

    def _fit_cost(self, learning: LearningRows) -> None:
        """The cost of deferring, relative to its mean, from the lengths that are known by then."""
        sizes = self._sizes(learning.outputs)
        self.cost_weights, self.cost_intercept = np.zeros(sizes.shape[1]), 1.0
        if learning.cost is not None and learning.cost.any():
            fitted = ridge(sizes / spread(sizes), learning.cost / learning.cost.mean())
            self.cost_weights, self.cost_intercept = fitted.weights / spread(sizes), fitted.intercept

    def _sizes(self, outputs: Outputs) -> Floats:
        read = [outputs.numbers("input_tokens")] if "input_tokens" in self.needs else []
        if "logprobs" not in self.needs:
            return np.column_stack([auto_features.characters(outputs), *read])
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
        if self.answers and "logprobs" in self.needs:
            named = ANSWER_WEIGHT * _one_hot(auto_features.answers(outputs), self.answers)
            columns += [named, named * confidence / 2]
        elif self.answers:
            columns.append(ANSWER_WEIGHT * _one_hot(auto_features.answers_and_calls(outputs), self.answers))
        if self.forms:
            columns.append(ANSWER_WEIGHT * _one_hot(auto_features.forms(outputs), self.forms))
        return np.hstack(columns)

    def with_opinions(
        self,
        likeness: Likeness,
        earlier: Mapping[str, risk.Curve | None],
        confidence: risk.Curve | None,
        scores: Floats,
        weights: Floats,
    ) -> Self:
        """A copy that weighs its own `scores` against the earlier models' answers, each with its confidence curve."""
        rule = copy.copy(self)
        rule.needs = [*self.needs, "earlier"]
        rule.opinions = {
            "likeness": likeness.state(),
            "earlier": list(earlier.items()),
            "confidence": confidence,
            "scores": risk.rank_curve(scores[scores > -np.inf]),
            "weights": weights,
        }
        return rule

    def score(self, outputs: Outputs) -> Floats:
        alone = self._score_alone(outputs)
        if not (opinions := self.opinions):
            return alone
        likeness = Likeness(**opinions["likeness"])
        confidence = risk.confidence(outputs, opinions["confidence"])
        columns = risk.own_columns(np.interp(alone, *opinions["scores"]), risk.blank(outputs), confidence)
        for model, curve in opinions["earlier"]:
            earlier = (outputs.context.earlier or {})[model]
            columns += risk.opinion_columns(likeness.between(outputs, earlier), risk.confidence(earlier, curve))
        return steady(-risk.log_odds(columns, opinions["weights"]))

    def _gain(self, outputs: Outputs) -> Floats:
        gain = self._features(outputs, self._raw(outputs)) @ self.weights + self.intercept
        if self.embeddings:
            gain += np.hstack([outputs.matrix(name) for name in self.embeddings]) @ self.embedding_weights
        if self.words:
            assert outputs.context.requests
            gain += gain_from_words(outputs.context.requests, *self.words)
        return np.asarray(gain)

    def _score_alone(self, outputs: Outputs) -> Floats:
        cost = np.maximum(self._sizes(outputs) @ self.cost_weights + self.cost_intercept, MIN_RELATIVE_COST)
        return steady(-self._gain(outputs) / cost)


def _measured(outputs: Outputs) -> Mask:
    return outputs.has("logprobs") & ~outputs.floored()


def _frequent(texts: Sequence[str], most: int, repeats: int) -> list[str]:
    """The most frequent first."""
    return [text for text, times in Counter(texts).most_common(most) if times >= repeats]


def _one_hot(texts: Sequence[str], known: Sequence[str]) -> Floats:
    return np.asarray(auto_features.places(texts, known)[:, None] == np.arange(len(known)), dtype=np.float64)

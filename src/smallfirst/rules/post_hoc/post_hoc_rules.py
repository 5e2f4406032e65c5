"""The learned rules of Language Model Cascades: section 4, and appendices B.1 and B.6."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np

from smallfirst.core.arrays import Floats
from smallfirst.core.lazy_imports import require_extra
from smallfirst.core.output_table import Outputs
from smallfirst.rules.output_features import probabilities, quantile_features, spread
from smallfirst.rules.post_hoc import fast_recipe
from smallfirst.rules.post_hoc.network import TrainingSet, Weights, forward
from smallfirst.rules.rule import LearningRows, Rule, steady

RECIPES = ("fast", "paper")
MAX_PADDED_TOKENS = 512
MAX_DEVIATIONS = 10  # an input unlike any seen must not take a network far outside what it learned


class PostHoc(Rule):
    """A network over the 22 quantile features and any embeddings. It predicts the gain from deferring."""

    learns = True
    weights: Weights
    centre: Floats
    scale: Floats

    def __init__(self, name: str, recipe: str, embeddings: Sequence[str] = ()) -> None:
        self.name, self.recipe = name, recipe
        self.needs = ["logprobs", *embeddings]

    def own_features(self, outputs: Outputs) -> Floats:
        return quantile_features(outputs)

    def _features(self, outputs: Outputs) -> Floats:
        return np.hstack([self.own_features(outputs), *map(outputs.matrix, self.needs[1:])], dtype=np.float32)

    def _standardised(self, features: Floats) -> Floats:
        features -= self.centre
        features /= self.scale
        return features.clip(-MAX_DEVIATIONS, MAX_DEVIATIONS, out=features)

    def prepare(self, learning: LearningRows) -> Floats:
        features = self._features(learning.outputs)
        self.centre, self.scale = features.mean(axis=0), spread(features).astype(np.float32)
        return self._standardised(features)

    def fit(self, learning: LearningRows) -> None:
        vars(self).update(vars(self.fit_each([learning])[0]))

    def fit_each(self, learning_sets: Sequence[LearningRows]) -> list[Self]:
        copies = [copy.copy(self) for _ in learning_sets]
        if self.recipe == "paper":
            require_extra("local", "The paper's recipe")
            from smallfirst.rules.post_hoc import paper_recipe

            features = [rule.prepare(learning) for rule, learning in zip(copies, learning_sets, strict=True)]
            trained = paper_recipe.train(
                features, [TrainingSet.of(learning) for learning in learning_sets], len(self.needs) > 1
            )
            for rule, weights in zip(copies, trained, strict=True):
                rule.weights = weights
            return copies
        for rule, learning in zip(copies, learning_sets, strict=True):
            prepared = rule.prepare(learning)
            unembedded = prepared.shape[1] - sum(learning.outputs.matrix(name).shape[1] for name in self.needs[1:])
            rule.weights = fast_recipe.train(prepared, unembedded, TrainingSet.of(learning))
        return copies

    def score(self, outputs: Outputs) -> Floats:
        return steady(-forward(self.weights, self._standardised(self._features(outputs)).astype(np.float64)))


class PostHocProb(PostHoc):
    """The probabilities themselves, in order or sorted, padded with zeros to the longest output."""

    def __init__(self, name: str, recipe: str, sort: bool) -> None:
        super().__init__(name, recipe)
        self.sort, self.width = sort, 1

    def own_features(self, outputs: Outputs) -> Floats:
        values = probabilities(outputs)
        return (values.sorted if self.sort else values).padded(self.width)

    def fit_each(self, learning_sets: Sequence[LearningRows]) -> list[Self]:
        longest = max(int(learning.outputs.ragged("logprobs").lengths.max()) for learning in learning_sets)
        self.width = min(longest, MAX_PADDED_TOKENS)
        return super().fit_each(learning_sets)

"""Rules with nothing to learn (Language Model Cascades, section 3), and the best quantile."""

import numpy as np

from smallfirst.core.arrays import Floats
from smallfirst.core.output_table import Outputs
from smallfirst.rules.output_features import LEVELS, margins
from smallfirst.rules.rule import LearningRows, Rule
from smallfirst.stats.deferral_curves import Curve


class Random(Rule):
    """Every score ties, so the hash of the input decides."""

    name = "random"
    needs = ()

    def score(self, outputs: Outputs) -> Floats:
        return np.zeros(len(outputs))


class ChowSum(Rule):
    name = "chow-sum"

    def score(self, outputs: Outputs) -> Floats:
        return outputs.ragged("logprobs").sum()


class ChowAverage(Rule):
    name = "chow-average"

    def score(self, outputs: Outputs) -> Floats:
        return outputs.ragged("logprobs").mean()


class ChowQuantile(Rule):
    def __init__(self, level: float) -> None:
        self.name = f"chow-quantile-{level:g}"
        self.level = level

    def score(self, outputs: Outputs) -> Floats:
        return outputs.ragged("logprobs").quantiles([self.level])[:, 0]


class ChowQuantileBest(ChowQuantile):
    """The one of the paper's 20 levels with the highest AUC-DF on the learning rows."""

    learns = True
    picks_fixed_rule = True

    def __init__(self) -> None:
        self.name = "chow-quantile-best"
        self.level = 0.0

    def fit(self, learning: LearningRows) -> None:
        quantiles = learning.outputs.ragged("logprobs").quantiles(LEVELS)
        self.level = LEVELS[int(np.argmax([Curve.of(one, learning.small, learning.large).area for one in quantiles.T]))]


class Margin(Rule):
    """The mean lead in probability of each chosen token over its runner-up."""

    name = "margin"
    needs = ("logprobs", "runner_up_logprobs")

    def score(self, outputs: Outputs) -> Floats:
        return margins(outputs).mean()


class Entropy(Rule):
    """Minus the mean entropy, so that an uncertain output scores low."""

    name = "entropy"
    needs = ("entropies",)

    def score(self, outputs: Outputs) -> Floats:
        return -outputs.ragged("entropies").mean()

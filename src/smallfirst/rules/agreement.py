"""`agreement`: two cheap models that give the same answer are usually right."""

import numpy as np

from smallfirst.core.arrays import Floats
from smallfirst.core.output_table import Outputs
from smallfirst.rules.answer_similarity import Likeness
from smallfirst.rules.rule import Rule


class Agreement(Rule):
    """The mean likeness of an answer to those of the earlier stages. `fit` gives it the recording's metric."""

    name = "agreement"
    needs = ("earlier",)

    def __init__(self, likeness: Likeness | None = None) -> None:
        self.likeness = (likeness or Likeness()).state()

    def score(self, outputs: Outputs) -> Floats:
        likeness = Likeness(**self.likeness)
        each = [likeness.between(outputs, earlier) for earlier in (outputs.context.earlier or {}).values()]
        return np.mean(each, axis=0) if each else np.zeros(len(outputs))


class SecondOpinion(Rule):
    """Its model never answers. It runs so that a later stage can compare answers with it."""

    name = "second-opinion"
    THRESHOLD = 1.0

    def __init__(self, logprobs: bool = False) -> None:
        self.needs = ["logprobs"] if logprobs else []

    def score(self, outputs: Outputs) -> Floats:
        return np.zeros(len(outputs))

"""`consistency`: an answer that the model gives again and again is usually right."""

import numpy as np

from smallfirst.core.arrays import Floats, Ints
from smallfirst.core.output_table import Outputs
from smallfirst.rules.answer_similarity import Likeness, answers_of
from smallfirst.rules.rule import Rule

NAME = "consistency"
COUNTS = (1, 2, 3, 5, 8, 12, 20, 32)  # of samples, among which `fit` chooses


class Consistency(Rule):
    """The mean likeness of an answer to the others, among the model's own and `count` samples.

    Where it `votes`, the answer is the one that is most like the others, and the model's own wins a tie.
    """

    def __init__(self, count: int | None = None, votes: bool = False, likeness: Likeness | None = None) -> None:
        self.name = NAME
        self.count = count  # None until `fit` or `compare` has chosen
        self.votes = votes
        self.likeness = (likeness or Likeness()).state()
        self.needs = [f"samples:{count or 1}"]

    def _support(self, outputs: Outputs) -> Floats:
        """Shaped [rows, candidates]."""
        count = self.count or 1
        likeness = Likeness(**self.likeness)
        rows = [
            [first, *drawn[:count]] for first, drawn in zip(answers_of(outputs), outputs.values("samples"), strict=True)
        ]
        pairs = [(a, b) for a in range(count + 1 if self.votes else 1) for b in range(count + 1) if a != b]
        alike = likeness.of([row[a] for row in rows for a, _ in pairs], [row[b] for row in rows for _, b in pairs])
        support = alike.reshape(len(rows), -1, count).mean(axis=2).round(9)
        support[outputs.has("tool_calls"), 1:] = 0  # a sample keeps only a call's name and arguments
        return np.asarray(support)

    def score(self, outputs: Outputs) -> Floats:
        return np.asarray(self._support(outputs).max(axis=1))

    def chosen(self, outputs: Outputs) -> Ints:
        return np.asarray(self._support(outputs).argmax(axis=1))

"""What a student says of some texts."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from smallfirst.core.arrays import Floats, Ints, Mask
from smallfirst.students.saved_student import SavedStudent

DECIMALS = 6  # far above float64's rounding, which differs from one size of batch to another


def best_and_margin(scores: Floats) -> tuple[Ints, Floats]:
    """The best label, and its lead over the next class. The last class is the rare answers, and is never chosen."""
    rounded = np.round(scores.astype(np.float64), DECIMALS)
    rows = np.arange(len(rounded))
    best = rounded[:, :-1].argmax(axis=1)
    top = rounded[rows, best]
    rounded[rows, best] = -np.inf
    return best, top - rounded.max(axis=1)


@dataclass(frozen=True)
class Predictions:
    labels: list[str]  # the likeliest answer among those that the student can give
    margin: Floats  # its lead over the next answer, mostly from 0 to 1: the score to defer by
    probability: Floats  # that it is the answer learned from; rises with the margin
    familiarity: Floats
    rare: Mask  # an answer that is too rare to learn is likelier still
    novel: Mask  # the text is unlike those that the student learned from
    overlong: Mask  # only the two ends of the text were read
    tokens: Ints

    @classmethod
    def from_scores(
        cls, saved: SavedStudent, scores: Floats, familiarity: Floats, overlong: Mask, tokens: Ints
    ) -> Self:
        best, margin = best_and_margin(scores)
        return cls(
            labels=[saved.labels[place] for place in best],
            margin=margin,
            probability=saved.calibration.probability(margin),
            familiarity=familiarity.astype(np.float64),
            rare=margin < 0,
            novel=familiarity < saved.novelty_floor,
            overlong=overlong,
            tokens=tokens,
        )

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def must_defer(self) -> Mask:
        """Whatever the threshold."""
        return self.rare | self.novel

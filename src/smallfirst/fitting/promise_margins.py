"""What a promise asks of each row, and how far a cascade's answers lie above that."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from smallfirst.cascade.target import Floor, Target
from smallfirst.core.arrays import Floats, Ints
from smallfirst.metrics.label_answers import UNKNOWN, Labelled
from smallfirst.recording.replay import Replay
from smallfirst.stats.betting_test import rows_to_pass


def baseline(replay: Replay) -> Floats:
    """The last model's credit. Agreement is a share of all answers, whatever the metric makes of its own."""
    return replay.importance if replay.measures_agreement_with_last else np.asarray(replay.credit[-1])


def floor_margins(floor: Floor, labels: Labelled, given: Ints) -> Floats:
    """Each at least -1. Their mean is not negative just where the floor is kept. Rows that do not bear on it have 0."""
    place = labels.place(floor.label)
    bearing = (labels.truth if floor.measure == "recall" else given) == place
    return np.asarray((bearing & (place != UNKNOWN)) * ((given == labels.truth) - floor.value) / floor.value)


@dataclass(frozen=True)
class Margins:
    """A cascade keeps the promise if its mean margin is not negative. The unit is the worst loss on one row."""

    replay: Replay
    target: Target

    @property
    def alpha(self) -> float:
        assert self.target.confidence is not None
        return 1 - self.target.confidence

    @cached_property
    def floor(self) -> Floats:
        return self.target.factor * baseline(self.replay) - self.target.allowance * self.replay.importance

    @cached_property
    def worst_loss(self) -> float:
        """A clip's word errors have no limit, so the longest clip and the worst one recorded stand for it."""
        all_wrong = (self.target.factor - self.target.allowance) * self.replay.importance.max()
        return float(max(all_wrong, (self.floor - self.replay.credit).max()))

    def of(self, credit: Floats) -> Floats:
        return (credit - self.floor) / self.worst_loss

    def rows_without_losses(self, large_quality: float = 1.0) -> float:
        """The rows that it takes to certify a cascade which never loses anything."""
        margin = ((1 - self.target.factor) * large_quality + self.target.allowance) / self.worst_loss
        return rows_to_pass(margin, 0, self.alpha) * float(np.bincount(self.replay.clusters).max())

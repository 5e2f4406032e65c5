"""What a promise about the mean would let through: a rare label that is lost, and a burst that hides the errors.

Every chain up to a line's first failure keeps the promise, so choosing among those by any rows leaves it whole.
"""

from functools import cached_property

import numpy as np
from scipy.special import chdtrc

from smallfirst.cascade.fit_summary import Safeguard
from smallfirst.cascade.label_metrics import given_labels
from smallfirst.cascade.replay_runner import Outcome, ReplayRunner
from smallfirst.cascade.stage import Stage
from smallfirst.cascade.target import Target
from smallfirst.core.arrays import Floats, Ints, Mask
from smallfirst.fitting.candidate_chains import Chain
from smallfirst.fitting.promise_margins import Margins
from smallfirst.metrics.label_answers import PROTECTED_ROWS, Labelled, labelled
from smallfirst.recording.replay import Replay
from smallfirst.stats.folds import portion
from smallfirst.task.answer_types import AnswerType

MAX_ROWS = 20_000
PERIODS = 12
ROWS_PER_PERIOD = 20
UNEVEN = 1e-3  # the chance below which the periods are taken to differ
STANDARD_ERRORS = 1.28


class Safeguards:
    """Estimates, from the random rows. A student's outputs on its learning rows are out of fold."""

    def __init__(self, rows: Replay, seed: int) -> None:
        rows = rows.take(rows.random)
        self._rows = rows.take(portion(rows.clusters, MAX_ROWS / len(rows), seed)) if len(rows) > MAX_ROWS else rows
        self._source = ReplayRunner(self._rows)

    def objection(self, chain: Chain, target: Target) -> Safeguard | None:
        hard = self._hard_periods(chain.model)
        if not self._labels and hard is None:
            return None
        stages = chain.stages(self._rows)
        outcome = self._source.outcome(stages)
        if self._loses_labels(stages, outcome, target):
            return "rare-labels"
        if hard is None:
            return None
        margins = Margins(self._rows, target).of(self._rows.credit_for(outcome.quality, outcome.value))[hard]
        by_draw = np.bincount(self._rows.clusters[hard], margins - margins.mean())
        return "burst" if margins.sum() < STANDARD_ERRORS * np.linalg.norm(by_draw) else None

    @cached_property
    def _labels(self) -> Labelled | None:
        return labelled(self._rows, required=True)

    def _loses_labels(self, stages: list[Stage], outcome: Outcome, target: Target) -> bool:
        if not (labels := self._labels):
            return False
        rows = np.bincount(labels.truth)
        is_odd = (self._rows.manifest.scoring.answer_type or AnswerType()).is_odd
        common = (rows >= PROTECTED_ROWS) & ~np.array(list(map(is_odd, labels.names)))

        def mean_recall(given: Ints) -> float:
            hits = np.bincount(labels.truth, given == labels.truth, len(rows))
            return float((hits[common] / rows[common]).mean())

        if common.sum() < 2:
            return False
        ours = mean_recall(given_labels(labels, stages, outcome, self._rows))
        return ours < target.mean_recall * mean_recall(labels.answers[-1])

    def _hard_periods(self, model: int) -> Mask | None:
        """The rows of the periods in which this model lost more than usual, if the periods clearly differ."""
        rows = self._rows
        if len(rows) < PERIODS * ROWS_PER_PERIOD or np.isnan(rows.times).any() or not np.ptp(rows.times):
            return None
        period = np.argsort(np.argsort(rows.times, kind="stable")) * PERIODS // len(rows)
        loss: Floats = rows.quality[-1] - rows.quality[model]
        sizes = np.bincount(period)
        excess = np.bincount(period, loss) / sizes - loss.mean()
        if not loss.var() or chdtrc(PERIODS - 1, sizes @ excess**2 / loss.var()) > UNEVEN:
            return None
        return np.asarray(excess[period] > 0)

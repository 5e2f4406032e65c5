"""What every rule offers."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from smallfirst.core.arrays import Floats, Ints, Mask
from smallfirst.core.output_table import Outputs
from smallfirst.rules.auto_features import whole_answers
from smallfirst.rules.signals import EarlierOutputs, Evidence, PaidCall, Signal, StartOfNext, signal_named

CHUNK = 32768  # outputs whose features are held at once


@dataclass(frozen=True)
class LearningRows:
    """The rows that a rule learns from."""

    outputs: Outputs
    small: Floats  # quality if kept
    large: Floats  # quality if deferred
    groups: Ints
    seed: int
    cost: Floats | None = None  # of deferring; None counts each deferral alike

    def __len__(self) -> int:
        return len(self.small)

    @property
    def gain(self) -> Floats:
        return self.large - self.small

    def take(self, rows: Mask) -> "LearningRows":
        return replace(
            self,
            outputs=self.outputs.take(rows),
            small=self.small[rows],
            large=self.large[rows],
            groups=self.groups[rows],
            cost=None if self.cost is None else self.cost[rows],
        )


class Rule(ABC):
    """Gives each output a score. A score below the threshold defers.

    A rule's attributes are its saved form, so they are JSON values and arrays.
    """

    name: str
    needs: Sequence[str] = ("logprobs",)  # the names of its signals
    learns = False
    picks_fixed_rule = False
    votes = False  # whether it may put a sample in place of the model's own answer
    offsets: dict[str, float] | None = None  # added to the scores of these answers, which moves their threshold

    @abstractmethod
    def score(self, outputs: Outputs) -> Floats:
        """Scores for outputs that have all that the rule needs."""

    def chosen(self, outputs: Outputs) -> Ints:
        """Where it votes, each row's answer: 0 for the model's own, and then the samples in their order."""
        return np.zeros(len(outputs), dtype=np.int64)

    def may_read(self, outputs: Outputs) -> Sequence[str]:
        """Free signals that `fit` is shown beside its `needs`, and adds to those if they help."""
        return ()

    def fit(self, learning: LearningRows) -> None:  # noqa: B027
        """Learn from outputs that have all that the rule needs."""

    def fit_each(self, learning_sets: Sequence[LearningRows]) -> list[Self]:
        """A fitted copy for each set of rows."""
        copies = [copy.deepcopy(self) for _ in learning_sets]
        for rule, learning in zip(copies, learning_sets, strict=True):
            rule.fit(learning)
        return copies

    def state(self) -> dict[str, Any]:
        return dict(vars(self))

    def restore(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    @property
    def signals(self) -> list[Signal]:
        return list(map(signal_named, self.needs))

    @property
    def paid_calls(self) -> list[PaidCall]:
        return list(dict.fromkeys(signal.paid_call for signal in self.signals if signal.paid_call))

    @property
    def reads_next_model(self) -> bool:
        return StartOfNext() in self.paid_calls

    @property
    def reads_embeddings(self) -> bool:
        return any(signal.needs_embeddings for signal in self.signals)

    @property
    def reads_earlier(self) -> bool:
        return any(isinstance(signal, EarlierOutputs) for signal in self.signals)

    def with_signals(self, outputs: Outputs, evidence: Evidence) -> Outputs:
        for signal in self.signals:
            outputs = signal.added(outputs, evidence)
        return outputs


def usable(rule: Rule, outputs: Outputs) -> Mask:
    rows = outputs.has(*rule.needs) & ~outputs.unacceptable()
    return rows & ~outputs.floored() if "logprobs" in rule.needs else rows


def scores(rule: Rule, outputs: Outputs) -> Floats:
    """A score for every output. One that is unacceptable or lacks a signal gets minus infinity, which always defers."""
    result = np.full(len(outputs), -np.inf)
    for first in range(0, len(outputs), CHUNK):
        chunk = outputs if len(outputs) <= CHUNK else outputs.take(np.arange(first, min(first + CHUNK, len(outputs))))
        rows = usable(rule, chunk)
        if rows.any():
            result[first : first + CHUNK][rows] = rule.score(chunk.take(rows))
    if rule.offsets:
        result += [rule.offsets.get(answer, 0.0) for answer in whole_answers(outputs)]
    return np.asarray(np.nan_to_num(result, nan=-np.inf, neginf=-np.inf))


def voted(rule: Rule, outputs: Outputs) -> dict[int, str]:
    """By row, the samples that take the place of the model's own answers."""
    rows = np.flatnonzero(usable(rule, outputs)) if rule.votes else np.zeros(0, dtype=np.int64)
    if not len(rows):
        return {}
    voting = outputs.take(rows)
    choices = zip(rows.tolist(), rule.chosen(voting).tolist(), voting.values("samples"), strict=True)
    return {row: samples[choice - 1] for row, choice, samples in choices if choice}


def steady(values: Floats) -> Floats:
    """Matrix products differ in their last bits with the batch's size, which must not break a tie."""
    return values.astype(np.float32).astype(np.float64)

"""What every rule offers."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from smallfirst.core.arrays import Floats, Ints, Mask
from smallfirst.core.outputs import NEXT_COLUMNS, Outputs

CHUNK = 32768  # outputs whose features are held at once


@dataclass(frozen=True)
class Lesson:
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

    def take(self, rows: Mask) -> "Lesson":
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
    needs: Sequence[str] = ("logprobs",)
    learns = False
    picks_fixed_rule = False

    @abstractmethod
    def score(self, outputs: Outputs) -> Floats:
        """Scores for outputs that have all that the rule needs."""

    def fit(self, lesson: Lesson) -> None:  # noqa: B027
        """Learn from outputs that have all that the rule needs."""

    def fit_each(self, lessons: Sequence[Lesson]) -> list[Self]:
        """A fitted copy for each lesson."""
        copies = [copy.deepcopy(self) for _ in lessons]
        for rule, lesson in zip(copies, lessons, strict=True):
            rule.fit(lesson)
        return copies

    def state(self) -> dict[str, Any]:
        return dict(vars(self))

    def restore(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    @property
    def reads_next_model(self) -> bool:
        return any(name in NEXT_COLUMNS for name in self.needs)

    @property
    def reads_embeddings(self) -> bool:
        return any(name in ("decoder_embedding", "encoder_embedding") for name in self.needs)


def usable(rule: Rule, outputs: Outputs) -> Mask:
    rows = outputs.has(*rule.needs) & ~outputs.has("error")
    return rows & ~outputs.floored() if "logprobs" in rule.needs else rows


def scores(rule: Rule, outputs: Outputs) -> Floats:
    """A score for every output. One that failed or lacks a signal gets minus infinity, and so always defers."""
    result = np.full(len(outputs), -np.inf)
    for first in range(0, len(outputs), CHUNK):
        chunk = outputs if len(outputs) <= CHUNK else outputs.take(np.arange(first, min(first + CHUNK, len(outputs))))
        rows = usable(rule, chunk)
        if rows.any():
            result[first : first + CHUNK][rows] = rule.score(chunk.take(rows))
    return np.asarray(np.nan_to_num(result, nan=-np.inf, neginf=-np.inf))


def steady(values: Floats) -> Floats:
    """Matrix products differ in their last bits with the batch's size, which must not break a tie."""
    return values.astype(np.float32).astype(np.float64)

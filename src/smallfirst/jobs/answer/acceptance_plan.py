"""Which guesses to rely on, and how many of them to check."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import pdtr

from smallfirst.cascade.target import Target
from smallfirst.core.arrays import Floats, Ints, Mask
from smallfirst.jobs.answer.cheap_answers import CheapAnswers
from smallfirst.metrics.label_answers import ROWS_PER_LABEL
from smallfirst.stats.spot_check import errors_to_find

LEAST_CHANCE = 0.5  # the promise leaves room for some errors, which is no reason to write one that is likely
RATES = np.geomspace(1e-4, 0.6, 48)
POINTS = 200
ESTIMATE_RISK = 0.25  # that an allowance which is no promise is exceeded


@dataclass(frozen=True)
class Allowance:
    """How many rows may get a wrong answer: any rows, or those to which the large model would give one of `labels`."""

    rows: int
    labels: frozenset[str] = frozenset()  # their keys
    share_of_errors: float = 1.0
    promised: bool = True

    def risks(self, guesses: CheapAnswers) -> Floats:
        may_lose = np.array([{key} != self.labels for key in guesses.as_keys()]) if self.labels else True
        return np.asarray((1 - guesses.chances) * self.share_of_errors * may_lose)

    def counts(self, guess: str, truth: str | None) -> bool:
        """Both are keys. A check that failed counts as an error."""
        if truth is None:
            return {guess} != self.labels
        return guess != truth and (not self.labels or truth in self.labels)


def allowances(
    target: Target, rows: int, tried: CheapAnswers, truth: Sequence[str], copies: Floats, guessed: Counter[str]
) -> list[Allowance]:
    """A label's recall is at least the rows that are known to have it, over those and the ones that are missed.

    `guessed` counts the other rows by the key of their guess.
    """
    keys = tried.as_keys(truth)
    wrong = (tried.agree_with(truth) == 0) & (tried.chances > 0)

    def for_labels(labels: Collection[str], recall: float, promised: bool) -> Allowance:
        has_one = np.array([key in labels for key in keys])
        may_lose = np.array([{key} != set(labels) for key in tried.as_keys()])
        share = ((wrong & has_one).sum() + 1) / ((wrong & may_lose).sum() + 2)
        found = copies[has_one].sum() + (0 if promised else sum(guessed[key] for key in labels))
        missable = math.floor(found * (1 - recall) / recall + 1e-9)
        return Allowance(missable, frozenset(labels), float(share), promised)

    allowed = [Allowance(math.floor((1 - target.value) * rows + 1e-9))]
    allowed += [for_labels([tried.answer_type.key(floor.label)], floor.value, True) for floor in target.floors]
    given = Counter(key for key, answer in zip(keys, truth, strict=True) if not tried.answer_type.is_odd(answer))
    sizes = {key: times + guessed[key] for key, times in given.items() if times >= ROWS_PER_LABEL}
    rare = [key for key, size in sizes.items() if size < sum(sizes.values()) / (2 * len(sizes))]
    # Each other label may lose what the whole table may, though no more rows than were guessed to be something else.
    kept = [
        max(target.value, 1 - (guessed.total() - guessed[key]) / size) for key, size in sizes.items() if key not in rare
    ]
    needed = target.mean_recall * len(sizes) - sum(kept)
    if rare and needed > 0:
        protection = for_labels(rare, needed / len(rare), False)
        allowed += [protection] if protection.rows < allowed[0].rows else []
    return allowed


@dataclass(frozen=True)
class AcceptancePlan:
    """Guesses from the safest down. The first `usable` may pass, and about `passing` of them will."""

    order: Ints
    usable: int
    passing: float
    rate: float  # of rows that are checked
    stops: list[int]  # for each allowance

    @property
    def spared(self) -> float:
        return self.passing * (1 - self.rate)

    @classmethod
    def best(
        cls, guesses: CheapAnswers, copies: Floats, allowed: Sequence[Allowance], confidence: float
    ) -> "AcceptancePlan":
        """Checking more costs calls, and lets more guesses pass. The promises share the risk of a broken one."""
        risks = np.stack([allowance.risks(guesses) for allowance in allowed])
        weight = (risks / [[allowance.rows + 1] for allowance in allowed]).max(axis=0)
        unlikely: Mask = guesses.chances < LEAST_CHANCE
        order = np.lexsort((weight, unlikely))
        usable = int((~unlikely).sum())
        points = np.linspace(0, max(usable - 1, 0), POINTS).astype(np.int64)
        expected = (risks * copies)[:, order].cumsum(axis=1)[:, points]
        shared = (1 - confidence) / sum(one.promised for one in allowed)
        plans = []
        for rate in RATES.tolist():
            stops = [errors_to_find(one.rows, rate, shared if one.promised else ESTIMATE_RISK) for one in allowed]
            reaches = pdtr(np.array(stops)[:, None] - 1, rate * expected).prod(axis=0) if all(stops) else np.zeros(1)
            plans.append(cls(order, usable, usable * float(reaches.mean()), rate, stops))
        return max(plans, key=lambda plan: plan.spared)

"""Which guesses to rely on, and how many of them to check."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import pdtr

from smallfirst.cascade.target import Target
from smallfirst.core.arrays import Floats, Ints, Mask
from smallfirst.labelling.guessing import Guesses
from smallfirst.stats.spot_check import errors_to_find
from smallfirst.students.answers import meaning

LEAST_CHANCE = 0.5  # the promise leaves room for some errors, which is no reason to write one that is likely
RATES = np.geomspace(1e-4, 0.6, 48)
POINTS = 200


@dataclass(frozen=True)
class Allowance:
    """How many rows may get a wrong answer: any rows, or those to which the large model would give `label`."""

    rows: int
    label: str | None = None
    share_of_errors: float = 1.0

    def risks(self, guesses: Guesses) -> Floats:
        may_lose = np.array([meaning(answer) != self.label for answer in guesses.answers]) if self.label else True
        return np.asarray((1 - guesses.chances) * self.share_of_errors * may_lose)

    def counts(self, guess: str, truth: str | None) -> bool:
        """A check that failed counts as an error."""
        if truth is None:
            return meaning(guess) != self.label
        return meaning(guess) != meaning(truth) and self.label in (None, meaning(truth))


def allowances(target: Target, rows: int, tried: Guesses, truth: Sequence[str], copies: Floats) -> list[Allowance]:
    """A label's recall is at least the rows that are known to have it, over those and the ones that are missed."""
    allowed = [Allowance(math.floor((1 - target.value) * rows + 1e-9))]
    wrong = (tried.agree_with(truth) == 0) & (tried.chances > 0)
    for floor in target.floors:
        label = meaning(floor.label)
        has_it = np.array([meaning(answer) == label for answer in truth])
        guessed_otherwise = np.array([meaning(answer) != label for answer in tried.answers])
        share = ((wrong & has_it).sum() + 1) / ((wrong & guessed_otherwise).sum() + 2)
        missable = math.floor(copies[has_it].sum() * (1 - floor.value) / floor.value + 1e-9)
        allowed.append(Allowance(missable, label, float(share)))
    return allowed


@dataclass(frozen=True)
class Plan:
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
    def best(cls, guesses: Guesses, copies: Floats, allowed: Sequence[Allowance], confidence: float) -> "Plan":
        """Checking more costs calls, and lets more guesses pass. The allowances share the risk of a broken promise."""
        risks = np.stack([allowance.risks(guesses) for allowance in allowed])
        weight = (risks / [[allowance.rows + 1] for allowance in allowed]).max(axis=0)
        unlikely: Mask = guesses.chances < LEAST_CHANCE
        order = np.lexsort((weight, unlikely))
        usable = int((~unlikely).sum())
        points = np.linspace(0, max(usable - 1, 0), POINTS).astype(np.int64)
        expected = (risks * copies)[:, order].cumsum(axis=1)[:, points]
        plans = []
        for rate in RATES.tolist():
            stops = [errors_to_find(one.rows, rate, (1 - confidence) / len(allowed)) for one in allowed]
            reaches = pdtr(np.array(stops)[:, None] - 1, rate * expected).prod(axis=0) if all(stops) else np.zeros(1)
            plans.append(cls(order, usable, usable * float(reaches.mean()), rate, stops))
        return max(plans, key=lambda plan: plan.spared)

"""The steps of `answer`: learn from the rows that need the large model anyway, spot-check the rest, and finish."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from smallfirst.cascade.target import Target
from smallfirst.core.arrays import Ints
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.prices import CostUnit
from smallfirst.core.progress import log
from smallfirst.jobs.answer.acceptance_plan import AcceptancePlan, Allowance, allowances
from smallfirst.jobs.answer.cheap_answers import CheapAnswers, StudentTrainer, combined
from smallfirst.jobs.answer.paid_calls import PaidModel
from smallfirst.models.local.devices import CORE_HOUR
from smallfirst.stats.spot_check import passing
from smallfirst.students.head_fitting import MAX_LEARNED_ROWS
from smallfirst.students.learnable_labels import MIN_REPEATS, OpenText
from smallfirst.task.answer_types import AnswerType, label_key

FIRST_SHARE = 0.04  # of the inputs, which are drawn at random
FIRST_ROWS = (100, 1000)
POOL = 50_000  # inputs among which those to learn from are picked
MANY_COPIES = 20  # an input with so many rows is worth its own call
GROWTH = 0.5  # of the answers so far, in one round
LAST_ROUND = 0.015  # of the pool: when fewer are left to ask, training again gains little
UNPRICED_SECONDS = 2.0  # of a core, that a call without a price is taken to be worth
STALLED = 0.1  # of the open inputs
STUDENTS_GAIN = 2  # a student improves, so a cheaper model has to repay this many times its cost at the start


@dataclass(frozen=True)
class CheapAnswer:
    answer: str
    chance: float
    source: str


class ActiveLearner:
    def __init__(
        self,
        large: PaidModel,
        cheaper: Sequence[PaidModel],
        learner: StudentTrainer,
        copies: Ints,
        target: Target,
        unit: CostUnit,
    ) -> None:
        self.large = large
        self.cheaper = cheaper
        self.learner = learner
        self.copies = copies
        self.target = target
        self.unit = unit
        self.first: list[int] = []
        self.answer_type = AnswerType()
        self.trials: list[tuple[str, str]] = []  # the keys of a guess and of the truth, where both are known
        self.surprise = 1.0  # the errors that the spot check found, over those that the chances foretold
        self._inherited: set[int] = set()
        self._helpers: list[PaidModel] = []
        self._typical: dict[int, float] = {}  # rows of the first sample that no round would have picked, with chances

    def run(self, seed: int, inherited: Sequence[int] = ()) -> dict[int, CheapAnswer]:
        """The guesses that passed, by input. Every other input has been put to the large model.

        The `inherited` inputs were answered for earlier tables, and teach. Those that this one lacks come last.
        """
        shuffled = np.random.default_rng([seed, 0]).permutation(len(self.copies)).tolist()
        self.copies = np.pad(self.copies, (0, max(max(inherited, default=0) + 1 - len(self.copies), 0)))
        self.large.ask(inherited, "about earlier rows")
        self._inherited = set(inherited)
        unasked = self._open(shuffled) or shuffled
        least = FIRST_ROWS[0] // 2 if len(inherited) >= FIRST_ROWS[0] else FIRST_ROWS[0]
        self.first = unasked[: int(np.clip(FIRST_SHARE * len(unasked), least, FIRST_ROWS[1]))]
        self.large.ask(self.first, "about a first sample", random=True)
        self.large.ask(np.flatnonzero(self.copies >= MANY_COPIES).tolist(), "about the commonest inputs")
        self.large.learn_answer_type()
        self.large.ask_again(self.large.asked)
        if not self._taught and (self._open(shuffled) or not self.large.asked[self.first[0]].flaw):
            raise SmallfirstError(str(self.large.asked[self.first[0]].error))
        cost = float(np.mean([self.large.asked[place].money for place in self.first]))
        self.learner.weigh(self.target, cost / CORE_HOUR * 3600 if cost > 0 else UNPRICED_SECONDS)
        self.learner.require_fields(list(self._taught.values()))
        self._typical = dict.fromkeys(self.first, 1.0)
        passed = {}
        if self._open(shuffled):
            self._try_cheaper(shuffled)
            rest, guesses, plan, allowed = self._learn(shuffled[:POOL])
            if len(shuffled) > POOL:
                rest, guesses, plan, allowed = self._planned(shuffled, last_pass=True)
            random = np.random.default_rng([seed, 1 + len(inherited)])
            passed = self._spot_check(rest, guesses, plan, allowed, random)
        self._ask([place for place in shuffled if place not in passed], "about the rest", last_pass=True)
        found = set(map(label_key, self._taught.values()))
        for floor in (floor for floor in self.target.floors if label_key(floor.label) not in found):
            log.warning(f"{self.large.name} never answered {floor.label!r}. Check its spelling in --min-recall.")
        return passed

    def _ask(self, places: list[int], purpose: str, last_pass: bool = False) -> None:
        self.large.ask(places, purpose, last_pass)
        self.large.ask_again(places)

    @property
    def _taught(self) -> dict[int, str]:
        """In an order that does not depend on which reply came first."""
        return {place: reply.text for place, reply in sorted(self.large.asked.items()) if not reply.error}

    @property
    def _knows_one_label(self) -> bool:
        return sum(times >= MIN_REPEATS for times in Counter(map(label_key, self._taught.values())).values()) == 1

    def _open(self, places: Sequence[int]) -> list[int]:
        return [place for place in places if place not in self.large.asked]

    def _try_cheaper(self, everything: Sequence[int]) -> None:
        """On the first sample. One that repays its cost then answers every input."""
        if not self.cheaper:
            return
        taught = self._taught
        own = {row: place for row, place in enumerate(taught) if place not in self._inherited}
        places, truth = list(own.values()), [taught[place] for place in own.values()]
        student = self.learner.guesses(taught, []).take(list(own))
        copies = self.copies[places] * self.copies.sum() / self.copies[places].sum()

        def spared(helpers: list[PaidModel]) -> float:
            guesses = combined(student, helpers, places, truth)
            allowed = allowances(self.target, int(self.copies.sum()), guesses, truth, copies, Counter())
            return AcceptancePlan.best(guesses, copies, allowed, self.target.confidence or 0).spared / len(places)

        for model in self.cheaper:
            model.ask(places, "about the same sample")
            gain = (spared([*self._helpers, model]) - spared(self._helpers)) * self._mean_cost(self.large)
            if gain > self._mean_cost(model) * (STUDENTS_GAIN if student.chances.any() else 1):
                self._helpers.append(model)
                model.ask(self._open(everything), "about every row", last_pass=True)
            else:
                log.info(f"{model.name} is left out, since it would not repay its cost.")

    def _mean_cost(self, model: PaidModel) -> float:
        return float(np.mean([reply.cost(self.unit) for reply in model.asked.values() if not reply.error] or [np.inf]))

    def _planned(
        self, among: Sequence[int], last_pass: bool = False
    ) -> tuple[list[int], CheapAnswers, AcceptancePlan, list[Allowance]]:
        """For those of these inputs that the large model has not been asked, as if they were the whole table."""
        taught = self._taught
        rest = self._open(among)
        truth = list(taught.values())
        copies = self.copies.astype(np.float64)
        guesses = combined(self.learner.guesses(taught, rest, last_pass), self._helpers, [*taught, *rest], truth)
        if self.large.schema:
            guesses.chances[
                [
                    not chance or not self.large.allows(one)
                    for one, chance in zip(guesses.answers, guesses.chances, strict=True)
                ]
            ] = 0
        tried, guesses = guesses.take(np.arange(len(taught))), guesses.take(np.arange(len(rest)) + len(taught))
        # The picked rows are harder than they look, so chances that were learned on them are too low for the rest.
        typical = {place: row for row, place in enumerate(taught) if place in self._typical}
        sample = tried.take(list(typical.values()))
        self._typical = dict(zip(typical, sample.chances.tolist(), strict=True))
        guesses = guesses.recalibrated(sample, [taught[place] for place in typical])
        guessed = Counter(compress(guesses.as_keys(), guesses.chances > 0))
        allowed = allowances(self.target, int(self.copies[among].sum()), tried, truth, copies[list(taught)], guessed)
        self.answer_type = tried.answer_type
        self.trials = [*compress(zip(tried.as_keys(), tried.as_keys(truth), strict=True), tried.chances > 0)]
        return rest, guesses, AcceptancePlan.best(guesses, copies[rest], allowed, self.target.confidence or 0), allowed

    def _learn(self, pool: Sequence[int]) -> tuple[list[int], CheapAnswers, AcceptancePlan, list[Allowance]]:
        """The least sure inputs would go to the large model in the end, so their answers teach for nothing."""
        before = 0.0
        while True:
            planned = rest, _, plan, _ = self._planned(pool)
            doomed = len(rest) - round(plan.passing)
            asked = len(self.large.asked)
            if self._knows_one_label and asked < min(FIRST_ROWS[1], len(pool) / 4):
                doomed = len(rest)  # the other may just be rare
            step = min(doomed // 2, round(GROWTH * asked), MAX_LEARNED_ROWS - asked)
            if isinstance(self.learner.hindrance, OpenText) and asked >= FIRST_ROWS[1] / 2:
                log.info("The answers are open text, which a student cannot learn.")
                return planned
            # A few rows always seem doomed, by the chance of an unlucky check, and asking them spares nothing.
            stalls = plan.spared < before and doomed < STALLED * len(rest)
            if doomed < max(LAST_ROUND * len(pool), 40) or step <= 0 or stalls:
                return planned
            before = plan.spared
            hoped = plan.spared / len(pool)
            log.info(f"After {asked:,} answers, about {hoped:.0%} of the calls could be spared, if a test agrees.")
            ranked = sorted(self._typical, key=self._typical.__getitem__)
            self._typical = dict.fromkeys(ranked[round(len(ranked) * step / len(rest)) :], 1.0)
            self._ask([rest[row] for row in plan.order[-step:]], "about the least sure rows")

    def _spot_check(
        self,
        rest: list[int],
        guesses: CheapAnswers,
        plan: AcceptancePlan,
        allowed: list[Allowance],
        random: np.random.Generator,
    ) -> dict[int, CheapAnswer]:
        """The draw is made only now, and nothing that chose the guesses or their order has seen it."""
        rows = plan.order[: plan.usable].tolist()
        drawn = random.binomial(self.copies[rest][rows], plan.rate) if all(plan.stops) else []
        checked = {at: rows[at] for at in np.flatnonzero(drawn).tolist()}
        self._ask([rest[row] for row in checked.values()], "about random rows, as a test")
        replies = {at: self.large.asked[rest[row]] for at, row in checked.items()}
        key, same = guesses.answer_type.key, guesses.answer_type.same
        pairs = {}
        for at, reply in replies.items():
            guess = guesses.answers[rows[at]]
            pairs[at] = key(guess), None if reply.error else key(guess if same(guess, reply.text) else reply.text)
        reach = len(drawn)
        for allowance, stop in zip(allowed, plan.stops, strict=True):
            errors = np.zeros(len(drawn), dtype=np.int64)
            for at, pair in pairs.items():
                errors[at] = drawn[at] * allowance.counts(*pair)
            reach = min(reach, passing(errors, stop))
        seen = {at: (guess, truth) for at, (guess, truth) in pairs.items() if at <= reach and truth is not None}
        self.trials += seen.values()
        foretold = sum(1 - float(guesses.chances[rows[at]]) for at in seen)
        self.surprise = (sum(guess != truth for guess, truth in seen.values()) + 1) / (foretold + 1)
        return {
            rest[row]: CheapAnswer(guesses.answers[row], round(float(guesses.chances[row]), 4), guesses.sources[row])
            for row in rows[:reach]
            if rest[row] not in self.large.asked
        }

"""Trying cheaper models on one task: screen them on a few rows, drop the losers, and test the best."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from smallfirst.cascade.output_policy import Policy
from smallfirst.cascade.target import Target
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.progress import log, progress, silenced
from smallfirst.fitting.chain_search import can_end_chain
from smallfirst.fitting.fit_cascade import FitOptions, FitResult, fit_cascade
from smallfirst.jobs.plan.trial_recording import SCREENING_DRAWS, TrialRecording
from smallfirst.stats.sequential_test import SequentialTest

FIRST_DRAWS = 12
HOPELESS = 0.3  # agreement on those
DEFERRED_PER_ERROR = 3  # that a rule takes to remove one
WORTH_TESTING = 0.85  # of the last model's cost
MAX_DRAWS = 1500
MAX_JUDGED_DRAWS = 800
BATCH_DRAWS = 25
JUDGE_COST = 1.5  # of a call to the last model, as a verdict reads the request and two answers
BUDGET_SHARE = 0.9


@dataclass(frozen=True)
class Screened:
    name: str
    quality: float
    cost: float  # as a share of the last model's

    def hoped_cost(self, keep: float) -> float:
        return self.cost + min(DEFERRED_PER_ERROR * max(keep - self.quality, 0), 1)


@dataclass
class ModelTrials:
    """`budget` is the money for this task. `screened` and `stopped` say afterwards how it went."""

    recording: TrialRecording
    options: FitOptions
    is_judged: bool
    budget: float = math.inf
    screened: Sequence[Screened] = ()
    stopped: bool = False

    def best(self, candidates: Sequence[Sequence[str]]) -> FitResult | None:
        """Each candidate has its ways to be asked."""
        keep = self.options.target.factor
        names = [name for ways in candidates if (name := self._first_that_answers(ways))]
        self.screened = list(self._screen(names, FIRST_DRAWS))
        names = [one.name for one in self.screened if one.quality > HOPELESS and one.cost < WORTH_TESTING]
        if not names or not self._ask(names, SCREENING_DRAWS):
            return None
        ranked = sorted(self._screen(names, SCREENING_DRAWS), key=lambda one: one.hoped_cost(keep))
        self.screened = [*ranked, *(one for one in self.screened if one.name not in names)]
        chosen = [one for one in ranked if one.hoped_cost(keep) < WORTH_TESTING][: 1 if self.is_judged else 2]
        if not chosen or (draws := self._affordable(chosen)) <= SCREENING_DRAWS:
            self.stopped = bool(chosen) and self.recording.draws > SCREENING_DRAWS
            return None
        names = [one.name for one in sorted(chosen, key=lambda one: one.cost)]
        options = self.options
        if self.is_judged:  # whose verdicts are dear, so they stop as soon as the model has passed alone
            options = replace(options, target=with_share_of_risk(options.target, 0.5))
            if passed := self._alone(chosen[0], draws, options):
                return passed
        done = SCREENING_DRAWS
        while done < draws and self._ask(names, min(done + 10 * BATCH_DRAWS, draws)):
            done = min(done + 10 * BATCH_DRAWS, draws)
        return self._cascade(names, done, options) if done > SCREENING_DRAWS else None

    def _ask(self, names: Sequence[str], draws: int) -> bool:
        self.stopped = not self.recording.ask(names, draws)
        return not self.stopped

    def _first_that_answers(self, ways: Sequence[str]) -> str | None:
        problem = None
        for name in ways:
            try:
                return name if self._ask([name], FIRST_DRAWS) else None
            except SmallfirstError as error:
                problem = problem or error
        log.warning(f"{ways[0]} is left out. {problem}")
        return None

    def _screen(self, names: Sequence[str], draws: int) -> Iterator[Screened]:
        for name in names:
            replay = Policy().applied(self.recording.replay([name], draws))
            quality = np.where(replay.outputs[0].unacceptable(), 0, replay.quality[0]).mean()
            yield Screened(name, float(quality), float(replay.cost[0].sum() / replay.cost[-1].sum()))

    def _affordable(self, chosen: Sequence[Screened]) -> int:
        recording = self.recording
        a_draw = recording.rows.cost[-1].sum() / recording.draws
        cost = a_draw * (sum(one.cost for one in chosen) + JUDGE_COST * self.is_judged)
        most = min(recording.draws, MAX_JUDGED_DRAWS if self.is_judged else MAX_DRAWS)
        return int(min(most, BUDGET_SHARE * self.budget / cost if cost else most))

    def _alone(self, model: Screened, draws: int, options: FitOptions) -> FitResult | None:
        recording, keep = self.recording, options.target.factor
        if options.always_defer or not can_end_chain(recording.replay([model.name], SCREENING_DRAWS), 0):
            return None
        largest = np.bincount(recording.places[recording.among_first(draws)]).max()
        test = sequential_test(options.target, model.quality, len(recording.rows) / recording.draws / largest)
        done = SCREENING_DRAWS
        with progress(f"Judging {model.name}", draws - done) as advance:
            while done < draws and test.can_pass_within(draws - done):
                wanted = min(done + BATCH_DRAWS, draws)
                if not self._ask([model.name], wanted):
                    return None
                replay = recording.replay([model.name], wanted)
                quality = np.zeros(wanted)  # a row without a verdict is a loss
                np.add.at(quality, recording.places_of(replay), replay.quality[0])
                sizes = np.bincount(recording.places, minlength=wanted)[:wanted]
                test.add(((quality - keep * sizes) / keep / largest)[done:].tolist())
                advance(wanted - done)
                done = wanted
                if test.passed:
                    with silenced():
                        return fit_cascade(replay.take(replay.random), replace(options, student=None, passed=True))
        return None

    def _cascade(self, names: Sequence[str], draws: int, options: FitOptions) -> FitResult | None:
        """The task's other rows teach its student."""
        others = ~self.recording.among_first(draws)
        student = options.student
        if student and others.any():
            student = replace(student, learn_from=(self.recording.rows.take(others),), same_prompt=True, tune=False)
        with silenced():
            return fit_cascade(self.recording.replay(names, draws), replace(options, student=student))


def sequential_test(target: Target, quality: float, size: float) -> SequentialTest:
    """Of a model that screening gave this `quality`. A usual draw is this share of the largest."""
    keep = target.factor
    hoped = min(max(quality, (1 + 2 * keep) / 3), (2 + keep) / 3)
    square = hoped * ((1 - keep) / keep) ** 2 + 1 - hoped
    return SequentialTest(1 - (target.confidence or 0), size * (hoped - keep) / keep, size**2 * square)


def with_share_of_risk(target: Target, share: float) -> Target:
    """Where the better of two certified things is taken, either could be the wrong one."""
    return target.model_copy(update={"confidence": 1 - share * (1 - (target.confidence or 0))})

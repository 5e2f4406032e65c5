"""A task's state: collecting, testing, serving and falling back. It does no I/O.

Rows from before `since` are of other traffic, and neither teach nor test. An attempt's tests are drawn from the random
rows after `tests_since`, when the last model changed, and all others teach. It waits until enough of them are `fresh`.
"""

import math
from typing import Literal

from pydantic import BaseModel

from smallfirst.core.files import Stored
from smallfirst.gateway.home.known_task_matching import Pattern
from smallfirst.stats import change_detection

Phase = Literal["collecting", "testing", "serving", "fallen-back", "paused", "does-not-pay", "idle"]

SERVING_SHARE = 0.03
SUSPICIOUS_SHARE = 0.5
SUSPICION = 0.004  # of an alarm's evidence
ALLOWED_LOSSES = 25  # that the smallest test has room for
TESTED_PER_ROOT = 16
FIRST_ROWS = 2.4  # times the smallest test
ENOUGH_TO_TELL = 3  # times the first rows: where nothing is certified by then, the task does not pay
MAX_ROWS = 50_000
REST_SECONDS = 7 * 86_400
LEAST_GAIN = 0.02  # of the last model's cost
SHARING = 4  # the larger, the more of the risk is saved for later attempts
RECENT_VERSIONS = 8
SETTLED_ROWS = 200  # of one version in a row, after which the earlier ones are forgotten
MISFITS_IN_A_ROW = 10
MAX_EARLIER = 20
HEIR_ROWS = 0.9  # times the smallest test, for the first attempt of a task that an earlier prompt's rows teach
HEIR_TESTS = 0.7
BUDGET_SECONDS = 86_400


class AutoConfig(Stored):
    """With `auto`, the home finds cascades that keep it."""

    auto: bool = False
    keep: float = 0.95
    confidence: float = 0.9
    audit: float | None = None  # the share while a cascade serves, where the operator chose it
    max_spend: float | None = None  # a day, on cheaper models and judges

    @property
    def least_tests(self) -> int:
        return round(ALLOWED_LOSSES / (1 - self.keep))

    @property
    def first_rows(self) -> int:
        return round(FIRST_ROWS * self.least_tests)

    @property
    def serving_share(self) -> float:
        return SERVING_SHARE if self.audit is None else self.audit

    def risk(self, attempt: int) -> float:
        """Of a wrong promise at this attempt, counted from 0. All of them add up to 1 - confidence."""
        return (1 - self.confidence) * SHARING / ((attempt + SHARING) * (attempt + SHARING + 1))


class ActiveCascade(Stored):
    """`floor` is the agreement that the cascade promises, if any."""

    cascade: str
    floor: float | None
    metric: str | None
    confidence: float | None = None
    by_operator: bool = False
    relative_cost: float = 1.0  # as it was fitted


class Obstacle(Stored):
    """Why an attempt found nothing, and the flags of `gateway fit` that may get past it."""

    detail: str
    flags: tuple[str, ...] = ()
    rows: int = 0  # that the task had then


class Deployment(BaseModel, extra="forbid"):
    """All that a switch changes, and a rollback restores."""

    serving: ActiveCascade | None = None
    patterns: tuple[Pattern, ...] = ()
    promoted: str | None = None  # the operator's latest cascade, which says how the last model is asked
    fallen: bool = False
    doubted: bool = False  # the cascade has to be certified again
    resting_until: float = 0.0
    # Of the audits since the cascade was switched on, or the last model changed:
    audits: int = 0
    agreed: float = 0.0
    cost: float = 0.0
    large_cost: float = 0.0
    wealth: tuple[float, ...] = change_detection.START
    # Of the latest run of audits that, taken together, falls short of the promise:
    short_audits: int = 0
    short_agreed: float = 0.0

    def forget_audits(self) -> None:
        self.audits = self.short_audits = 0
        self.agreed = self.short_agreed = self.cost = self.large_cost = 0.0


_DEPLOYMENT = tuple(Deployment.model_fields)


class TaskState(Deployment):
    earlier: tuple[Deployment, ...] = ()  # what a rollback returns to, the latest last
    model: str | None = None  # the key of its last model
    found: float = 0.0
    sketch: tuple[str, ...] = ()  # of its instructions
    ancestor: str | None = None  # the task of the prompt before an edit, which may be this one before `since`
    supersedes: str | None = None  # the ancestor that it was found with
    paused: bool = False
    since: float = 0.0
    tests_since: float = 0.0
    fresh_since: float = 0.0
    latest: float = 0.0
    rows: int = 0
    fresh: int = 0
    tried_rows: int = 0
    attempts: int = 0
    training: bool = False
    versions: tuple[str, ...] = ()  # of the last model, with an entry for each change
    version_rows: int = 0  # since the latest
    misfits: int = 0  # audits in a row that did not fit the cascade's task
    obstacle: Obstacle | None = None

    @property
    def cascade(self) -> str | None:
        """The one that answers now."""
        return self.serving.cascade if self.serving and not self.paused else None

    @property
    def cascades(self) -> set[str]:
        """Those that it serves, or may return to."""
        return {standing.serving.cascade for standing in (self, *self.earlier) if standing.serving}

    @property
    def is_new_heir(self) -> bool:
        return bool(self.ancestor) and not self.tried_rows

    @property
    def relative_cost(self) -> float:
        if not self.serving or self.doubted:
            return 1.0
        return self.cost / self.large_cost if self.large_cost else self.serving.relative_cost

    def wanted_rows(self, goal: AutoConfig) -> int:
        """For the next attempt. They double, so that attempts cost ever less of the traffic."""
        if self.is_new_heir:
            return round(HEIR_ROWS * goal.least_tests)
        return max(goal.first_rows, self.rows if self.doubted else 2 * self.tried_rows)

    def wanted_tests(self, goal: AutoConfig) -> int:
        if self.is_new_heir:
            return round(HEIR_TESTS * goal.least_tests)
        return max(goal.least_tests, round(TESTED_PER_ROOT * math.sqrt(min(self.wanted_rows(goal), MAX_ROWS))))

    def learns(self, goal: AutoConfig) -> bool:
        return goal.auto and not self.paused and not self.resting_until and (self.doubted or self.tried_rows < MAX_ROWS)

    def is_testing(self, goal: AutoConfig) -> bool:
        lacking = max(self.wanted_tests(goal) - (self.fresh if self.serving else 0), 0)
        return self.doubted or (self.learns(goal) and self.rows + lacking >= self.wanted_rows(goal))

    def is_due(self, goal: AutoConfig) -> bool:
        return self.learns(goal) and self.rows >= self.wanted_rows(goal) and self.fresh >= self.wanted_tests(goal)

    def phase(self, goal: AutoConfig) -> Phase:
        if self.paused:
            return "paused"
        if self.resting_until:
            return "does-not-pay"
        if self.is_testing(goal) and not self.fallen:
            return "testing"
        return "serving" if self.serving else "fallen-back" if self.fallen else "collecting"

    def audit_share(self, goal: AutoConfig) -> float:
        if self.paused or self.resting_until:
            return 0.0
        if not self.serving:
            return 1.0 if self.rows < MAX_ROWS or self.learns(goal) else goal.serving_share
        if self.is_testing(goal) and not self.is_due(goal):
            return 1.0
        return max(goal.serving_share, SUSPICIOUS_SHARE * (change_detection.evidence(self.wealth) >= SUSPICION))

    def recorded(self, time: float, random: bool) -> None:
        if time > self.since:
            self.rows += 1
            self.fresh += random and time > self.fresh_since
            self.latest = max(self.latest, time)

    def has_only(self, rows: int) -> None:
        """Since some were deleted, or could not be written."""
        self.rows = min(self.rows, rows)
        self.fresh = min(self.fresh, rows)

    def audited(self, agreement: float, cost: float | None, large_cost: float | None) -> bool:
        """Whether the promise is now seen to be broken."""
        self.audits += 1
        self.agreed += agreement
        if cost is not None and large_cost is not None:
            self.cost += cost
            self.large_cost += large_cost
        if self.serving and self.serving.floor is not None:
            self.wealth = change_detection.after(self.wealth, agreement, self.serving.floor)
            self.short_audits += 1
            self.short_agreed += agreement
            # Halfway to a doubling of the allowed losses, so that a run at the promise itself soon ends.
            if self.short_agreed >= (1 - 1.5 * (1 - self.serving.floor)) * self.short_audits:
                self.short_audits, self.short_agreed = 0, 0.0
        return change_detection.evidence(self.wealth) >= 1

    def meets(self, version: str, time: float) -> bool:
        """Whether the last model has changed. Its older answers still teach, but no longer test."""
        if self.versions[-1:] == (version,):
            self.version_rows += 1
            self.versions = (version,) if self.version_rows >= SETTLED_ROWS else self.versions
            return False
        # Where a provider spreads its calls over two versions, the mix is the model.
        is_change = bool(self.versions) and self.versions.count(version) < 2
        self.versions = (*self.versions, version)[-RECENT_VERSIONS:]
        self.version_rows = 1
        if not is_change:
            return False
        self.tests_since = self.fresh_since = max(self.fresh_since, self.latest, time)
        self.fresh = 0
        for standing in (self, *self.earlier):
            standing.doubted = standing.serving is not None
            standing.forget_audits()
        self.training = False  # its tests are of the old version
        return True

    def outgrows(self, fits: bool, time: float) -> bool:
        """Whether the requests have changed, as when the prompt was edited. The task then starts afresh."""
        self.misfits = 0 if fits else self.misfits + 1
        if self.misfits != MISFITS_IN_A_ROW or self.doubted:
            return False
        self.doubted = True
        self.training = False
        self._forget_rows(time)
        return True

    def _forget_rows(self, time: float) -> None:
        self.since = self.fresh_since = max(self.latest, time)
        self.rows = self.fresh = self.tried_rows = 0

    def switch(self, serving: ActiveCascade | None) -> None:
        self.earlier = (*self.earlier, Deployment(**{name: getattr(self, name) for name in _DEPLOYMENT}))[-MAX_EARLIER:]
        self._serve(serving)

    def promote(self, serving: ActiveCascade) -> None:
        self.switch(serving)
        self.promoted = serving.cascade

    def roll_back(self) -> None:
        self._serve(None)
        for name in _DEPLOYMENT if self.earlier else ():
            setattr(self, name, getattr(self.earlier[-1], name))
        self.earlier = self.earlier[:-1]

    def fall_back(self, time: float) -> None:
        self._serve(None)
        self.earlier = ()  # which were certified on the old traffic too
        self.fallen = True
        self.ancestor = None
        self._forget_rows(time)

    def _serve(self, serving: ActiveCascade | None) -> None:
        self.serving = serving
        self.fallen = self.doubted = self.training = False
        self.resting_until = 0.0
        self.misfits = 0
        self.obstacle = None
        self.forget_audits()
        self.wealth = change_detection.START

    def begin_attempt(self, goal: AutoConfig) -> "FitAttempt":
        """Its risk is spent only at its end, since a trainer that was killed has told nobody anything."""
        self.training = True
        return FitAttempt(
            number=self.attempts,
            risk=goal.risk(self.attempts),
            since=self.since,
            tests_since=self.tests_since,
            until=self.latest,
            tests=self.wanted_tests(goal),
            rows=self.rows,
            fresh=self.fresh,
            model=self.model,
            ancestor=self.ancestor,
            to_beat=self.relative_cost,
        )

    def end_attempt(self, attempt: "FitAttempt", found: "FitOutcome", goal: AutoConfig, time: float) -> str:
        """What became of it, as the kind of an event."""
        self.attempts += 1
        if not self.training:
            return "outdated"
        self.training = False
        was_early = self.is_new_heir
        self.tried_rows = attempt.rows
        self.fresh_since = attempt.until
        self.fresh -= attempt.fresh
        if self.adopt(found, goal):
            return "switched"
        if was_early and (self.doubted or not self.serving):
            self._serve(None)
            return "too-few-rows"
        if self.doubted:
            self.fall_back(time)
            return "fallen-back"
        if self.serving:
            return "kept"
        if found.over_budget:
            self.resting_until = time + BUDGET_SECONDS
            return "over-budget"
        if found.crashed or (not found.is_final and attempt.rows * found.draw_share < ENOUGH_TO_TELL * goal.first_rows):
            return "too-few-rows"
        self.resting_until = time + REST_SECONDS
        return "does-not-pay"

    def adopt(self, found: "FitOutcome", goal: AutoConfig) -> bool:
        """Whether it is cheap enough to serve. A first cascade has to pay for its audits too."""
        if not found.serving or found.relative_cost > min(self.relative_cost, 1 - goal.serving_share) - LEAST_GAIN:
            self.obstacle = Obstacle(detail=found.detail, flags=found.flags, rows=self.rows)
            return False
        self.switch(found.serving)
        self.tried_rows = MAX_ROWS if found.is_final else self.tried_rows
        return True

    def wake(self) -> None:
        """After a rest it takes new tests, and no more rows than those."""
        if self.resting_until:
            self.resting_until = 0.0
            self.tried_rows = min(self.tried_rows // 2, MAX_ROWS // 2)
        self.paused = False


class FitAttempt(Stored):
    number: int
    risk: float
    since: float
    tests_since: float
    until: float
    tests: int
    rows: int
    fresh: int
    model: str | None = None
    ancestor: str | None = None
    to_beat: float = 1.0  # the share of the last model's cost that the task has now


class FitOutcome(Stored):
    """What an attempt certified, if anything. `is_final` says that more rows would not change that."""

    serving: ActiveCascade | None = None
    relative_cost: float = 1.0
    draw_share: float = 1.0  # independent draws for each row
    is_final: bool = False
    crashed: bool = False
    over_budget: bool = False
    detail: str = ""
    flags: tuple[str, ...] = ()  # as for an `Obstacle`

"""A task's life and its statistics, without a gateway."""

import numpy as np
import pytest

from smallfirst.cascade.runtime import circuit_breaker
from smallfirst.core.output import Output
from smallfirst.core.request import Request
from smallfirst.fitting import certification
from smallfirst.gateway.home.database import Database
from smallfirst.gateway.home.promise_monitor import watch
from smallfirst.gateway.home.task_state import ActiveCascade, AutoConfig, FitOutcome, TaskState
from smallfirst.gateway.traffic_recorder import TrafficRow
from smallfirst.recording.replay import load_replay
from smallfirst.stats import change_detection
from smallfirst.stats.betting_test import above_zero
from smallfirst.stats.confidence_sequence import ConfidenceSequence
from tests.support.helpers import imported, simulated
from tests.support.homes import audits_until_an_alarm, simulated_life
from tests.support.untidy import certified

GOAL = AutoConfig(auto=True)
FIRST, SECOND = (ActiveCascade(cascade=name, floor=0.95, metric="exact") for name in "ab")


def attempted(state, found, goal=GOAL):
    """Rows come until an attempt is due."""
    while not state.is_due(goal):
        state.recorded(state.latest + 1, random=state.audit_share(goal) == 1)
    attempt = state.begin_attempt(goal)
    return attempt, state.end_attempt(attempt, found, goal, state.latest)


def test_the_detector_is_shiryaev_roberts_where_audits_agree_or_not():
    values = (np.random.default_rng(0).random(60) < 0.9).tolist()
    wealth = change_detection.START
    for value in values:
        wealth = change_detection.after(wealth, value, 0.95)
    expected = 0.0
    for misses in 0.05 * (1 + np.array(change_detection.FALLS)):
        ratios = np.where(values, (1 - misses) / 0.95, misses / 0.05)
        expected += np.cumprod(ratios[::-1]).sum() / len(change_detection.FALLS)
    assert sum(wealth) == pytest.approx(expected)


def test_a_fall_is_caught_soon_after_a_good_run_and_the_edge_raises_no_alarm():
    random = np.random.default_rng(0)
    alarm, wealth = audits_until_an_alarm(random, 0.96, 10_000)
    assert alarm is None
    assert np.median([audits_until_an_alarm(random, 0.85, 5000, wealth)[0] for _ in range(21)]) < 250
    assert audits_until_an_alarm(random, 0.95, 50_000)[0] is None


def test_a_sum_gives_the_interval_of_its_ones_and_zeros_and_a_wider_one_than_fractions():
    summed, binary, fractions = (ConfidenceSequence(0.9) for _ in range(3))
    summed.add_sum(100, 90)
    for row in range(100):
        binary.add(row % 10 > 0)
        fractions.add(0.9)
    assert summed.interval == binary.interval
    assert summed.interval[0] < fractions.interval[0] < fractions.interval[1] < summed.interval[1]


def test_all_attempts_together_risk_no_more_than_the_promise_allows():
    assert 0.0999 < sum(GOAL.risk(attempt) for attempt in range(10_000)) < 0.1


def test_a_cascade_is_replaced_only_by_a_cheaper_one():
    state = TaskState()
    assert (state.phase(GOAL), state.audit_share(GOAL)) == ("collecting", 1)
    first, outcome = attempted(state, FitOutcome(serving=FIRST, relative_cost=0.5))
    assert (outcome, state.phase(GOAL), state.audit_share(GOAL)) == ("switched", "serving", 0.03)
    state.audited(1, cost=0.4, large_cost=1)
    second, outcome = attempted(state, FitOutcome(serving=SECOND, relative_cost=0.45))
    assert (outcome, state.serving, second.rows) == ("kept", FIRST, 2 * first.rows)
    assert second.fresh >= second.tests
    assert second.risk < first.risk
    assert attempted(state, FitOutcome(serving=SECOND, relative_cost=0.3))[1] == "switched"
    for expected in (FIRST, None):
        state.roll_back()
        assert state.serving == expected


def test_a_task_that_does_not_pay_spends_nothing_until_it_is_woken():
    state = TaskState()
    assert [attempted(state, FitOutcome())[1] for _ in range(3)] == ["too-few-rows", "too-few-rows", "does-not-pay"]
    assert (state.phase(GOAL), state.audit_share(GOAL)) == ("does-not-pay", 0)
    state.wake()
    assert attempted(state, FitOutcome(is_final=True))[1] == "does-not-pay"


def test_a_new_version_has_to_pass_again_and_an_attempt_from_before_a_change_is_void():
    state = TaskState()
    assert not state.meets("v1", 0)
    attempted(state, FitOutcome(serving=FIRST, relative_cost=0.3))
    assert [state.meets(version, state.latest) for version in ("v2", "v2", "v1")] == [True, False, True]
    assert (state.phase(GOAL), state.audit_share(GOAL), state.serving) == ("testing", 1, FIRST)
    assert attempted(state, FitOutcome(serving=SECOND, relative_cost=0.6))[1] == "switched"
    state.meets("v3", state.latest)
    assert (attempted(state, FitOutcome())[1], state.phase(GOAL), state.rows) == ("fallen-back", "fallen-back", 0)
    attempt = state.begin_attempt(GOAL)
    state.fall_back(state.latest)
    assert state.end_attempt(attempt, FitOutcome(serving=FIRST, relative_cost=0.1), GOAL, 0) == "outdated"


def test_every_change_of_version_counts_unless_two_take_turns():
    state = TaskState()
    assert sum(state.meets(f"v{number}", 0) for number in range(40)) == 39
    assert [state.meets(version, 0) for version in "ababab"] == [True] * 4 + [False] * 2
    assert not any(state.meets("b", 0) for _ in range(200))
    assert state.meets("a", 0)


def test_requests_that_no_longer_fit_start_the_task_afresh():
    state = TaskState()
    attempted(state, FitOutcome(serving=FIRST, relative_cost=0.3))
    assert not any(state.outgrows(fits, 0) for fits in [*[False] * 9, True] * 3)
    assert [state.outgrows(False, 0) for _ in range(11)] == [False] * 9 + [True, False]
    assert (state.rows, state.audit_share(GOAL), state.since) == (0, 1, state.latest)
    assert attempted(state, FitOutcome(serving=SECOND, relative_cost=0.5))[1] == "switched"


def test_random_audits_test_and_older_traffic_does_not_teach(tmp_path):
    """The small model was always right before the change, and is right half of the time after it."""
    lines = [*simulated(3000, 0, large=1, skill=0), *simulated(1300, 1, large=1, skill=3)]
    lines = [line | {"id": str(n), "time": 2e9 + n, "random": n < 4200} for n, line in enumerate(lines)]
    state = TaskState()
    state.fall_back(2e9 + 2999)
    for line in lines:
        state.recorded(line["time"], line["random"])
    attempt = state.begin_attempt(GOAL)
    summary = certified(load_replay(imported(tmp_path, lines)), attempt, GOAL, None).summary
    assert (summary.rows, summary.expected.rows, summary.learning_rows) == (1300, attempt.tests, 1300 - attempt.tests)
    assert summary.expected.deferral_rate > 0.5


@pytest.mark.slow
def test_each_attempt_is_certified_at_its_own_share_of_the_risk(tmp_path, monkeypatch):
    """The certifier's own error rate is tested in test_promise.py, so the sum bounds the rate of a whole task."""
    alphas = []

    def noting(values, alpha, *rest):
        alphas.append(round(alpha, 9))
        return above_zero(values, alpha, *rest)

    monkeypatch.setattr(certification, "above_zero", noting)
    population = load_replay(imported(tmp_path, simulated(4000, large=1)))
    assert simulated_life(population, AutoConfig(auto=True, keep=0.9), 3, seed=0)
    assert list(dict.fromkeys(alphas)) == [round(0.1 * 4 / (n * (n + 1)), 9) for n in (4, 5, 6)]


def test_the_breaker_lets_one_call_through_after_each_rest(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(circuit_breaker, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    switch = circuit_breaker.CircuitBreaker()
    for _ in range(circuit_breaker.FAILURES):
        assert switch.allows()
        switch.note(failed=True, began=now[0])
    assert not switch.allows()
    now[0] += circuit_breaker.REST_SECONDS
    assert [switch.allows(), switch.allows()] == [True, False]
    switch.note(failed=False, began=now[0])
    assert [switch.allows(), switch.allows()] == [True, True]


@pytest.mark.parametrize(("stalled_at", "allows"), [(1.0, True), (3.0, False)])
def test_stalls_open_the_breaker_only_if_no_later_call_was_answered(stalled_at, allows):
    switch = circuit_breaker.CircuitBreaker()
    switch.note(failed=False, began=2.0)
    switch.note(failed=False, began=0.0)
    for _ in range(circuit_breaker.FAILURES):
        switch.note(failed=True, began=stalled_at)
    assert switch.allows() == allows


def test_a_rollback_restores_all_that_a_promotion_changed_and_never_passes_a_fall_back():
    state = TaskState()
    state.switch(FIRST)
    for version in "12":
        state.meets(version, 0)
    before = state.model_copy(deep=True)
    state.promote(SECOND)
    assert (state.doubted, state.promoted) == (False, "b")
    state.roll_back()
    assert state == before
    assert state.doubted
    state.switch(SECOND)
    state.fall_back(0)
    assert not state.cascades


def test_neither_a_promotion_is_overwritten_nor_a_crash_taken_for_a_verdict():
    state = TaskState(rows=20_000, fresh=20_000)
    attempt = state.begin_attempt(GOAL)
    state.promote(FIRST.model_copy(update={"relative_cost": 0.3}))
    dearer = FitOutcome(serving=SECOND, relative_cost=0.5)
    assert state.end_attempt(attempt, dearer, GOAL, 0) == "outdated"
    assert attempted(state, dearer)[1] == "kept"
    state = TaskState(rows=20_000, fresh=20_000)
    attempted(state, FitOutcome(crashed=True))
    assert state.learns(GOAL)


def test_an_audit_without_a_verdict_is_a_loss_and_one_that_was_not_measured_is_nothing():
    def audit(**measured):
        return TrafficRow(Request("a"), {"large": Output("b")}, 1.0, served_by=FIRST.cascade, **measured)

    state = TaskState(serving=FIRST)
    rows = [audit(agreement=1.0, measured_by="judge:j"), audit(measured_by="judge:j"), audit(fits=False)]
    with Database(None).transaction() as transaction:
        watch(transaction, "task", state, rows, GOAL)
    assert (state.audits, state.agreed) == (2, 1)

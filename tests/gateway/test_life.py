"""A task's life and its statistics, without a gateway."""

import numpy as np
import pytest

from smallfirst.cascade import breaker
from smallfirst.gateway.home.life import Found, Goal, Life, Serving
from smallfirst.gateway.home.training import certified
from smallfirst.recording.replay import load_replay
from smallfirst.stats import change
from smallfirst.stats.sequence import ConfidenceSequence
from tests.support.helpers import imported, simulated
from tests.support.homes import audits_until_an_alarm, simulated_life

GOAL = Goal(auto=True)
FIRST, SECOND = (Serving(cascade=name, floor=0.95, metric="exact") for name in "ab")


def attempted(life, found, goal=GOAL):
    """Rows come until an attempt is due."""
    while not life.is_due(goal):
        life.recorded(life.latest + 1, random=life.audit_share(goal) == 1)
    attempt = life.begin_attempt(goal)
    return attempt, life.end_attempt(attempt, found, goal, life.latest)


def test_the_detector_is_shiryaev_roberts_where_audits_agree_or_not():
    values = (np.random.default_rng(0).random(60) < 0.9).tolist()
    wealth = change.START
    for value in values:
        wealth = change.after(wealth, value, 0.95)
    expected = 0.0
    for misses in 0.05 * (1 + np.array(change.FALLS)):
        ratios = np.where(values, (1 - misses) / 0.95, misses / 0.05)
        expected += np.cumprod(ratios[::-1]).sum() / len(change.FALLS)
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
    life = Life()
    assert (life.state(GOAL), life.audit_share(GOAL)) == ("collecting", 1)
    first, outcome = attempted(life, Found(serving=FIRST, relative_cost=0.5))
    assert (outcome, life.state(GOAL), life.audit_share(GOAL)) == ("switched", "serving", 0.03)
    life.audited(1, cost=0.4, large_cost=1)
    second, outcome = attempted(life, Found(serving=SECOND, relative_cost=0.45))
    assert (outcome, life.serving, second.rows) == ("kept", FIRST, 2 * first.rows)
    assert second.fresh >= second.tests
    assert second.risk < first.risk
    assert attempted(life, Found(serving=SECOND, relative_cost=0.3))[1] == "switched"
    for expected in (FIRST, None):
        life.roll_back()
        assert life.serving == expected


def test_a_task_that_does_not_pay_spends_nothing_until_it_is_woken():
    life = Life()
    assert [attempted(life, Found())[1] for _ in range(3)] == ["too-few-rows", "too-few-rows", "does-not-pay"]
    assert (life.state(GOAL), life.audit_share(GOAL)) == ("does-not-pay", 0)
    life.wake()
    assert attempted(life, Found(hopeless=True))[1] == "does-not-pay"


def test_a_new_version_has_to_pass_again_and_an_attempt_from_before_a_change_is_void():
    life = Life()
    assert not life.meets("v1", 0)
    attempted(life, Found(serving=FIRST, relative_cost=0.3))
    assert [life.meets(version, life.latest) for version in ("v2", "v2", "v1")] == [True, False, True]
    assert (life.state(GOAL), life.audit_share(GOAL), life.serving) == ("testing", 1, FIRST)
    assert attempted(life, Found(serving=SECOND, relative_cost=0.6))[1] == "switched"
    life.meets("v3", life.latest)
    assert (attempted(life, Found())[1], life.state(GOAL), life.rows) == ("fallen-back", "fallen-back", 0)
    attempt = life.begin_attempt(GOAL)
    life.fall_back(life.latest)
    assert life.end_attempt(attempt, Found(serving=FIRST, relative_cost=0.1), GOAL, 0) == "outdated"


def test_every_change_of_version_counts_unless_two_take_turns():
    life = Life()
    assert sum(life.meets(f"v{number}", 0) for number in range(40)) == 39
    assert [life.meets(version, 0) for version in "ababab"] == [True] * 4 + [False] * 2
    assert not any(life.meets("b", 0) for _ in range(200))
    assert life.meets("a", 0)


def test_requests_that_no_longer_fit_start_the_task_afresh():
    life = Life()
    attempted(life, Found(serving=FIRST, relative_cost=0.3))
    assert not any(life.outgrows(fits, 0) for fits in [*[False] * 9, True] * 3)
    assert [life.outgrows(False, 0) for _ in range(11)] == [False] * 9 + [True, False]
    assert (life.rows, life.audit_share(GOAL), life.since) == (0, 1, life.latest)
    assert attempted(life, Found(serving=SECOND, relative_cost=0.5))[1] == "switched"


def test_random_audits_test_and_older_traffic_does_not_teach(tmp_path):
    """The small model was always right before the change, and is right half of the time after it."""
    lines = [*simulated(3000, 0, large=1, skill=0), *simulated(1300, 1, large=1, skill=3)]
    lines = [line | {"id": str(n), "time": 2e9 + n, "random": n < 4200} for n, line in enumerate(lines)]
    life = Life()
    life.fall_back(2e9 + 2999)
    for line in lines:
        life.recorded(line["time"], line["random"])
    attempt = life.begin_attempt(GOAL)
    summary = certified(load_replay(imported(tmp_path, lines)), attempt, GOAL, None).summary
    assert (summary.rows, summary.expected.rows, summary.learning_rows) == (1300, attempt.tests, 1300 - attempt.tests)
    assert summary.expected.deferral_rate > 0.5


@pytest.mark.slow
def test_the_promise_holds_over_whole_lives(tmp_path):
    population = load_replay(imported(tmp_path, simulated(4000, large=1)))
    lives = [simulated_life(population, Goal(auto=True, keep=0.9), 2, seed) for seed in range(15)]
    assert all(lives)
    assert sum(min(truths) < 0.9 for truths in lives) <= 2


def test_the_breaker_lets_one_call_through_after_each_rest(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(breaker, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    switch = breaker.Breaker()
    for _ in range(breaker.FAILURES):
        assert switch.allows()
        switch.note(failed=True)
    assert not switch.allows()
    now[0] += breaker.REST_SECONDS
    assert [switch.allows(), switch.allows()] == [True, False]
    switch.note(failed=False)
    assert [switch.allows(), switch.allows()] == [True, True]


def test_a_rollback_restores_all_that_a_promotion_changed_and_never_passes_a_fall_back():
    life = Life()
    life.switch(FIRST)
    for version in "12":
        life.meets(version, 0)
    before = life.model_copy(deep=True)
    life.promote(SECOND)
    assert (life.doubted, life.promoted) == (False, "b")
    life.roll_back()
    assert life == before
    assert life.doubted
    life.switch(SECOND)
    life.fall_back(0)
    assert not life.cascades


def test_neither_a_promotion_is_overwritten_nor_a_crash_taken_for_a_verdict():
    life = Life(rows=20_000, fresh=20_000)
    attempt = life.begin_attempt(GOAL)
    life.promote(FIRST.model_copy(update={"relative_cost": 0.3}))
    dearer = Found(serving=SECOND, relative_cost=0.5)
    assert life.end_attempt(attempt, dearer, GOAL, 0) == "outdated"
    assert attempted(life, dearer)[1] == "kept"
    life = Life(rows=20_000, fresh=20_000)
    attempted(life, Found(crashed=True))
    assert life.learns(GOAL)

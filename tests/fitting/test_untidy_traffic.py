"""The promise, from texts with repeats, conversations, bursts and refusals."""

import numpy as np
import pytest

import smallfirst as sf
from smallfirst.recording.replay import load_replay
from tests.support.bank import logged
from tests.support.resampling import too_many
from tests.support.untidy import TRAFFIC, at_home, burst, conversations, ordinary, with_times


def test_the_turns_of_a_conversation_are_one_draw(tmp_path):
    cases = conversations(300, seed=0)
    replay = load_replay(logged(tmp_path, cases[::-1]))
    assert np.bincount(replay.clusters).tolist() == [3] * 100
    assert sf.fit(replay.path, student="ngrams").to_dict()["draw"] == "conversation"


def test_equal_openings_are_draws_of_their_own(tmp_path):
    assert len(set(load_replay(logged(tmp_path, conversations(3, 0) * 2 + ordinary(1, 0) * 5)).clusters)) == 7


@pytest.mark.slow
def test_a_few_lucky_conversations_do_not_pass_a_home_s_test(tmp_path):
    """Ten turns are right or wrong together. At a true agreement of 0.945, 1 sample in 28 has only 2 wrong of 120."""
    passed = []
    for seed in range(3):
        lines = []
        for number, right in enumerate(np.random.default_rng(seed).permutation(120) >= 2):
            messages = []
            for turn in range(10):
                messages = [*messages, {"role": "user", "content": f"{number} {turn}"}]
                outputs = {"small": {"text": "a" if right else "b", "cost": 0.1}, "large": {"text": "a", "cost": 1}}
                lines.append({"messages": messages, "outputs": outputs, "time": 2e9 + len(lines)})
                messages = [*messages, {"role": "assistant", "content": "a"}]
        passed.append(at_home(tmp_path / str(seed), lines, student=None).verdict == "single-model")
    assert not any(passed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_burst_of_near_copies_does_not_pay_for_errors_on_ordinary_traffic(tmp_path, seed):
    cascade = at_home(tmp_path, with_times([*ordinary(600, seed), *burst(630, seed)]))
    checked = sf.check(cascade, logged(tmp_path, ordinary(2000, seed + 50), "later"))
    assert checked.quality >= 0.94
    assert checked.deferral_rate < 0.7


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAFFIC)
def test_misses_stay_within_the_stated_rate(tmp_path, name):
    later = logged(tmp_path, TRAFFIC[name](1500, 10**6), "later")
    results = []
    for seed in range(6):
        cascade = sf.fit(logged(tmp_path, TRAFFIC[name](600, seed), f"r{seed}"), student="ngrams", keep=0.9, seed=seed)
        results.append(sf.check(cascade, later))
    assert not too_many([checked.quality < 0.9 for checked in results], 0.9)
    assert np.mean([checked.deferral_rate for checked in results]) < 0.5

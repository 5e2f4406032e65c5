"""The search's sums, against the decisions that run."""

import numpy as np
import pytest

from smallfirst.cascade.replay_runner import ReplayRunner
from smallfirst.fitting.search_and_certify import Candidates
from smallfirst.recording.replay import load_replay
from smallfirst.rules.rule_registry import make_rule
from tests.support.helpers import imported, simulated
from tests.support.populations import with_middle


def test_a_trials_loss_and_cost_are_those_of_its_chain(tmp_path):
    replay = load_replay(imported(tmp_path, with_middle(simulated(200))))
    trials = Candidates(replay, make_rule("chow-sum"), None, 0).trials
    source = ReplayRunner(replay)
    lengths = set()
    for index in np.linspace(0, len(trials.cost) - 1, 150).astype(int).tolist():
        chain = trials.chain(index)
        outcome = source.outcome(chain.stages(replay))
        lengths.add(len(chain.models))
        assert trials.loss[index] == pytest.approx(np.mean(replay.quality[-1] - outcome.quality))
        assert trials.cost[index] == pytest.approx(outcome.decisions.cost.mean())
        assert trials.deferred[index] == pytest.approx(np.mean(outcome.decisions.stage > 0))
    assert lengths == {1, 2, 3, 4}

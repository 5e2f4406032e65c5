"""The promise, judged on the whole population that each sample was drawn from."""

import numpy as np
import pytest

import smallfirst as sf
from smallfirst.cascade.replay_runner import ReplayRunner
from smallfirst.cascade.target import Target
from smallfirst.fitting import certification, split
from smallfirst.fitting.candidate_chains import Chain
from smallfirst.fitting.candidate_order import every_threshold
from smallfirst.fitting.rule_fitting import Gates
from smallfirst.recording.replay import load_replay
from smallfirst.rules.rule_registry import make_rule
from smallfirst.stats.betting_test import above_zero
from tests.support.helpers import SHARED, imported, needs_shared_data, simulated
from tests.support.populations import with_embeddings, with_middle
from tests.support.resampling import TARGET, drawn, fitted_on_draws, resampled, too_many

LOOSE = Target(kind="keep", value=0.95, confidence=0.8)  # misses are then frequent enough to count


@pytest.fixture(scope="module")
def two_models(tmp_path_factory):
    return load_replay(imported(tmp_path_factory.mktemp("population"), simulated(8000, large=0.98)))


@pytest.mark.slow
@pytest.mark.parametrize("fault", [None, "rows leak", "the bound is weakened"])
def test_the_default_rule_keeps_the_promise_and_would_not_with_a_fault(two_models, monkeypatch, fault):
    if fault == "rows leak":
        monkeypatch.setattr(split, "cut", lambda rows, *_: split.Split(rows, rows))
    if fault == "the bound is weakened":
        monkeypatch.setattr(
            certification, "above_zero", lambda values, alpha, *rest: above_zero(values, 2.5 * alpha, *rest)
        )
    broke, cost = resampled(with_embeddings(two_models, 96, 1.0), 900, 60, LOOSE)
    assert too_many(broke, LOOSE.confidence) == (fault is not None)
    assert cost.mean() < 0.75  # writing the large model alone would never break it either


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "value", "rule"), [("keep", 0.95, "chow-sum"), ("max-drop", 0.05, "chow-average"), ("keep", 0.95, "auto")]
)
@pytest.mark.simulation
def test_the_promise_holds_where_few_rows_or_none_learn(two_models, kind, value, rule):
    broke, cost = resampled(two_models, 400, 80, Target(kind=kind, value=value, confidence=0.8), rule)
    assert not too_many(broke, 0.8)
    assert cost.mean() < 0.75


@pytest.mark.slow
@pytest.mark.simulation
def test_the_promise_holds_for_chains(tmp_path):
    population = load_replay(imported(tmp_path, with_middle(simulated(4000, large=0.98))))
    broke, cost = resampled(population, 400, 60, LOOSE, "chow-sum")
    assert not too_many(broke, 0.8)
    assert cost.mean() < 0.6


@pytest.mark.slow
@needs_shared_data
@pytest.mark.simulation
def test_the_bound_is_tight_enough_to_save_on_real_outputs(tmp_path):
    recording = sf.import_(SHARED / "recorded" / "mmlu_nine_models.jsonl", tmp_path / "r")
    broke, cost = resampled(load_replay(recording, ["gpt-4o-mini", "gpt-4o"]), 1000, 40, rule="chow-sum")
    assert not too_many(broke, TARGET.confidence)
    assert cost.mean() <= 0.42


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_the_short_line_ends_where_testing_every_threshold_would(tmp_path, seed):
    rows = drawn(load_replay(imported(tmp_path, simulated(200))), 250, seed)
    [gate] = Gates(make_rule("chow-sum"), rows, seed, per_cost=True).after(0)
    source = ReplayRunner(rows)
    whole = [Chain(0, gate, deferred, Chain(1)) for deferred in gate.ranking.cuts[::-1].tolist()]
    short = every_threshold(gate, source)
    assert len(short) < len(whole) / 2
    ends = [certification.passing_chains(line, source, TARGET, seed)[-1].deferred for line in (whole, short)]
    assert ends[0] == ends[1]


def clips(rows):
    """A fifth are ten times as long as the others, and only on those does the small model err."""
    random = np.random.default_rng(0)
    lines = []
    for number in range(rows):
        words = 50 if number % 5 == 0 else 5
        wer = random.choice([0.1, 0.2, 1.2], p=[0.5, 0.48, 0.02]) if words == 50 else 0.0
        small = {"text": "s", "logprobs": [-wer - random.random() / 2], "quality": max(1 - wer, 0), "value": wer}
        large = {"text": "l", "quality": 1, "value": 0, "weight": words, "cost": 1}
        outputs = {"small": small | {"weight": words, "cost": 0.1}, "large": large}
        lines.append({"id": str(number), "prompt": f"clip {number}", "metric": "wer", "outputs": outputs})
    return lines


@pytest.mark.slow
def test_under_wer_the_promise_is_about_the_corpus(tmp_path):
    lines = clips(1500)
    recording = imported(tmp_path, lines)
    population = load_replay(recording)
    assert population.quality[0].mean() > 0.96  # by the mean over clips, the small model alone would do
    small = [line["outputs"]["small"] for line in lines]
    errors = np.array([output["value"] * output["weight"] for output in small])
    words = sum(output["weight"] for output in small)
    corpus_wers = []
    for cascade in fitted_on_draws(population, 800, 8, rule="chow-sum"):
        assert cascade.verdict == "cascade"
        kept = np.array([output["logprobs"][0] for output in small]) > cascade.to_dict()["stages"][0]["threshold"]
        corpus_wers.append(errors[kept].sum() / words)
    assert not too_many(np.array(corpus_wers) > 0.05, TARGET.confidence)
    assert sf.check(cascade, recording).quality == pytest.approx(1 - corpus_wers[-1])

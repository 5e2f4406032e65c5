"""Samples and verdicts: recorded, costed, bought by `fit`, and the same when live."""

import math

import numpy as np
import pytest

import smallfirst as sf
from smallfirst.cascade.runtime.paid_signals import verdict_in
from smallfirst.core.output import Output
from smallfirst.core.output_table import Outputs
from smallfirst.recording.replay import load_replay
from smallfirst.rules.answer_similarity import Likeness
from smallfirst.rules.consistency import Consistency
from smallfirst.rules.rule import scores, voted
from tests.support.helpers import chat, cli, imported
from tests.support.parity import assert_parity
from tests.support.serving import write_config
from tests.support.upstream import Upstream, answer, doubt

TEXTS = [f"{n} + 7" for n in range(100, 300)]
NEW = [{"messages": chat(f"{n} + 8")} for n in range(100, 130)]
PAIR = ["small", "large"]


@pytest.fixture(scope="module")
def server():
    with Upstream() as upstream:
        yield upstream


def configured(folder, server, **names):
    config = write_config(folder / "models.toml", server.url, "logprobs = false", **names)
    checker = (
        f'[models.checker]\nmodel = "openai:checker"\nbase_url = "{server.url}"\nprices.per_million_input_tokens = 1'
    )
    config.write_text(f"{config.read_text()}\n{checker}")
    return config


@pytest.fixture(scope="module")
def recorded(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("extras")
    sf.record(
        TEXTS, PAIR, folder / "r", config=configured(folder, server), samples=5, verifier="checker", batch_size=64
    )
    return folder / "r"


@pytest.mark.slow
def test_samples_come_in_one_call_whose_input_is_paid_once(recorded, server):
    assert sum(body.get("n") == 5 for body in server.asked("small")) == 200
    output = next(iter(load_replay(recorded).outputs[0]))
    assert (len(output.samples), output.logprobs) == (5, None)
    assert (output.sample_setup_cost, output.sample_cost) == pytest.approx((7 * 100 / 1e6, 3 * 200 / 1e6))
    before = len(server.requests)
    sf.record(TEXTS, PAIR, recorded, config=recorded.with_name("models.toml"), samples=5, verifier="checker")
    assert len(server.requests) == before


@pytest.mark.parametrize(("limit", "sample"), [(2, "It is"), (17, "")])
def test_a_sample_that_was_cut_off_counts_only_under_a_labels_limit(server, tmp_path, limit, sample):
    config = configured(tmp_path, server)
    text = "1 + 1 small:length"
    recording = sf.record([text], PAIR, tmp_path / "r", config=config, samples=2, max_new_tokens=limit)
    assert next(iter(load_replay(recording).outputs[0])).samples == [sample] * 2


def test_a_server_that_ignores_n_is_asked_once_for_each_sample(server, tmp_path):
    recording = sf.record(TEXTS[:5], PAIR, tmp_path / "r", config=configured(tmp_path, server, small="one"), samples=3)
    assert len(server.asked("one")) == 5 * (1 + 3)
    for output in load_replay(recording).outputs[0]:
        assert (len(output.samples), output.sample_setup_cost) == (3, 0)
        assert output.sample_cost == pytest.approx((7 * 100 + 3 * 200) / 1e6)


def test_max_spend_covers_samples(server, tmp_path):
    config = configured(tmp_path, server)
    sf.record(TEXTS[:5], PAIR, tmp_path / "r", config=config)
    before = len(server.requests)
    result = cli("record", tmp_path / "r", "-m", "small", "-c", config, "--samples", 100, "--max-spend", 1)
    assert ("Stopped at --max-spend" in result.err, len(server.requests)) == (True, before)


def test_consistency_is_the_share_that_agree_and_a_majority_can_overrule():
    outputs = Outputs.of(
        [
            Output("a", samples=["a", "b", "A."]),
            Output("a", samples=["b", "b", ""]),
            Output("a", samples=["b", "c", "d"]),
            Output("a", samples=["a"]),
        ]
    )
    assert scores(Consistency(3), outputs).tolist() == pytest.approx([2 / 3, 0, 0, -math.inf])
    assert scores(Consistency(3, votes=True), outputs).tolist() == pytest.approx([2 / 3, 1 / 3, 0, -math.inf])
    assert (voted(Consistency(3, votes=True), outputs), voted(Consistency(3), outputs)) == ({1: "b"}, {})
    graded = Outputs.of([Output("red big house", samples=["red big barn"])])
    assert scores(Consistency(1, likeness=Likeness("f1")), graded) == pytest.approx([2 / 3])


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        (Output("Yes."), 1),
        (Output("**no**"), 0),
        (Output("<think>yes?</think>Verdict: no"), 0),
        (Output("No, it is 12."), 0),
        (Output("No doubt it is right"), None),
        (Output("It is hard to say."), None),
        (Output("yes", [math.log(0.6)], ["yes"]), 0.8),
        (Output("no", [math.log(0.6)], [" No"]), 0.2),
        (Output(error="down"), None),
    ],
)
def test_verdicts_are_read_as_models_write_them(reply, verdict):
    assert verdict_in(reply) == pytest.approx(verdict)


def test_compare_shows_quality_against_cost_with_the_samples_counted(tmp_path):
    def line(n):
        wrong = n % 4 == 0
        small = {"text": "b" if wrong else "a", "samples": ["c" if wrong else "a"] * 4, "cost": 1, "sample_cost": 0.5}
        return {"prompt": f"q{n}", "references": ["a"], "outputs": {"small": small, "large": {"text": "a", "cost": 10}}}

    comparison = sf.compare(imported(tmp_path, list(map(line, range(100)))), rules=["consistency"])
    costs = {name: result.cost_to_keep(1) for name, result in comparison.rules.items()}
    assert costs == pytest.approx(
        {"random": 1.1, "oracle": 0.35, "consistency": 0.55, **{f"consistency-{n}": 0.35 + 0.05 * n for n in (1, 2, 3)}}
    )
    assert "share of the cost of large to keep" in str(comparison)


@pytest.mark.slow
def test_fit_chooses_the_samples_and_the_majority_and_they_pass_the_parity_test(recorded, server, tmp_path):
    cascade = sf.fit(recorded, rule="consistency", keep=0.9)
    first = cascade.to_dict()["stages"][0]
    assert (first["rule"], first["majority"], first["samples"] < 5) == ("consistency", True, True)
    cascade.save(tmp_path / "c")
    configured(tmp_path, server)
    answers = assert_parity(tmp_path / "c", NEW, PAIR, tmp_path, samples=5)
    overruled = [
        (row, given) for row, given in zip(NEW, answers, strict=True) if doubt(row["messages"][0]["content"]) > 0.9
    ]
    assert (
        [(given.model, given.text) for _, given in overruled]
        == [("small", answer("large", row["messages"][0]["content"])) for row, _ in overruled]
        != []
    )


@pytest.mark.slow
def test_auto_buys_a_verifier_that_repays_its_cost_and_it_passes_the_parity_test(recorded, server, tmp_path):
    cascade = sf.fit(recorded, keep=0.9)
    assert cascade.to_dict()["stages"][0]["verifier"] == "checker"
    cascade.save(tmp_path / "c")
    configured(tmp_path, server)
    answers = assert_parity(tmp_path / "c", NEW, PAIR, tmp_path, verifier="checker")
    assert all(given.cost > (1100 if given.deferred else 100) * 13 / 1e6 for given in answers)


@pytest.mark.slow
def test_auto_leaves_a_signal_that_costs_more_than_it_saves(tmp_path):
    random = np.random.default_rng(0)

    def line(n):
        sure = random.beta(4, 1)
        right = random.random() < sure
        small = {"text": "a" if right else "b", "logprobs": [math.log(sure)], "samples": ["a"] * 2, "cost": 0.1}
        return {
            "prompt": f"q{n}",
            "outputs": {"small": small | {"sample_cost": price}, "large": {"text": "a", "cost": 1}},
        }

    rules = {}
    for price in (0.001, 0.9):
        rules[price] = sf.fit(imported(tmp_path, list(map(line, range(900))), f"at-{price}")).to_dict()["stages"][0][
            "rule"
        ]
    assert rules == {0.001: "consistency", 0.9: "auto"}

"""Route, then defer."""

import json
import zlib

import numpy as np
import pytest
import scipy.stats

import smallfirst as sf
from smallfirst.core.output import Output
from smallfirst.fitting import fit_cascade as fitting
from smallfirst.recording.replay import load_replay
from smallfirst.rules.proxy_router import Router
from smallfirst.rules.rule_registry import make_rule
from tests.support.helpers import cli, imported, read_lines, simulated, write_lines
from tests.support.resampling import TARGET, drawn, on_population
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.slow


def hardness(prompt):
    return prompt.count("river") / 12


def small_answer(prompt):
    """Wrong on prompts that are mostly "river", and on a tenth of the others, which only its log-prob shows."""
    slips = zlib.crc32(prompt.encode()) % 10 == 0
    wrong = hardness(prompt) > 0.6 or slips
    return {"text": "no" if wrong else "yes", "logprobs": [-3.0 if wrong else -0.1]}


def lines(rows, start=0, small_cost=0.3, logprobs=True):
    random, found = np.random.default_rng(start), []
    for number in range(start, start + rows):
        share = random.choice([0.05, 0.95], p=[0.6, 0.4])
        prompt = " ".join([*random.choice(["river", "sky"], 12, p=[share, 1 - share]), str(number)])
        small = small_answer(prompt)
        small |= {"quality": int(small["text"] == "yes"), "cost": small_cost} | (
            {} if logprobs else {"logprobs": None, "text": None}
        )
        outputs = {"small": small, "large": {"text": "yes", "quality": 1, "cost": 1.0}}
        found.append({"id": f"q{number}", "prompt": prompt, "outputs": outputs})
    return found


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("route")
    recording = imported(folder, lines(300))
    sf.Proxy.fit(recording, ["small", "large"], ["gain"], encoder=tiny_model("bert-regressor")).save(folder / "p")
    return folder / "p"


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    return imported(tmp_path_factory.mktemp("others"), lines(900, start=1000))


def test_both_halves_together_are_cheaper_than_either(proxy, others):
    both, routed = (sf.fit(others, keep=0.97, proxy=proxy, rule=rule) for rule in ("auto", "proxy"))
    assert both.expected.cost < min(routed.expected.cost, sf.fit(others, keep=0.97).expected.cost) - 0.05
    first, last = both.to_dict()["stages"]
    assert (first["rule"], first["skip"]["target"], "skip" in last) == ("auto", "gain", False)
    assert both.expected.stages[0].sees == pytest.approx(1 - both.expected.proxy.skips)
    assert "Beside that cost, the proxy takes" in str(both)


def test_the_proxys_cost_is_counted_and_a_dear_one_is_left_out(proxy, others, tmp_path):
    fit = ["fit", others.path, "--proxy", proxy, "--json", "-o", tmp_path / "c", "--proxy-cost"]
    expected = cli(*fit, 0.01).json["expected"]
    small, large = (stage["sees"] for stage in expected["stages"])
    assert expected["cost"] == pytest.approx(0.01 + 0.3 * small + large)
    assert expected["proxy"]["cost_share"] == pytest.approx(0.01 / expected["cost"])
    dear = cli(*fit, 0.5)
    assert [set(stage) & {"skip"} for stage in dear.json["stages"]] == [set(), set()]
    assert "The proxy is left out" in dear.err


def test_costs_in_seconds_hold_the_proxys_time(proxy, tmp_path):
    timed = lines(600, start=1000)
    for output in (output for line in timed for output in line["outputs"].values()):
        output["seconds"] = output.pop("cost")
    expected = sf.fit(imported(tmp_path, timed), proxy=proxy).expected
    assert expected.proxy.seconds > 0
    assert expected.cost == pytest.approx(
        expected.proxy.seconds + 0.3 * expected.stages[0].sees + expected.deferral_rate
    )


@pytest.mark.parametrize("target", [{"keep": 0.85}, {"budget": 0.7}, {"defer": 0.45}])
def test_a_recording_without_logprobs_or_answers_gives_a_pure_router(proxy, tmp_path, target):
    cascade = sf.fit(imported(tmp_path, lines(900, start=1000, logprobs=False)), proxy=proxy, **target)
    expected, first = cascade.expected, cascade.to_dict()["stages"][0]
    assert (first["rule"], first["threshold"]) == ("proxy", first["skip"]["threshold"])
    assert expected.stages[0].sees == expected.stages[0].answers
    assert expected.quality > 0.85
    assert expected.cost <= target.get("budget", 0.72)
    assert expected.deferral_rate <= target.get("defer", 1)


def test_rows_that_the_proxy_learned_from_certify_nothing(proxy, tmp_path):
    cascade = sf.fit(imported(tmp_path, lines(300) + lines(300, start=1000)), keep=0.9, proxy=proxy)
    assert (cascade.to_dict()["learning_rows"], cascade.expected.rows) == (240, 360)
    assert cascade.expected.proxy
    only_learned = cli(
        "fit", imported(tmp_path, lines(300), "own").path, "--keep", 0.99, "--proxy", proxy, "-o", tmp_path / "c"
    )
    assert "It learned from 240 of the 300 rows" in only_learned.err


def test_a_proxy_is_left_out_where_what_it_learned_from_keeps_coming(proxy, tmp_path, caplog):
    again = [line | {"id": f"{line['id']}-{n}"} for line in lines(5) for n in range(20)]
    assert sf.fit(imported(tmp_path, again + lines(600, start=1000)), keep=0.9, proxy=proxy).expected.proxy is None
    assert "come again and again" in caplog.text


def test_a_saved_cascade_skips_the_same_inputs_live_as_in_check(proxy, others, tmp_path, fake, monkeypatch):
    def answer(engine, example):
        fake.calls.append((engine.model, example.prompt))
        own = small_answer(example.prompt) if engine.model == "small" else {"text": "yes"}
        return Output(**own, seconds=0.0, input_tokens=1)

    monkeypatch.setattr(fake, "_output", answer)
    sf.fit(others, keep=0.97, proxy=proxy, proxy_cost=0.01).save(tmp_path / "c")
    config = tmp_path / "models.toml"
    config.write_text(
        "".join(
            f'[models.{name}]\nmodel = "fake:{name}"\nprices.per_million_input_tokens = {price}\n'
            for name, price in (("small", 3e5), ("large", 1e6))
        )
    )
    new = lines(100, start=5000)
    checked = sf.check(tmp_path / "c", imported(tmp_path, new))
    summary = sf.run(tmp_path / "c", write_lines(tmp_path / "in.jsonl", new), tmp_path / "out.jsonl", config=config)
    assert [line["id"] for line in read_lines(tmp_path / "out.jsonl") if line["deferred"]] == checked.deferred
    assert summary.cost / 100 == pytest.approx(checked.cost)
    assert sum(model == "small" for model, _ in fake.calls) == round(100 * checked.to_dict()["stages"][0]["sees"]) < 75
    saved = json.loads((tmp_path / "c" / "cascade.json").read_text())
    saved["stages"][0]["skip"]["threshold"] -= 1
    (tmp_path / "c" / "cascade.json").write_text(json.dumps(saved))
    assert "edited" in cli("check", tmp_path / "c", others.path).err


@pytest.mark.simulation
def test_the_promise_holds_with_a_proxy(proxy, tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "OTHER_KEEPS", ())
    population = load_replay(imported(tmp_path, simulated(4000, large=0.98, small_cost=0.4)))
    noise = np.random.default_rng(0).normal(size=len(population))
    population = population.with_routing(population.quality[0] + noise / 2, np.zeros(len(population)))
    router, target = Router.of(sf.Proxy.load(proxy).predictor), TARGET.model_copy(update={"confidence": 0.8})
    cascades = [
        fitting.fit_cascade(
            drawn(population, 400, seed), fitting.FitOptions(target, make_rule("chow-sum"), seed, router)
        ).cascade
        for seed in range(60)
    ]
    broke = sum(on_population(one, population)[0] < 0.95 * population.quality[1].mean() for one in cascades)
    assert scipy.stats.binomtest(int(broke), 60, 0.2, alternative="greater").pvalue > 0.05
    assert sum(one.expected.proxy is not None for one in cascades) > 45


def test_the_rule_proxy_needs_one(others, tmp_path):
    assert "Give one with --proxy" in cli("fit", others.path, "--rule", "proxy", "-o", tmp_path / "c").err

import json

import numpy as np
import pytest
import scipy.stats

import smallfirst as sf
from smallfirst.cascade.replayed import Replayed
from smallfirst.cascade.target import Target
from smallfirst.fitting import fit as fitting
from smallfirst.recording.replay import load_replay
from smallfirst.rules.registry import make_rule
from tests.support.helpers import SHARED, cli, imported, needs_shared_data, simulated
from tests.support.resampling import drawn


def resampled(population, target, rule, rows, samples):
    """For each sample: whether the promise broke on the population, and the relative cost there."""
    truth, found = Replayed(population), []
    for seed in range(samples):
        outcome = truth.outcome(
            fitting.fit_cascade(drawn(population, rows, seed), target, make_rule(rule), seed).fitted.stages
        )
        broke = outcome.quality.mean() < target.factor * population.quality[-1].mean() - target.allowance
        found.append((broke, outcome.decisions.cost.mean() / population.cost[-1].mean()))
    return np.array(found).T


@pytest.fixture
def one_target(monkeypatch):
    monkeypatch.setattr(fitting, "OTHER_KEEPS", ())


def with_middle(lines):
    random = np.random.default_rng(1)
    for line in lines:
        sure = random.beta(2, 0.3)
        middle = {"text": "m", "logprobs": [np.log(sure)], "quality": int(random.random() < sure), "cost": 0.1}
        useless = {"text": "u", "logprobs": [-random.random()], "quality": int(random.random() < 0.3), "cost": 0.3}
        line["outputs"] = {"small": line["outputs"]["small"], "middle": middle, "useless": useless, **line["outputs"]}
    return lines


@pytest.mark.usefixtures("one_target")
@pytest.mark.parametrize(
    ("kind", "value", "rule", "models"),
    [
        ("keep", 0.95, "chow-sum", 2),
        ("max-drop", 0.05, "chow-average", 2),
        ("keep", 0.95, "auto", 2),
        ("keep", 0.95, "chow-sum", 4),
    ],
)
def test_the_promise_fails_no_more_often_than_its_confidence_allows(tmp_path, kind, value, rule, models):
    lines = simulated(4000, large=0.98)
    population = load_replay(imported(tmp_path, with_middle(lines) if models > 2 else lines))
    broke, cost = resampled(population, Target(kind=kind, value=value, confidence=0.8), rule, 400, 100)
    assert scipy.stats.binomtest(int(broke.sum()), 100, 0.2, alternative="greater").pvalue > 0.05
    assert cost.mean() < 0.75  # writing the large model alone would never break it either


@needs_shared_data
@pytest.mark.usefixtures("one_target")
def test_the_bound_is_tight_enough_to_save_on_real_outputs(tmp_path):
    recording = sf.import_(SHARED / "recorded" / "mmlu_nine_models.jsonl", tmp_path / "r")
    population = load_replay(recording, ["gpt-4o-mini", "gpt-4o"])
    broke, cost = resampled(population, Target(kind="keep", value=0.95, confidence=0.9), "chow-sum", 1000, 40)
    assert broke.sum() <= 7
    assert cost.mean() <= 0.42


@pytest.mark.parametrize("rule", ["chow-sum", "auto"])
@pytest.mark.parametrize(
    ("kind", "verdict", "models"),
    [
        ({"rows": 1500}, "cascade", ["small", "large"]),
        ({"rows": 1500, "skill": 0.1}, "single-model", ["small"]),
        ({"rows": 1500, "small_cost": 0.9}, "does-not-pay", ["large"]),
        ({"rows": 30}, "too-few-rows", ["large"]),
    ],
)
def test_the_four_verdicts(tmp_path, kind, verdict, models, rule):
    recording = imported(tmp_path, simulated(**kind))
    result = cli("fit", recording.path, "-o", tmp_path / "c", "--rule", rule, "--json").json
    assert (result["verdict"], [stage["model"] for stage in result["stages"]]) == (verdict, models)
    assert (result["rows_needed"] is not None) == (verdict == "too-few-rows")
    assert sf.Cascade.load(tmp_path / "c").to_dict() == result
    assert f"Verdict: {verdict}" in str(sf.Cascade.load(tmp_path / "c"))


def test_about_as_many_rows_as_it_asks_for_would_do(tmp_path):
    needed = sf.fit(imported(tmp_path, simulated(40)), rule="chow-sum").to_dict()["rows_needed"]
    assert 40 < needed < 1000
    verdicts = [
        sf.fit(imported(tmp_path, simulated(needed, seed), f"r{seed}"), rule="chow-sum").verdict for seed in range(10)
    ]
    assert verdicts.count("cascade") >= 6


def test_a_better_small_model_keeps_even_the_whole_quality(tmp_path):
    assert sf.fit(imported(tmp_path, simulated(900, large=0.5)), keep=1, rule="chow-sum").verdict == "single-model"


def test_check_counts_the_small_model_on_deferred_rows(tmp_path):
    lines = simulated(500)
    recording = imported(tmp_path, lines)
    fitted = cli("fit", recording.path, "-o", tmp_path / "c", "--rule", "chow-sum", "--json").json
    deferred = [sum(line["outputs"]["small"]["logprobs"]) < fitted["stages"][0]["threshold"] for line in lines]
    quality = np.mean(
        [line["outputs"]["large" if d else "small"]["quality"] for line, d in zip(lines, deferred, strict=True)]
    )
    expected = {
        "quality": quality,
        "deferral_rate": np.mean(deferred),
        "cost": 0.1 + np.mean(deferred),
        "large_cost": 1,
    }
    checked = cli("check", tmp_path / "c", recording.path, "--json")
    for found in (checked.json, fitted["expected"]):
        assert {key: found[key] for key in expected} == pytest.approx(expected)
    assert "no independent check" in checked.err


@pytest.mark.parametrize("rule", ["chow-sum", "auto", "random"])
@pytest.mark.parametrize(("target", "key", "limit"), [("defer", "deferral_rate", 0.3), ("budget", "cost", 0.5)])
def test_limits_are_met_even_where_scores_tie(tmp_path, rule, target, key, limit):
    lines = simulated(3000, large=1)
    for number, line in enumerate(lines):
        line["split"] = "test" if number % 2 else "train"
        line["outputs"]["small"]["logprobs"] = [float(round(sum(line["outputs"]["small"]["logprobs"])))]
    recording = imported(tmp_path, lines)
    cascade = sf.fit(recording, rule=rule, **{target: limit})
    assert limit - 0.002 < getattr(cascade.expected, key) <= limit + 1e-9
    assert getattr(sf.check(cascade, recording), key) == pytest.approx(limit, abs=0.05)


def test_a_limit_is_not_spent_where_it_buys_nothing(tmp_path):
    lines = simulated(500, large=1)
    for line in lines:
        line["outputs"]["small"]["quality"] = int(sum(line["outputs"]["small"]["logprobs"]) > -1)
    expected = sf.fit(imported(tmp_path, lines), defer=0.6, rule="chow-sum").expected
    assert expected.quality == 1
    assert expected.deferral_rate < 0.15


def test_test_rows_change_nothing(tmp_path):
    train = [{**line, "split": "train"} for line in simulated(600)]
    fits = []
    for seed in (1, 2):
        test = [{**line, "id": f"t{line['id']}", "split": "test"} for line in simulated(300, seed, large=seed / 3)]
        fits.append(sf.fit(imported(tmp_path, train + test, f"r{seed}")).to_dict())
    assert fits[0] == fits[1]


def test_copies_within_a_group_are_not_more_evidence(tmp_path):
    lines = [
        {**line, "id": f"{line['id']}-{copy}", "group": line["id"]} for line in simulated(30) for copy in range(30)
    ]
    assert sf.fit(imported(tmp_path, lines), rule="chow-sum").verdict == "too-few-rows"


def test_a_chain_drops_the_useless_model_and_beats_every_pair(tmp_path):
    recording = imported(tmp_path, with_middle(simulated(6000, large=0.99, small_cost=0.01)))
    chain = sf.fit(recording, keep=0.97)
    assert [stage["model"] for stage in chain.to_dict()["stages"]] == ["small", "middle", "large"]
    for first in ("small", "middle"):
        assert chain.expected.cost < sf.fit(recording, keep=0.97, models=[first, "large"]).expected.cost
    assert sum(stage.cost_share for stage in chain.expected.stages) == pytest.approx(1)
    assert "--keep 0.9 " in str(chain)


OWN_RULE = """
import numpy as np

class Worst:
    def fit(self, outputs, small_quality, large_quality):
        self.sign = np.sign(np.corrcoef([min(o.logprobs) for o in outputs], small_quality)[:1, 1])

    def score(self, outputs):
        return [self.sign[0] * min(output.logprobs) for output in outputs]
"""


def test_a_users_rule_is_compared_fitted_and_loaded_only_when_named(tmp_path, monkeypatch):
    (tmp_path / "own_rules.py").write_text(OWN_RULE)
    monkeypatch.chdir(tmp_path)
    recording, name = imported(tmp_path, simulated(900)), "own_rules:Worst"
    rules = sf.compare(recording, rules=[name, "chow-quantile-0"]).rules
    assert rules[name].auc_df == pytest.approx(rules["chow-quantile-0"].auc_df, abs=0.002)
    cascade = sf.fit(recording, rule=name)
    cascade.save("c")
    refused = cli("check", "c", recording.path)
    assert (refused.status, f"--rule {name}" in refused.err) == (2, True)
    assert cli("check", "c", recording.path, "--rule", name, "--json").json == sf.check(cascade, recording).to_dict()


def test_a_damaged_or_newer_cascade_gets_a_message(tmp_path):
    sf.fit(imported(tmp_path, simulated(900))).save(tmp_path / "c")
    file = tmp_path / "c" / "cascade.json"
    saved = json.loads(file.read_text())
    stateless = [{**saved["stages"][0], "state": {}}, saved["stages"][1]]
    for change, message in [
        ({"format_version": 9}, "format version 9, which is newer"),
        ({"stages": saved["stages"][:1]}, "every stage but the last"),
        ({"stages": stateless}, "stages have been edited"),
        ({"arrays": "../other"}, "is damaged: arrays"),
        ({"arrays": f"arrays-{'0' * 16}.safetensors"}, "missing or damaged"),
    ]:
        file.write_text(json.dumps(saved | change))
        with pytest.raises(sf.SmallfirstError, match=message):
            sf.Cascade.load(tmp_path / "c")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--keep", "95"], "such as 0.95"),
        (["--keep", "nan"], "--keep is nan"),
        (["--keep", "0.9", "--budget", "0.5"], "Give only one"),
        (["--confidence", "1"], "--confidence is 1"),
        (["--budget", "0.01"], "the cheapest model alone costs 0.1"),
        (["--rule", "oracle"], "cannot run live"),
        (["--rule", "margin"], "needs runner-up log-probs"),
        (["-m", "large"], "needs two models"),
    ],
)
def test_mistakes_get_status_2(tmp_path, arguments, message):
    result = cli("fit", imported(tmp_path, simulated(50)).path, "-o", tmp_path / "c", *arguments)
    assert result.status == 2
    assert message in result.err
    assert not (tmp_path / "c").exists()


@pytest.mark.usefixtures("one_target")
@pytest.mark.parametrize("rare", [0, 3000])
def test_the_promise_holds_where_inputs_repeat(tmp_path, rare):
    """Half of the traffic, or all of it, is ten inputs. On one of them the small model is sure and wrong."""
    frequent = simulated(10, seed=5, large=1)
    for number, line in enumerate(frequent):
        line["outputs"]["small"] |= {"logprobs": [-0.001 * (number + 1)], "quality": int(number != 5)}
    copies = [{**line, "id": f"{line['id']}-{copy}"} for line in frequent for copy in range(300)]
    population = load_replay(imported(tmp_path, copies + simulated(rare, large=1)))
    broke, _ = resampled(population, Target(kind="keep", value=0.95, confidence=0.9), "auto", 900, 40)
    assert broke.sum() <= 6

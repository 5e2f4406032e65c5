import json

import numpy as np
import pytest

import smallfirst as sf
from smallfirst.recording.replay import load_replay
from tests.support.helpers import cli, imported, simulated
from tests.support.populations import with_middle
from tests.support.resampling import fitted_on_draws, resampled


@pytest.mark.slow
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


@pytest.mark.slow
def test_about_as_many_rows_as_it_asks_for_would_do(tmp_path):
    needed = sf.fit(imported(tmp_path, simulated(40)), rule="chow-sum").to_dict()["rows_needed"]
    assert 40 < needed < 1000
    verdicts = [
        sf.fit(imported(tmp_path, simulated(needed, seed), f"r{seed}"), rule="chow-sum").verdict for seed in range(10)
    ]
    assert verdicts.count("cascade") >= 6


@pytest.mark.slow
def test_a_better_small_model_keeps_even_the_whole_quality(tmp_path):
    assert sf.fit(imported(tmp_path, simulated(900, large=0.5)), keep=1, rule="chow-sum").verdict == "single-model"


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_copies_within_a_group_are_not_more_evidence(tmp_path):
    lines = [
        {**line, "id": f"{line['id']}-{copy}", "group": line["id"]} for line in simulated(30) for copy in range(30)
    ]
    assert sf.fit(imported(tmp_path, lines), rule="chow-sum", cache=False).verdict == "too-few-rows"


@pytest.mark.slow
def test_a_chain_drops_the_useless_model_and_beats_every_pair(tmp_path):
    recording = imported(tmp_path, with_middle(simulated(6000, large=0.99, small_cost=0.01)))
    chain = sf.fit(recording, keep=0.97)
    assert [stage["model"] for stage in chain.to_dict()["stages"]] == ["small", "middle", "large"]
    for first in ("small", "middle"):
        assert chain.expected.cost < sf.fit(recording, keep=0.97, models=[first, "large"]).expected.cost
    spent = [price * stage.sees for price, stage in zip((0.01, 0.1, 1), chain.expected.stages, strict=True)]
    assert [stage.cost_share for stage in chain.expected.stages] == pytest.approx(np.array(spent) / sum(spent))
    assert "--keep 0.9 " in str(chain)


OWN_RULE = """
import numpy as np

class Worst:
    def fit(self, outputs, small_quality, large_quality):
        self.sign = np.sign(np.corrcoef([min(o.logprobs) for o in outputs], small_quality)[:1, 1])

    def score(self, outputs):
        return [self.sign[0] * min(output.logprobs) for output in outputs]
"""


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_damaged_or_newer_cascade_gets_a_message(tmp_path):
    sf.fit(imported(tmp_path, simulated(900))).save(tmp_path / "c")
    file = tmp_path / "c" / "cascade.json"
    saved = json.loads(file.read_text())
    stateless = [{**saved["stages"][0], "state": {}}, saved["stages"][1]]
    for change, message in [
        ({"format_version": 9}, "format version 9, which is newer"),
        ({"stages": saved["stages"][:1]}, "every stage but the last"),
        ({"stages": stateless}, "been edited"),
        ({"arrays": "../other"}, "is damaged: arrays"),
    ]:
        file.write_text(json.dumps(saved | change))
        with pytest.raises(sf.SmallfirstError, match=message):
            sf.Cascade.load(tmp_path / "c")
    file.write_text(json.dumps(saved))
    (tmp_path / "c" / saved["arrays"]).unlink()
    with pytest.raises(sf.SmallfirstError, match="missing or damaged"):
        sf.Cascade.load(tmp_path / "c")


@pytest.mark.slow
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
        (["--rule", "agreement"], "needs a third model"),
        (["-m", "large", "--student", "none"], "needs two models"),
    ],
)
def test_mistakes_get_status_2(tmp_path, arguments, message):
    result = cli("fit", imported(tmp_path, simulated(50)).path, "-o", tmp_path / "c", *arguments)
    assert result.status == 2
    assert message in result.err
    assert not (tmp_path / "c").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "rule"), [(300, "chow-sum"), (300, "auto")])
def test_the_alternatives_are_what_fit_finds_for_those_targets(tmp_path, rows, rule):
    recording = imported(tmp_path, simulated(rows))
    alternatives = sf.fit(recording, rule=rule, keep=0.995, seed=3).to_dict()["alternatives"]
    assert len({other["relative_cost"] for other in alternatives}) > 2
    for other in alternatives:
        cascade = sf.fit(recording, rule=rule, keep=other["keep"], seed=3)
        assert other["relative_cost"] == pytest.approx(cascade.expected.relative_cost)
        assert other["models"] == [stage.model for stage in cascade.expected.stages]


@pytest.mark.slow
def test_models_in_the_wrong_order_get_a_hint(tmp_path):
    recording = imported(tmp_path, simulated(200))
    reversed_order = cli("fit", recording.path, "-o", tmp_path / "c", "-m", "large", "-m", "small").err
    assert "large costs 10 times as much as small" in reversed_order
    assert "-m small -m large" in reversed_order
    assert "order" not in cli("fit", recording.path, "-o", tmp_path / "c").err


@pytest.mark.slow
@pytest.mark.simulation
def test_more_rows_buy_about_what_fit_says(tmp_path):
    population = load_replay(imported(tmp_path, simulated(5000, large=0.98)))
    small = list(fitted_on_draws(population, 300, 25, rule="chow-sum"))
    forecasts = [cascade.to_dict()["more_rows"] for cascade in small if cascade.to_dict()["more_rows"]]
    said = np.mean([forecast["relative_cost"] for forecast in forecasts])
    with_few, with_more = (resampled(population, rows, 25, rule="chow-sum")[1].mean() for rows in (300, 1200))
    assert {forecast["rows"] for forecast in forecasts} == {1200}
    assert abs(said - with_more) < (with_few - with_more) / 2
    assert "with 1,200 rows" in "".join(map(str, small))

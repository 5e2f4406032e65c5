import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import smallfirst as sf
from tests.support.helpers import cli, imported, simulated


@pytest.mark.slow
def test_json_matches_an_independent_computation(tmp_path):
    lines = simulated(400)
    result = cli("compare", imported(tmp_path, lines).path, "--json", "--runs", "2").json
    small, large = (np.array([line["outputs"][name]["quality"] for line in lines]) for name in ("small", "large"))
    assert result["models"]["small"]["quality"] == pytest.approx(small.mean())
    assert result["models"]["small"]["cost"] == pytest.approx(0.1)
    assert result["rules"]["random"]["auc_df"] == pytest.approx((small.mean() + large.mean()) / 2)
    for rule, score in [
        ("chow-sum", sum),
        ("chow-average", np.mean),
        ("chow-quantile-0.4", lambda x: np.quantile(x, 0.4)),
    ]:
        scores = np.array([score(line["outputs"]["small"]["logprobs"]) for line in lines])
        means = np.array([np.where(scores < cut, large, small).mean() for cut in [*sorted(scores), np.inf]])
        area, gap, found = np.trapezoid(means, dx=1 / 400), large.mean() - small.mean(), result["rules"][rule]
        assert found["auc_df"] == pytest.approx(area)
        assert found["apgr"] == pytest.approx((area - small.mean()) / gap)
        assert found["cpt80"] == pytest.approx(np.argmax(means >= small.mean() + 0.8 * gap - 1e-12) / 400, abs=1 / 400)
        assert found["auroc"] == pytest.approx(roc_auc_score(large > small, -scores))
        assert found["auc_df_interval"][0] < area < found["auc_df_interval"][1]
    assert max(result["rules"], key=lambda name: result["rules"][name]["auc_df"]) == "oracle"
    assert "transformers engine" in result["left_out"]["margin"]
    assert "--embeddings" in result["left_out"]["post-hoc-embed-1"]


def test_nothing_learns_from_test_rows(tmp_path):
    lines = simulated(600)
    for number, line in enumerate(lines):
        line["split"] = "test" if number % 3 else "train"
        if line["split"] == "test":  # here confidence means the opposite
            line["outputs"]["small"]["quality"] = int(sum(line["outputs"]["small"]["logprobs"]) < -0.2)
    comparison = sf.compare(imported(tmp_path, lines), rules=["post-hoc-quantile", "auto"], runs=1)
    assert comparison.rows == 400
    assert all(comparison.rules[name].apgr < 0.4 for name in ("post-hoc-quantile", "auto"))


def test_a_group_named_later_stays_on_one_side(tmp_path):
    lines = [
        {**line, "id": f"{line['id']}-{copy}", "prompt": f"{line['id']} {copy}", "Topic": line["id"]}
        for line in simulated(50)
        for copy in range(8)
    ]
    recording = imported(tmp_path, lines)
    alone, grouped = (
        sf.compare(recording, rules=["chow-sum"], group=group).rules["chow-sum"] for group in (None, "topic")
    )
    assert np.ptp(grouped.auc_df_interval) > 2 * np.ptp(alone.auc_df_interval)
    with pytest.raises(sf.SmallfirstError, match=r"no column 'speaker' to group by.*'Topic'"):
        sf.compare(recording, group="speaker")


def test_a_stock_phrase_in_every_group_leaves_the_interval_and_the_rules_that_learn(tmp_path):
    lines = [{**line, "group": number // 10} for number, line in enumerate(simulated(300))]
    thanks = [{**lines[0], "id": f"thanks-{talk}", "prompt": "Thank you.", "group": talk} for talk in range(30)]
    plain, polite = (
        sf.compare(imported(tmp_path, rows, name), rules=["chow-sum", "auto"], runs=1)
        for name, rows in (("plain", lines), ("polite", lines + thanks))
    )
    assert not polite.left_out
    widths = [np.ptp(one.rules["chow-sum"].auc_df_interval) for one in (plain, polite)]
    assert widths[0] < widths[1] < 2 * widths[0]  # its 30 copies are one sample


def test_missing_signals_defer_first_and_are_counted(tmp_path):
    lines = simulated(40)
    for number, line in enumerate(lines):
        line["outputs"]["large"]["quality"], line["outputs"]["small"]["quality"] = 1, int(number >= 10)
        if number < 10:
            del line["outputs"]["small"]["logprobs"]
    comparison = sf.compare(imported(tmp_path, lines), rules=["chow-sum", "auto"])
    assert comparison.rules["chow-sum"].auc_df == pytest.approx(comparison.rules["oracle"].auc_df)
    assert "10 outputs without a signal deferred first: chow-sum, auto" in str(comparison)


def test_there_is_no_gap_where_the_large_model_is_no_better(tmp_path):
    rules = cli("compare", imported(tmp_path, simulated(100, large=0.3)).path, "--rule", "chow-sum", "--json").json[
        "rules"
    ]
    assert [rules["chow-sum"][key] for key in ("apgr", "cpt50", "cpt80")] == [None] * 3


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 2, 11])
def test_very_few_rows_give_a_table_and_a_verdict(tmp_path, rows):
    recording = imported(tmp_path, simulated(rows))
    assert "chow-sum" in str(sf.compare(recording, runs=1, report=tmp_path / "report.html"))
    assert sf.fit(recording).verdict == sf.fit(recording, rule="chow-sum").verdict == "too-few-rows"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-m", "small", "-m", "lrage"], "Did you mean 'large'?"),
        (["-m", "small"], "compare takes two models"),
        (["--rule", "chow"], "Unknown rule 'chow'"),
        (["--rule", "chow-quantile-40"], "not between 0 and 1"),
        (["--runs", "0"], "--runs is 0"),
    ],
)
def test_mistakes_get_status_2(tmp_path, arguments, message):
    result = cli("compare", imported(tmp_path, simulated(5)).path, *arguments)
    assert result.status == 2
    assert message in result.err

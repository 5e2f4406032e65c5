"""Which calls of a log or a table become the recording, and what they cost."""

import datetime

import pandas as pd
import pytest

import smallfirst as sf
from smallfirst.recording.replay import load_replay
from tests.support.helpers import cli, write_lines
from tests.support.logs import call, exported, write_litellm_log

SUMMARISE = "Summarise the message in one line."


def imported(tmp_path, calls, *flags):
    return cli("import", write_lines(tmp_path / "in.jsonl", calls), "-o", tmp_path / "r", *flags)


def test_a_log_of_one_model_is_scored_as_agreement_with_it(tmp_path):
    pairs = [(f"Message {number % 50}", f"intent_{number % 40}") for number in range(120)]
    log = write_litellm_log(tmp_path / "in.jsonl", pairs, cost=0.002)
    replay = load_replay(sf.import_(log, tmp_path / "r"))
    assert (replay.measure, replay.quality.tolist(), replay.unit) == ("agreement", [[1] * 120], "money")
    assert (replay.outputs[0].values("text"), set(replay.cost[0])) == ([answer for _, answer in pairs], {0.002})


def test_mixed_tasks_are_listed_with_their_calls_and_costs_and_one_is_picked(tmp_path):
    calls = [call(n, system=f"Name the team for {name}.", cost=0.25) for n, name in enumerate(["Ann", "Bo", "Cy"] * 2)]
    calls += [call(number, system=SUMMARISE, cost=1) for number in (7, 8)]
    refused = imported(tmp_path, calls)
    dear, cheap = [line.split() for line in refused.err.splitlines() if line.startswith(("summarise-", "name-"))]
    assert (refused.status, dear[-2:], cheap[-2:], (tmp_path / "r").exists()) == (
        2,
        ["2", "$2.00"],
        ["6", "$1.50"],
        False,
    )
    for flags, rows in [([cheap[0]], 6), (["ONE line"], 2), ([cheap[0], "--task", dear[0]], 8), (["all"], 8)]:
        assert (imported(tmp_path, calls, "--task", *flags).status, len(sf.Recording(tmp_path / "r"))) == (0, rows)
    assert "is none of the tasks" in imported(tmp_path, calls, "--task", "absent").err
    assert "fits 2 tasks" in imported(tmp_path, calls, "--task", "the").err


def test_a_few_stray_calls_need_no_flag(tmp_path):
    result = imported(tmp_path, [*map(call, range(9)), call(9, system=SUMMARISE)])
    assert (result.status, "Taking only the task" in result.err, SUMMARISE in result.err) == (0, True, True)
    assert len(sf.Recording(tmp_path / "r")) == 9


def test_snapshots_are_one_model_and_other_models_are_left_out(tmp_path):
    names = ["gpt-4o-2024-08-06", "openai/gpt-4o-2024-11-20", *["gpt-4o-mini"] * 3]
    calls = [call(number, model=name, cost=0.1 if "mini" in name else 1) for number, name in enumerate(names)]
    warnings = imported(tmp_path, calls).err
    assert "not those to gpt-4o-mini (3 calls)" in warnings
    assert "gpt-4o-2024-08-06 (1 call), openai/gpt-4o-2024-11-20 (1 call) as one model, gpt-4o" in warnings
    for model, rows in [(None, 2), ("gpt-4o-mini", 3), ("gpt-4o-2024-08-06", 1)]:
        recording = sf.import_(tmp_path / "in.jsonl", tmp_path / "r", model=model)
        assert (recording.models, len(recording)) == ([model or "gpt-4o"], rows)
    assert "Unknown model" in imported(tmp_path, calls, "-m", "absent").err


def test_an_unknown_cost_is_never_zero(tmp_path):
    calls = [call(1, model="m-20260101", cost=3), call(2, model="m-20260101", cost=0, prompt_tokens=1000)]
    assert "has no cost for 1 answer" in imported(tmp_path, calls).err
    assert load_replay(tmp_path / "r").unit == "seconds"
    assert "no cost" not in imported(tmp_path, calls, "--cost", "m=7").err
    assert load_replay(tmp_path / "r").cost.tolist() == [[3, 7]]
    (tmp_path / "m.toml").write_text('[models.m]\nmodel = "openai:m"\nprices = { per_million_input_tokens = 2000 }')
    assert "no cost" not in imported(tmp_path, calls, "-c", tmp_path / "m.toml").err
    assert (load_replay(tmp_path / "r").cost.tolist(), sf.Recording(tmp_path / "r").models) == ([[3, 2]], ["m"])
    assert "Unknown model in --cost" in imported(tmp_path, calls, "--cost", "other=7").err


def test_since_keeps_later_calls_and_counts_the_others(tmp_path):
    calls = [*map(call, range(4)), call(5, startTime="01/02/2027")]
    result = imported(tmp_path, calls, "--since", "2026-11-01T00:02")
    assert "2 calls from before 2026-11-01 00:02 UTC; 1 call without a time" in result.err
    assert [line["id"] for line in exported(sf.Recording(tmp_path / "r"))] == ["chatcmpl-2", "chatcmpl-3"]
    with pytest.raises(sf.SmallfirstError, match="no call to import"):
        sf.import_(tmp_path / "in.jsonl", tmp_path / "r", since=datetime.date(2026, 11, 2))


def test_references_and_groups_come_from_a_calls_own_fields(tmp_path):
    calls = [call(1, metadata={"label": "account"}, end_user="u"), call(2, metadata={})]
    imported(tmp_path, calls, "--reference", "metadata.label", "--group", "end_user")
    first, second = exported(sf.Recording(tmp_path / "r"))
    assert (first["group"], first["outputs"]["gpt-4o"]["quality"], "references" in second) == ("u", 0, False)
    assert "No call has a field 'absent'" in imported(tmp_path, calls, "--reference", "absent").err


def test_a_table_with_a_template_two_models_and_references(tmp_path):
    (tmp_path / "in.csv").write_text("Ticket;Mini;GPT 4;Gold\nlost;007;007;007\nlate;;b;a\nodd;a;;a\n")
    flags = ["--answer", "mini", "--answer", "large=gpt 4", "--template", r"Team?\n{ticket}", "--reference", "gold"]
    result = cli("import", tmp_path / "in.csv", "-o", tmp_path / "r", *flags, "--cost", "mini=1", "--cost", "large=9")
    assert (result.status, "Skipped 1 call with no answer" in result.err) == (0, True)
    replay = load_replay(tmp_path / "r")
    assert (replay.quality.tolist(), replay.cost.tolist()) == ([[1, 0], [1, 0]], [[1, 1], [9, 9]])
    assert (replay.manifest.template.text, replay.requests[0].prompt) == ("Team?\n{ticket}", "Team?\nlost")


def test_a_frame_with_times_models_and_costs(tmp_path):
    frame = pd.DataFrame({"prompt": ["a", "b", "c"], "label": ["x", "y", None], "model": "m", "cost": 0.5})
    frame["time"] = pd.to_datetime(["2026-01-01", "2026-03-01", None])
    [line] = exported(sf.import_(frame, tmp_path / "r", answer="label", since="2026-02-01"))
    assert (line["prompt"], line["outputs"]) == ("b", {"m": {"text": "y", "cost": 0.5, "quality": 1}})
    priced = sf.import_(frame, tmp_path / "other", answer="large=label", costs={"large": 2})
    assert load_replay(priced).cost.tolist() == [[2, 2]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--answer", "absent"], "no column 'absent'"),
        (["--answer", "label", "--template", "{prompt} {label}"], "both an --answer and part of the input"),
        (["--answer", "label", "--answer", "label"], "Name each model once"),
        (["--template", "{prompt}"], "--template is for a table"),
        (["--answer", "label", "--since", "soon"], "Cannot read --since soon"),
    ],
)
def test_a_mistake_in_the_flags_is_named(tmp_path, flags, message):
    assert message in imported(tmp_path, [{"prompt": "a", "label": "b"}], *flags).err


def test_a_time_that_could_mean_two_days_is_named_and_not_guessed(tmp_path):
    rows = [{"prompt": "a", "label": "b", "date": date} for date in ("2026/11/02", "01/02/2026")]
    assert "line 2: the time '01/02/2026' is left out" in imported(tmp_path, rows, "--answer", "label").err
    assert [line.get("time") for line in exported(sf.Recording(tmp_path / "r"))] == ["2026-11-02T00:00:00+00:00", None]

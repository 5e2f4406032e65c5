import json
import logging
import os
import subprocess
import sys
import time

import pyarrow.parquet as pq
import pytest

import smallfirst as sf
from smallfirst.recording.writer import writing
from tests.support import fake_engine
from tests.support.fake_engine import sums
from tests.support.helpers import cli, read_lines, write_lines

MODELS = ["fake:small", "fake:large"]
pytestmark = pytest.mark.usefixtures("fake")


def exported(folder):
    sf.export(folder, folder.with_suffix(".jsonl"))
    return read_lines(folder.with_suffix(".jsonl"))


@pytest.mark.slow
def test_each_input_runs_once_with_one_model_in_memory(tmp_path, fake):
    rows = [*sums(300), {"id": "again", "prompt": "0 + 7", "reference": "8"}]
    fake.loaded = 0
    for _ in range(2):
        sf.record(rows, MODELS, tmp_path / "r")
    assert len(fake.calls) == len(set(fake.calls)) == 600
    assert fake.most_loaded == 1
    lines = exported(tmp_path / "r")
    assert [lines[row]["outputs"]["fake:large"]["quality"] for row in (0, -1)] == [1, 0]
    assert pq.read_table(tmp_path / "r" / "outputs" / "0-fake-small").num_rows == 300


@pytest.mark.slow
def test_more_rows_and_models_add_only_what_is_missing(tmp_path, fake):
    sf.record(sums(100), MODELS, tmp_path / "r", limit=20)
    sf.record(sums(100), MODELS, tmp_path / "r", limit=50)
    sf.record(sums(10, start=100), MODELS, tmp_path / "r")
    recording = sf.record(sums(5, start=100), ["fake:small", "fake:middle", "fake:large"], tmp_path / "r")
    assert recording.models == ["fake:small", "fake:middle", "fake:large"]
    assert (len(recording), len(fake.calls), len(set(fake.calls))) == (60, 180, 180)


def test_an_interruption_loses_no_finished_batch(tmp_path, fake):
    fake.fail_after = 120
    with pytest.raises(KeyboardInterrupt):
        sf.record(sums(80), MODELS, tmp_path / "r")
    fake.fail_after = None
    sf.record(sums(80), MODELS, tmp_path / "r")
    assert len(fake.calls) == 160


@pytest.mark.slow
def test_kills_leave_a_recording_that_finishes_to_the_same_result(tmp_path, fake):
    data = write_lines(tmp_path / "sums.jsonl", sums(400))
    command = [
        sys.executable,
        "-m",
        fake_engine.__name__,
        "record",
        data,
        "-m",
        MODELS[0],
        "-m",
        MODELS[1],
        "-o",
        tmp_path / "r",
    ]
    manifest = tmp_path / "r" / "manifest.json"
    for parts in (5, 33, 70):
        with subprocess.Popen(command, env={**os.environ, "FAKE_DELAY": "0.02"}) as process:
            while not manifest.exists() or json.loads(manifest.read_text())["parts_written"] < parts:
                assert process.poll() is None
                time.sleep(0.003)
            process.kill()
    sf.record(data, MODELS, tmp_path / "r")
    assert 0 < len(fake.calls) < 300
    sf.record(data, MODELS, tmp_path / "whole")
    assert exported(tmp_path / "r") == exported(tmp_path / "whole")
    assert pq.read_table(tmp_path / "r" / "outputs").num_rows == 800


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"precision": "int8"}, "signature of fake:small has changed: precision was 'exact' and is now 'int8'"),
        ({"max_new_tokens": 5}, "max_new_tokens was 128 and is now 5"),
        ({"template": "Q: {prompt}"}, "template of .* has changed: text was None"),
        ({"shots": 1}, "template of .* has changed: shots"),
        ({"metric": "bleu"}, "Unknown metric 'bleu'"),
        (
            {"data": [*sums(1), *({"id": f"s{n}", "prompt": f"other {n}"} for n in (1, 2))]},
            "holds other inputs under the same ids",
        ),
        ({"data": [{"question": "1"}]}, "no column"),
    ],
)
def test_a_refused_command_changes_nothing(tmp_path, change, message):
    arguments = {"data": sums(10), "models": MODELS, "out": tmp_path / "r"}
    sf.record(**arguments)
    before = exported(tmp_path / "r")
    with pytest.raises(sf.SmallfirstError, match=message):
        sf.record(**arguments | change)
    assert exported(tmp_path / "r") == before


def test_a_second_writer_and_a_foreign_folder_are_refused(tmp_path):
    with writing(tmp_path / "r"), pytest.raises(sf.SmallfirstError, match="Another process is writing"):
        sf.record(sums(3), MODELS, tmp_path / "r")
    with pytest.raises(sf.SmallfirstError, match="exists and is not a recording"):
        sf.record(sums(3), MODELS, tmp_path)


def test_new_references_or_another_metric_rescore_without_running(tmp_path, fake):
    sf.record(sums(10), MODELS, tmp_path / "r")
    decimals = [{**row, "reference": row["reference"] + ".0"} for row in sums(10)]
    for metric, expected in (("number", 1), ("exact", 0)):
        sf.record(decimals, MODELS, tmp_path / "r", metric=metric)
        assert sf.compare(tmp_path / "r", rules=["chow-sum"]).models["fake:large"].quality == expected
    assert len(fake.calls) == 20


@pytest.mark.slow
def test_without_references_results_say_agreement(tmp_path):
    prompts = [row["prompt"] for row in sums(400)]
    assert sf.compare(sf.record(prompts, MODELS, tmp_path / "r"), rules=["chow-sum"]).models["fake:large"].quality == 1
    for command in (["compare"], ["fit", "-o", tmp_path / "c"], ["check", tmp_path / "c"]):
        printed = cli(*command, tmp_path / "r").out
        assert "agreement" in printed
        assert "quality" not in printed
    sf.record(prompts, ["fake:larger"], tmp_path / "r")
    assert sf.compare(tmp_path / "r", rules=["chow-sum"]).agreement_with == "fake:larger"


def test_a_failed_small_model_defers_and_a_failed_large_one_is_left_out(tmp_path, caplog):
    rows = [*sums(20), {"prompt": "large only 1", "reference": "1"}, {"prompt": "refuse", "reference": "1"}]
    comparison = sf.compare(sf.record(rows, MODELS, tmp_path / "r"), rules=["chow-sum"])
    assert (comparison.rows, comparison.rules["chow-sum"].missing_signals) == (21, 1)
    assert "fake:small gave no output for 2 examples" in caplog.text
    assert "Leaving out 1 example" in caplog.text


def test_outputs_that_match_no_label_are_pointed_out(tmp_path, caplog):
    caplog.set_level(logging.INFO, "smallfirst")
    sf.record([{**row, "reference": "yes"} for row in sums(9)], MODELS, tmp_path / "r")
    assert "Scoring with the metric choice" in caplog.text
    assert "100% of the outputs of fake:small match no label" in caplog.text


def test_prices_turn_costs_into_money(tmp_path):
    (tmp_path / "models.toml").write_text(
        '[models.cheap]\nmodel = "fake:small"\nprices.per_hour = 3600\n'
        '[models.dear]\nmodel = "fake:large"\nprices.per_million_output_tokens = 1e6\n'
    )
    recording = sf.record(sums(10), ["cheap", "dear"], tmp_path / "r", config=tmp_path / "models.toml")
    comparison = sf.compare(recording, rules=["chow-sum"])
    assert comparison.cost_unit == "money"
    assert [model.cost for model in comparison.models.values()] == pytest.approx([0.001, 2])


def test_a_damaged_or_newer_recording_gets_a_message(tmp_path):
    sf.record(sums(10), MODELS, tmp_path / "r")
    part = next((tmp_path / "r" / "outputs").rglob("*.parquet"))
    part.write_bytes(part.read_bytes()[:-20])
    manifest = tmp_path / "r" / "manifest.json"
    text = manifest.read_text()
    for content, message in [
        (text, f"{part} is missing or damaged"),
        (text[:50], "manifest.json is damaged"),
        (text.replace('"part-', '"../part-'), "manifest.json is damaged"),
        (text.replace('"format_version": 3', '"format_version": 9'), "format version 9, which is newer"),
    ]:
        manifest.write_text(content)
        result = cli("compare", tmp_path / "r")
        assert (result.status, result.out) == (2, "")
        assert message in result.err


def test_adding_a_model_keeps_the_named_references_and_groups(tmp_path):
    rows = [{"prompt": row["prompt"], "answer": row["reference"], "user": "u"} for row in sums(10)]
    sf.record(rows, MODELS[:1], tmp_path / "r", reference="answer", group="user")
    sf.record(rows, MODELS[1:], tmp_path / "r")
    assert {key: exported(tmp_path / "r")[0][key] for key in ("references", "group")} == {
        "references": ["7"],
        "group": "u",
    }


def test_a_picked_metric_follows_the_references(tmp_path):
    rows = [{"prompt": row["prompt"], "answer": f"word{n}"} for n, row in enumerate(sums(10))]
    for reference, metric in ((None, "same"), ("answer", "exact")):
        sf.record(rows, MODELS, tmp_path / "r", reference=reference)
        assert exported(tmp_path / "r")[0]["metric"] == metric


def test_an_export_with_an_unscored_row_imports_again(tmp_path):
    recording = sf.record([*sums(10), {"prompt": "no reference"}], MODELS, tmp_path / "r", metric="f1")
    for inputs in (True, False):
        sf.export(recording, tmp_path / "out.jsonl", inputs=inputs)
        again = sf.import_(tmp_path / "out.jsonl", tmp_path / str(inputs))
        assert sf.compare(again, rules=["chow-sum"]).to_dict() == sf.compare(recording, rules=["chow-sum"]).to_dict()

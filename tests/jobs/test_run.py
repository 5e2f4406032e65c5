import csv
from pathlib import Path

import pytest

import smallfirst as sf
from tests.support.fake_engine import sums
from tests.support.helpers import cli, imported, read_lines, write_lines
from tests.support.tiny_models import BASE, SMALL, tiny_model

MODELS = ["fake:small", "fake:large"]


@pytest.fixture
def cascade(tmp_path, fake):
    sf.fit(sf.record(sums(500), MODELS, tmp_path / "fitted-on"), rule="chow-sum").save(tmp_path / "c")
    fake.calls.clear()
    return tmp_path / "c"


@pytest.mark.slow
def test_run_and_check_defer_the_same_and_only_those_reach_the_large_model(tmp_path, cascade, fake):
    rows = sums(700, start=1000)
    summary = sf.run(cascade, rows, tmp_path / "out.jsonl")
    lines = read_lines(tmp_path / "out.jsonl")
    deferred = [line["id"] for line in lines if line["deferred"]]
    assert [line["id"] for line in lines] == [row["id"] for row in rows]
    assert list(lines[0]) == ["id", "answer", "model", "deferred", "score", "cost", "tool_calls", "probability"]
    assert 0 < len(deferred) == summary.deferred == sum(model == "large" for model, _ in fake.calls) < 300
    checked = sf.check(cascade, sf.record(rows, MODELS, tmp_path / "r"))
    assert checked.deferred == deferred
    assert checked.cost == pytest.approx(summary.cost / 700)


@pytest.mark.slow
def test_run_resumes_after_a_half_written_line(tmp_path, cascade, fake):
    out, rows = tmp_path / "out.jsonl", sums(500)
    sf.run(cascade, rows, tmp_path / "whole.jsonl")
    fake.calls, fake.fail_after = [], 300
    with pytest.raises(KeyboardInterrupt):
        sf.run(cascade, rows, out)
    out.write_bytes(out.read_bytes()[:-9])
    fake.calls, fake.fail_after = [], None
    for _ in range(2):
        assert sf.run(cascade, rows, out).rows == 500
    assert sum(model == "small" for model, _ in fake.calls) == 500 - 127
    assert out.read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


@pytest.mark.slow
def test_run_never_mixes_in_another_input_cascade_or_file(tmp_path, cascade):
    out = tmp_path / "out.jsonl"
    sf.run(cascade, sums(5), out)
    before = out.read_bytes()
    with pytest.raises(sf.SmallfirstError, match="input has changed at row 3"):
        sf.run(cascade, [*sums(2), {"id": "s2", "prompt": "other"}], out)
    with pytest.raises(sf.SmallfirstError, match="written by another cascade"):
        sf.run(sf.fit(tmp_path / "fitted-on", defer=0.1), sums(5), out)
    data = write_lines(tmp_path / "data.jsonl", sums(5))
    with pytest.raises(sf.SmallfirstError, match="would be lost"):
        sf.run(cascade, data, data)
    assert (out.read_bytes(), read_lines(data)) == (before, sums(5))


@pytest.mark.slow
def test_a_bad_row_is_that_rows_error(tmp_path, cascade):
    (tmp_path / "in.jsonl").write_text('{"prompt": "1 + 1"}\n{oops\n{"prompt": "refuse"}\n{"prompt": "large only 3"}\n')
    result = cli("run", cascade, tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl")
    fine, malformed, refused, unsignalled = read_lines(tmp_path / "out.jsonl")
    assert (result.status, "in.jsonl, line 2" in result.err) == (2, True)
    assert (fine["id"], list(malformed), refused["error"]) == ("1", ["id", "error"], "large refuses this input.")
    assert "1 deferred for want of a signal" in result.out
    assert (unsignalled["answer"], unsignalled["deferred"], unsignalled["score"]) == ("3", True, None)


def test_a_cascade_carries_its_template_and_shots(tmp_path, fake):
    rows = [{"sum": row["prompt"], "reference": row["reference"]} for row in sums(60)]
    recording = sf.record(rows, MODELS, tmp_path / "r", template="Q: {sum}\nA:", shots=1)
    assert len(recording) == 59
    sf.fit(recording, defer=0).save(tmp_path / "c")
    shot = fake.calls[0][1].partition("\n\n")[0]
    loaded = sf.Cascade.load(tmp_path / "c")
    assert loaded("100 + 1") == loaded({"Sum": "100 + 1"}) == loaded.batch(["100 + 1"])[0]
    assert fake.calls[-1] == ("small", f"{shot}\n\nQ: 100 + 1\nA:")


@pytest.mark.slow
def test_imported_models_run_where_models_toml_says(tmp_path, fake):
    sf.export(sf.record(sums(300), MODELS, tmp_path / "r"), tmp_path / "e.jsonl")
    lines = [
        {**line, "outputs": dict(zip("sl", line["outputs"].values(), strict=True))}
        for line in read_lines(tmp_path / "e.jsonl")
    ]
    sf.fit(imported(tmp_path, lines), defer=0.2).save(tmp_path / "c")
    with pytest.raises(sf.SmallfirstError, match=r"outputs of s were imported.*models.toml"):
        sf.Cascade.load(tmp_path / "c")("1 + 1")
    (tmp_path / "m.toml").write_text('models.s.model = "fake:small"\nmodels.l.model = "fake:large"')
    assert sf.Cascade.load(tmp_path / "c", config=tmp_path / "m.toml")("large only 1 + 1").text == "2"


@pytest.mark.slow
def test_check_refuses_another_signature(tmp_path, cascade):
    with pytest.raises(sf.SmallfirstError, match="precision was 'exact' and is now 'int8'"):
        sf.check(cascade, sf.record(sums(5), MODELS, tmp_path / "r", precision="int8"))


def messages(rows):
    """Model-written."""
    with (Path(__file__).parents[1] / "support" / "tickets.csv").open(encoding="utf-8") as file:
        return [{"id": row["id"], "message": row["message"]} for row in list(csv.DictReader(file))[:rows]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "precision"), [("chow-average", "int8"), ("auto", "float32"), ("post-hoc-embed-1+2", "float32")]
)
def test_run_and_check_agree_on_real_models(tmp_path, rule, precision):
    embeddings = "embed" in rule
    # On some CPUs a batch's padding changes int8's rounding, so only lone inputs are sure to repeat.
    recorded_in, run_in = (1, 1) if precision == "int8" else (None, 3)
    models = [tiny_model("gpt2"), tiny_model("llama-chat")] if embeddings else [SMALL, BASE]
    rows = messages(30 if precision == "int8" else 45)
    recording = sf.record(
        rows,
        models,
        tmp_path / "r",
        template="Summarise: {message}",
        metric="chrf",
        max_new_tokens=4,
        embeddings=embeddings,
        precision=precision,
        batch_size=recorded_in,
    )
    sf.fit(recording, defer=0.4, rule=rule).save(tmp_path / "c")
    checked = sf.check(tmp_path / "c", recording)
    sf.run(tmp_path / "c", rows[::-1], tmp_path / "out.jsonl", batch_size=run_in)
    sf.export(recording, tmp_path / "recorded.jsonl")
    lines, recorded = read_lines(tmp_path / "out.jsonl")[::-1], read_lines(tmp_path / "recorded.jsonl")
    assert 10 < len(checked.deferred) < 35
    assert [line["id"] for line in lines if line["deferred"]] == checked.deferred
    assert [line["answer"] for line in lines] == [
        was["outputs"][line["model"]]["text"] for line, was in zip(lines, recorded, strict=True)
    ]
    if embeddings:  # the large model's start is paid for the rows that it never answers
        large = checked._measured.stages[1]
        deferred_seconds = sum(
            was["outputs"][models[1]]["seconds"] for was in recorded if was["id"] in checked.deferred
        )
        assert large.cost_share * checked.cost * 60 > deferred_seconds * 1.0001


@pytest.mark.slow
def test_a_mended_row_is_the_only_one_run_again(tmp_path, cascade, fake):
    rows, out = sums(200), tmp_path / "out.jsonl"
    assert sf.run(cascade, [*rows[:7], {"prompt": ""}, *rows[8:150]], out).errors == 1
    fake.calls.clear()
    for _ in range(2):
        assert sf.run(cascade, rows, out).errors == 0
    assert sum(model == "small" for model, _ in fake.calls) == 51
    sf.run(cascade, rows, tmp_path / "whole.jsonl")
    assert read_lines(out) == read_lines(tmp_path / "whole.jsonl")


@pytest.mark.slow
def test_run_and_check_price_the_large_models_start_alike(tmp_path):
    table = '[models.{}]\nmodel = "{}"\nprices.per_million_input_tokens = {}\nprices.per_million_output_tokens = 9e3\n'
    config = tmp_path / "models.toml"
    config.write_text(table.format("s", tiny_model("gpt2"), 1) + table.format("l", tiny_model("llama-chat"), 100))
    rows = [row["message"] for row in messages(45)]
    recording = sf.record(rows, ["s", "l"], tmp_path / "r", config=config, embeddings=True, max_new_tokens=2)
    cascade = sf.fit(recording, defer=0.4, rule="post-hoc-embed-1+2")
    assert sf.run(cascade, rows, tmp_path / "out.jsonl").cost / 45 == pytest.approx(sf.check(cascade, recording).cost)


@pytest.mark.slow
def test_equal_inputs_are_answered_and_paid_once(cascade, fake):
    loaded = sf.Cascade.load(cascade)
    fake.calls.clear()
    first, other, again = loaded.batch(["1 + 2", "3 + 4", "1 + 2"])
    assert [call for call in fake.calls if call[0] == "small"] == [("small", "1 + 2"), ("small", "3 + 4")]
    assert (again.text, again.score, again.cost, first.cost > 0 < other.cost) == (first.text, first.score, 0, True)

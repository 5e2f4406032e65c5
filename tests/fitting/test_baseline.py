"""A promise needs a real baseline, and names the rows that it does not cover."""

import pytest

import smallfirst as sf
from smallfirst.core.output import Output
from tests.support.fake_engine import sums
from tests.support.helpers import cli, imported, simulated, write_lines


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "every", "refused"), [(None, 10, True), (None, 25, False), (16, 1, False)])
def test_a_last_model_that_was_cut_off_is_no_baseline(tmp_path, fake, monkeypatch, limit, every, refused):
    def answer(engine, request):
        cut_off = engine.model == "large" and len(fake.calls) % every == 0
        fake.calls.append(engine.model)
        seconds = 1 if engine.model == "large" else 0.1
        return Output("7", logprobs=[-0.1], seconds=seconds, finish_reason="length" if cut_off else "stop")

    monkeypatch.setattr(fake, "_output", answer)
    recording = sf.record(sums(100), ["fake:small", "fake:large"], tmp_path / "r", max_new_tokens=limit)
    promised = cli("fit", recording.path, "-o", tmp_path / "c")
    limited = cli("fit", recording.path, "-o", tmp_path / "c", "--budget", 0.5)
    assert (promised.status, limited.status) == (2 if refused else 0, 0)
    for result in (promised, limited):
        assert ("cut off by the limit of 128 tokens on 10% of the rows" in result.err) == refused


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokens", "asked", "status", "told"),
    [(128, None, 2, True), (128, 128, 0, False), (24, None, 0, True), (1, None, 0, False)],
)
def test_an_imported_output_shows_its_limit_by_its_length(tmp_path, tokens, asked, status, told):
    lines = [line | {"settings": {"max_tokens": asked}} if asked else line for line in simulated(100)]
    for line in lines:
        line["outputs"]["large"] |= {"finish_reason": "length", "output_tokens": tokens}
    result = cli("fit", imported(tmp_path, lines).path, "-o", tmp_path / "c")
    assert (result.status, "large was cut off" in result.err) == (status, told)


def answers(rows, prose):
    """Without references. The large model answers the first `prose` rows in words, and the small one differs on 4%."""
    lines = []
    for number in range(rows):
        large = "I cannot say." if number < prose else '{"a": 1}'
        small = {"text": '{"a": 2}' if number % 100 >= 96 else large, "logprobs": [-0.1], "cost": 0.1}
        outputs = {"small": small, "large": {"text": large, "cost": 1}}
        lines.append({"id": str(number), "prompt": str(number), "outputs": outputs})
    return lines


@pytest.fixture
def strict_json(tmp_path, monkeypatch):
    """A user's metric, under which prose does not equal itself."""
    (tmp_path / "strict.py").write_text("def json(text, references):\n    return text in references and '{' in text")
    monkeypatch.chdir(tmp_path)
    return "strict:json"


def test_a_last_model_that_does_not_agree_with_itself_is_no_baseline(tmp_path, strict_json):
    with pytest.raises(sf.SmallfirstError, match="json, large does not agree with itself on 30% of the rows"):
        sf.fit(imported(tmp_path, answers(100, prose=30), metric=strict_json))
    assert sf.fit(imported(tmp_path, answers(100, prose=30), metric="json")).expected.large_quality == 1


@pytest.mark.slow
def test_agreement_is_promised_as_a_share_of_all_answers(tmp_path, strict_json):
    """The small model alone agrees on 94.1%, which is 95.9% of what the large one scores against itself."""
    cascade = sf.fit(imported(tmp_path, answers(3000, prose=57), metric=strict_json), keep=0.945, rule="chow-sum")
    assert cascade.verdict == "cascade"
    assert cascade.expected.quality > 0.945


def with_hard_rows(share):
    """On those the large model timed out, and the small one is sure and wrong."""
    lines = simulated(1000, large=1)
    for line in lines[: round(1000 * share)]:
        line["outputs"]["small"] |= {"logprobs": [-0.001], "quality": 0}
        line["outputs"]["large"] = {"error": "timed out"}
    return lines


@pytest.mark.slow
def test_a_last_model_that_often_failed_is_no_baseline(tmp_path):
    lines = with_hard_rows(0.16)
    blind = sf.fit(imported(tmp_path, lines[160:], "others"), rule="chow-sum")
    on_all_rows = 0.84 * blind.expected.quality
    assert on_all_rows == pytest.approx(0.81, abs=0.01)
    with pytest.raises(sf.SmallfirstError, match="large failed on 16% of the rows"):
        sf.fit(imported(tmp_path, lines), rule="chow-sum")


@pytest.mark.slow
def test_the_headline_names_every_row_outside_the_promise(tmp_path):
    lines = with_hard_rows(0.05)
    for line in lines[100:300]:
        del line["outputs"]["small"]
    file = write_lines(tmp_path / "lines.jsonl", [*lines, *({"id": f"bad{n}", "outputs": 1} for n in range(3))])
    sf.fit(sf.import_(file, tmp_path / "r")).save(tmp_path / "c")
    cascade = sf.Cascade.load(tmp_path / "c")
    assert cascade.to_dict()["left_out"] == {"failed": 50, "unanswered": 200, "unscored": 0, "unreadable": 3}
    assert (
        "does not cover inputs like the 50 rows on which large failed, and 200 rows that not every model has "
        "answered, and 3 rows that could not be read."
    ) in " ".join(str(cascade).partition("\n\n")[0].split())
    assert "does not cover" not in str(sf.fit(imported(tmp_path, simulated(300))))


@pytest.mark.slow
def test_an_early_output_without_a_score_counts_as_wrong(tmp_path):
    lines = [line | {"metric": "exact"} for line in simulated(600, large=1, skill=0)]
    for line in lines[::5]:
        del line["outputs"]["small"]["quality"]
    recording = imported(tmp_path, lines)
    cascade = sf.fit(recording, rule="chow-sum")
    assert (cascade.verdict, cascade.expected.rows) == ("cascade", 600)
    assert cascade.expected.deferral_rate > 0.7

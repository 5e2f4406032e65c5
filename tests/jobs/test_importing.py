import pytest

import smallfirst as sf
from tests.support.helpers import cli, imported, read_lines, simulated, write_lines

FULL = {
    "id": "q17",
    "split": "test",
    "group": "physics",
    "messages": [{"role": "user", "content": "Which?"}],
    "tools": [{"type": "function"}],
    "references": ["C"],
    "outputs": {
        "llama/8b": {
            "text": "B",
            "logprobs": [-0.84, 0.0],
            "tokens": ["B", ""],
            "runner_up_logprobs": [-1.0, -9.0],
            "entropies": [1.1, 0.0],
            "quality": 0,
            "cost": 0.000027,
            "input_tokens": 9,
            "output_tokens": 2,
            "seconds": 0.5,
            "finish_reason": "stop",
            "tool_calls": [{"id": "1"}],
        },
        "llama-405b": {"text": "C", "quality": 1, "cost": 0.0004},
    },
}


def test_every_field_survives_a_round_trip(tmp_path):
    twin = {**FULL, "id": "twin", "outputs": {"llama/8b": {"quality": 1}}}
    sf.export(imported(tmp_path, [FULL, twin]), tmp_path / "out.jsonl")
    assert read_lines(tmp_path / "out.jsonl") == [FULL, twin]


@pytest.mark.slow
def test_an_export_without_inputs_gives_the_same_numbers(tmp_path):
    lines = [
        {**line, "prompt": f"secret {number % 150}", "references": ["secret"]}
        for number, line in enumerate(simulated(200))
    ]
    recording = imported(tmp_path, lines)
    assert cli("export", recording.path, "-o", tmp_path / "bare.jsonl", "--no-inputs").status == 0
    assert "secret" not in (tmp_path / "bare.jsonl").read_text()
    bare = sf.import_(tmp_path / "bare.jsonl", tmp_path / "bare")
    assert sf.compare(bare, runs=1).to_dict() == sf.compare(recording, runs=1).to_dict()
    assert sf.fit(bare, defer=0.3, rule="random").to_dict() == sf.fit(recording, defer=0.3, rule="random").to_dict()


def test_flags_fill_in_only_what_is_missing(tmp_path):
    lines = [
        {"references": ["a b"], "outputs": {"l": {"text": "x", "quality": 1, "cost": 5}}},
        {"references": ["red car"], "outputs": {"s": {"text": "red"}, "l": {"text": "red car"}}},
    ]
    file = write_lines(tmp_path / "in.jsonl", lines)
    assert cli("import", file, "-o", tmp_path / "r", "--metric", "f1", "--cost", "s=1", "--cost", "l=2").status == 0
    assert sf.Recording(tmp_path / "r").models == ["s", "l"]
    sf.export(tmp_path / "r", tmp_path / "out.jsonl")
    found = [
        (one["quality"], one["cost"]) for line in read_lines(tmp_path / "out.jsonl") for one in line["outputs"].values()
    ]
    assert found == [(1, 5), (pytest.approx(2 / 3), 1), (1, 2)]


def test_agreement_stays_agreement_through_an_export(tmp_path):
    lines = [{"outputs": {"s": {"text": text}, "l": {"text": "yes"}}} for text in ("yes", "no", "Yes.", "no")]
    sf.export(imported(tmp_path, lines), tmp_path / "out.jsonl")
    comparison = sf.compare(sf.import_(tmp_path / "out.jsonl", tmp_path / "again"))
    assert (comparison.agreement_with, comparison.models["s"].quality, comparison.models["s"].cost) == ("l", 0.5, None)


def test_markers_are_floored_and_rounding_is_forgiven(tmp_path):
    sf.export(
        imported(tmp_path, [{"outputs": {"s": {"logprobs": [-9999.0, -3.4e38, 1e-7], "quality": 1}}}]), tmp_path / "o"
    )
    assert read_lines(tmp_path / "o")[0]["outputs"]["s"]["logprobs"] == [-100, -100, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("second_line", "message"),
    [
        ('{"outputs": {"s": {"logprobs": [NaN], "quality": 1}}}', "nan is no log-prob"),
        ('{"outputs": {"s": {"logprobs": [0.5], "quality": 1}}}', "0.5 is no log-prob"),
        ('{"outputs": {"s": {"logprobs": [-1], "tokens": ["a", "b"], "quality": 1}}}', "2 tokens and 1 logprobs"),
        ('{"outputs": {"s": {"quality": 55}}}', "quality: Input should be less than or equal to 1"),
        ('{"outputs": {"s": {"quality": 1, "cost": -1}}}', "cost: Input should be greater"),
        ('{"outputs": {"s": {"text": "a"}}}', "no 'references' to score it against"),
        ('{"outputs": {"s": {}}}', "neither a 'text' nor a 'quality'"),
        ('{"id": "1", "outputs": {"s": {"quality": 1}}}', "duplicate id"),
        ('{"prompt": "a"}', "no column 'outputs'"),
        ('{"outputs": ', "not valid JSON"),
    ],
)
def test_a_bad_line_is_named_and_left_out(tmp_path, second_line, message):
    (tmp_path / "in.jsonl").write_text('{"outputs": {"s": {"quality": 1}}}\n' + second_line)
    result = cli("import", tmp_path / "in.jsonl", "-o", tmp_path / "r")
    assert result.status == 2
    assert "in.jsonl, line 2: " in result.err
    assert message in result.err
    if "though others do" in result.err:  # which of the lines is wrong cannot be told
        assert [path for path in tmp_path.iterdir() if path.is_dir()] == []
    else:
        assert (len(sf.Recording(tmp_path / "r")), len(read_lines(tmp_path / "r" / "errors.jsonl"))) == (1, 1)


def test_an_import_may_be_repeated_but_never_replaces_another(tmp_path):
    for _ in range(2):
        imported(tmp_path, simulated(5))
    with pytest.raises(sf.SmallfirstError, match="already holds another recording"):
        imported(tmp_path, simulated(6))
    assert len(sf.Recording(tmp_path / "recording")) == 5


def test_numbers_may_have_decimal_commas_and_keys_any_case(tmp_path):
    lines = [
        {"Outputs": {"s": {"Quality": "0,5", "LogProbs": ["-0,125"]}, "l": {"quality": 1, "cost": cost}}}
        for cost in ("1,5", "1,500")
    ]
    result = cli("import", write_lines(tmp_path / "in.jsonl", lines), "--cost", "s=0,002", "-o", tmp_path / "r")
    assert (result.status, "or a thousands separator" in result.err) == (2, True)
    sf.export(tmp_path / "r", tmp_path / "out.jsonl")
    [line] = read_lines(tmp_path / "out.jsonl")
    assert line["outputs"] == {
        "s": {"quality": 0.5, "logprobs": [-0.125], "cost": 0.002},
        "l": {"quality": 1, "cost": 1.5},
    }
    assert sf.import_(write_lines(tmp_path / "in.jsonl", lines[:1] * 2), tmp_path / "r").errors == 0  # mended

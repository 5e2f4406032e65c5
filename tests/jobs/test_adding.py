"""`record RECORDING -m MODEL`."""

import pytest

import smallfirst as sf
from smallfirst.recording.replay import load_replay
from tests.support.fake_engine import sums
from tests.support.helpers import chat, cli, eventually, imported, simulated, write_lines
from tests.support.logs import call
from tests.support.serving import serving, write_config
from tests.support.upstream import answer, doubt


def sums_log(tmp_path, rows=12):
    calls = [call(number, f"{number % 10} + 7", str(number % 10 + 7)) for number in range(rows)]
    return sf.import_(write_lines(tmp_path / "in.jsonl", calls), tmp_path / "r")


def test_a_model_joins_a_log_and_gets_the_same_requests(tmp_path, upstream):
    texts = [f"{number % 10} + 7" for number in range(14)]
    settings = {"temperature": 0.5, "max_tokens": 300, "stop": ["x"], "response_format": {"type": "text"}}
    calls = [call(n, text, answer("large", text), model_parameters=settings) for n, text in enumerate(texts)]
    sf.import_(write_lines(tmp_path / "in.jsonl", calls), tmp_path / "r")
    command = ["record", tmp_path / "r", "-m", "small", "-c", write_config(tmp_path / "m.toml", upstream.url)]
    assert [cli(*command).status for _ in range(2)] == [0, 0]
    assert sorted(str(body["messages"]) for body in upstream.requests) == sorted(str(c["messages"]) for c in calls)
    assert all(body.items() >= (settings | {"logprobs": True}).items() for body in upstream.requests)
    replay = load_replay(tmp_path / "r")
    assert ([model.name for model in replay.models], replay.unit) == (["small", "gpt-4o"], "money")
    assert replay.quality.tolist() == [[doubt(text) <= 0.75 for text in texts], [1] * 14]
    with pytest.raises(sf.SmallfirstError, match="would remove the outputs of small"):
        sf.import_(tmp_path / "in.jsonl", tmp_path / "r")


def test_naming_every_model_sets_the_order_and_the_baseline(tmp_path, fake):
    calls = [call(1, "1 + 1", "2"), call(2, "2 + 2", "5")]
    recording = sf.import_(write_lines(tmp_path / "in.jsonl", calls), tmp_path / "r")
    replay = load_replay(sf.record(recording, ["gpt-4o", "fake:large"]))
    assert (replay.manifest.scoring.agreement_with, replay.quality.tolist()) == ("fake:large", [[1, 0], [1, 1]])


def test_imported_qualities_stay_where_there_are_references(tmp_path, fake):
    lines = [row | {"outputs": {"large": {"quality": 0.5}}} for row in sums(4)]
    replay = load_replay(sf.record(imported(tmp_path, lines), ["fake:large"]))
    assert replay.quality.tolist() == [[1] * 4, [0.5] * 4]
    with pytest.raises(sf.SmallfirstError, match="qualities without texts"):
        sf.record(tmp_path / "recording", ["fake:large"], metric="f1")


def test_a_model_joins_a_recording_with_its_template_and_limit(tmp_path, fake):
    rows = [{"sum": row["prompt"]} for row in sums(4)]
    recording = sf.record(rows, ["fake:large"], tmp_path / "r", template="Q: {sum}", max_new_tokens=9)
    small, large = load_replay(sf.record(recording, ["fake:small"])).models
    assert (small.name, small.signature.decoding) == ("fake:small", large.signature.decoding)
    assert sorted(fake.calls[4:]) == [("small", f"Q: {number} + 7") for number in range(4)]


def test_what_cannot_work_is_refused_before_a_model_runs(tmp_path, fake):
    log = sums_log(tmp_path).path
    bare = imported(tmp_path, [{"outputs": {"m": {"text": "a"}}}], "bare").path
    unreferenced = imported(tmp_path, simulated(3), "unreferenced").path
    scored_by_code = {"prompt": "1", "references": ["1"], "metric": "their.code:run", "outputs": {"m": {"quality": 1}}}
    for arguments, message in [
        ([log, "--limit", 3], "--limit is for reading data"),
        ([log, "-o", tmp_path / "other"], "Drop -o"),
        ([tmp_path / "in.jsonl"], "is no recording"),
        ([tmp_path / "in.jsonl", "-o", log], "add a model with"),
        ([bare], "without their inputs"),
        ([unreferenced], "came without references"),
        ([imported(tmp_path, [scored_by_code], "code").path], "If you trust that"),
    ]:
        assert message in cli("record", *arguments, "-m", "fake:small").err
    assert "were imported" in cli("record", log, "-m", "gpt-4o").err
    assert fake.calls == []


@pytest.mark.slow
def test_a_model_joins_a_gateways_recording(tmp_path, upstream):
    config = write_config(tmp_path / "m.toml", upstream.url)
    with serving("-m", "large", "-c", config, "--record-to", tmp_path / "r") as gateway:
        gateway.client().chat.completions.create(model="m", messages=chat("1 + 2"), top_p=0.5)
        gateway.client().completions.create(model="m", prompt="3 + 4", max_tokens=7)
        eventually(lambda: gateway.get("/status")["recorded"] == 2)
    assert sf.record(tmp_path / "r", ["small"], config=config).models == ["small", "large"]
    as_chat, as_prompt = sorted(upstream.asked("small"), key=lambda body: "prompt" in body)
    assert (as_chat["messages"], as_chat["top_p"], as_prompt["max_tokens"]) == (chat("1 + 2"), 0.5, 7)
    assert load_replay(tmp_path / "r").quality.shape == (2, 2)
    with serving("-m", "small", "-m", "large", "-c", config, "--record-to", tmp_path / "r") as gateway:
        assert gateway.get("/status")["recorded"] == 0

"""The `openai:` engine, against a scripted server on loopback."""

import json
import re
import socket

import numpy as np
import pytest

import smallfirst as sf
from smallfirst.core.messages import ResponseFormat
from smallfirst.core.model_signature import Decoding
from smallfirst.core.money_formatting import format_money
from smallfirst.core.output_table import Outputs
from smallfirst.core.request import Request
from smallfirst.models import engine_registry
from smallfirst.models.engine import Hardware, in_order
from smallfirst.protocols.openai.chat_replies import output_of
from smallfirst.recording.replay import load_replay
from smallfirst.rules.rule import scores
from smallfirst.rules.rule_registry import make_rule
from tests.support.helpers import cli, read_lines, write_lines
from tests.support.serving import sums_cascade, write_config
from tests.support.upstream import Upstream, answer, choice, doubt

SUMS = [f"{n} + 7" for n in range(60)]
BROKEN = {
    **dict.fromkeys(("null", "null-list", "empty", "absent"), "missing"),
    **dict.fromkeys(("marker", "lowest"), "marker"),
    **dict.fromkeys(("logits", "nan"), "invalid"),
    **dict.fromkeys(("reasoning", "think"), "reasoning"),
    "speculative": "speculative",
    "strict": "refused",
    "tool": "tool-call",
    "refusal": "refusal",
}


def generated(name, *examples, **settings):
    spec = engine_registry.find_spec(name, {}).model_copy(update=settings)
    with engine_registry.loaded(engine_registry.sign(spec, Decoding(), Hardware()), Hardware()) as engine:
        return in_order(engine.generate([Request(one) if isinstance(one, str) else one for one in examples]))


def record(tmp_path, upstream, *flags, more="", data=SUMS, **names):
    config = write_config(tmp_path / "models.toml", upstream.url, more, **names)
    file = write_lines(tmp_path / "in.jsonl", [{"prompt": one} for one in data])
    return cli("record", file, "-m", "small", "-m", "large", "-c", config, "-o", tmp_path / "r", *flags)


@pytest.mark.parametrize("completions", [False, True])
def test_an_output_has_the_servers_own_values(upstream, completions):
    [output] = generated(f"openai:small@{upstream.url}", "2 + 3", completions=completions)
    assert (output.text, output.tokens) == (answer("small", "2 + 3"), ["It", " is", output.text[5:]])
    assert output.logprobs == [-doubt("2 + 3"), -0.01, -0.01]
    np.testing.assert_allclose(output.runner_up_logprobs, np.array(output.logprobs) - 3)
    assert (output.input_tokens, output.output_tokens, output.finish_reason, output.fault) == (5, 3, "stop", None)
    [sent] = upstream.requests
    assert (sent["temperature"], sent["max_tokens"], "prompt" in sent) == (0, 128, completions)


@pytest.mark.parametrize(("given", "fault"), BROKEN.items())
def test_a_broken_signal_is_named_and_defers(upstream, given, fault):
    outputs = generated(f"openai:small+{given}@{upstream.url}", *SUMS[:3])
    assert [(output.fault, output.error) for output in outputs] == [(fault, None)] * 3
    for rule in ("chow-sum", "chow-quantile-1"):
        assert scores(make_rule(rule), Outputs.of(outputs)).tolist() == [-np.inf] * 3


@pytest.mark.parametrize("given", ["certain", "null-top", "measured-tool"])
def test_a_true_signal_is_no_fault(upstream, given):
    [output] = generated(f"openai:small+{given}@{upstream.url}", "1 + 1")
    assert output.fault is None
    assert scores(make_rule("chow-sum"), Outputs.of([output]))[0] == pytest.approx(sum(output.logprobs))
    assert (output.runner_up_logprobs is None) == (given == "null-top")


@pytest.mark.parametrize(("zeros", "fault"), [(3, None), (20, "speculative")])
def test_without_alternatives_only_a_long_run_of_zeros_is_a_fault(zeros, fault):
    content = [{"token": "a", "logprob": value} for value in [-0.2] + [0.0] * zeros]
    reply = {"choices": [{"message": {"content": "a" * len(content)}, "logprobs": {"content": content}}]}
    assert output_of(reply, logprobs=True).fault == fault


def test_invalid_json_defers_where_json_was_asked_for(upstream):
    asked = [Request(prompt, response_format=ResponseFormat("json")) for prompt in ("small:json", "1 + 1")]
    assert [one.fault for one in generated(f"openai:small@{upstream.url}", *asked)] == [None, "json"]


@pytest.mark.parametrize("given", ["speculative", "marker"])
def test_record_finds_a_broken_signal_before_money_is_spent(tmp_path, upstream, given):
    result = record(tmp_path, upstream, small=f"small+{given}")
    assert (result.status, "logprobs = false" in result.err) == (2, True)
    assert not upstream.asked("large")
    assert len({json.dumps(body["messages"]) for body in upstream.requests}) == 4


@pytest.mark.slow
@pytest.mark.parametrize("given", ["null", "strict", "reasoning"])
def test_record_goes_on_without_logprobs_and_says_what_will_be_used(tmp_path, upstream, given):
    result = record(tmp_path, upstream, small=f"small+{given}")
    assert (result.status, "`fit` will judge by the answer" in result.err, len(load_replay(tmp_path / "r"))) == (
        0,
        True,
        60,
    )
    assert not any("logprobs" in body for body in upstream.requests[-100:])


@pytest.mark.slow
def test_a_model_can_be_recorded_without_logprobs(tmp_path, upstream):
    assert record(tmp_path, upstream, more="logprobs = false", small="small+null").status == 0
    assert not any("logprobs" in body for body in upstream.requests)


@pytest.mark.slow
def test_record_asks_each_model_once_and_the_last_for_no_logprobs(tmp_path, upstream):
    result = record(tmp_path, upstream, more="concurrency = 20", small="small+slow", large="large+strict")
    assert (result.status, upstream.most_active, len(upstream.asked("small"))) == (0, 20, 60)
    assert not any("logprobs" in body for body in upstream.asked("large"))
    replay = load_replay(tmp_path / "r")
    assert replay.cost[1].tolist() == pytest.approx([(len(prompt) + 2 * 3) / 1000 for prompt in SUMS])
    assert f"This command spent {format_money(replay.cost.sum())}" in result.err
    upstream.requests.clear()
    assert record(tmp_path, upstream, more="concurrency = 3", small="small+slow", large="large+strict").status == 0
    assert not upstream.requests


@pytest.mark.slow
def test_retry_after_is_respected(tmp_path, upstream):
    assert record(tmp_path, upstream, more="concurrency = 1", small="small+busy").status == 0
    first, second = upstream.requests[:2]
    assert second["time"] - first["time"] >= 1
    assert len(load_replay(tmp_path / "r")) == 60


def billed(upstream):
    return sum(
        (len(body["messages"][0]["content"]) + 6) * (1e-4 if body["model"].startswith("small") else 1e-3)
        for body in upstream.requests
    )


@pytest.mark.slow
def test_max_spend_is_not_passed_and_the_job_goes_on_later(tmp_path, upstream):
    result = record(tmp_path, upstream, "--max-spend", 0.5, "--max-new-tokens", 4)
    assert (result.status, "Stopped at --max-spend" in result.err) == (0, True)
    assert "the next call could cost $0.09" in result.err
    assert 0.5 - 0.1 < billed(upstream) <= 0.5
    assert record(tmp_path, upstream, "--max-spend", 5, "--max-new-tokens", 4).status == 0
    assert len(upstream.requests) == 120


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_max_spend_holds_where_a_few_inputs_are_far_dearer(tmp_path, upstream, seed):
    dear = [f"{seed} + {n} " + "x" * 3000 for n in range(6)]
    result = record(tmp_path, upstream, "--max-spend", 8, data=[f"{n} + {seed}" for n in range(100)] + dear)
    assert "Stopped at --max-spend" in result.err
    assert 8 - 3.5 < billed(upstream) <= 8


@pytest.mark.slow
def test_a_call_that_timed_out_counts_at_its_worst_and_is_not_repeated_under_a_limit(tmp_path, upstream):
    result = record(tmp_path, upstream, "--max-spend", 50, more="timeout = 0.5", data=[*SUMS, "small:stall"])
    assert len(upstream.asked("small")) <= 62  # the first four may be asked twice
    replay = load_replay(tmp_path / "r")
    [cost] = replay.cost[0][replay.outputs[0].has("error")]
    assert 128 * 2e-4 + len("small:stall") * 1e-4 < cost < 128 * 2e-4 + 100 * 1e-4
    assert float(re.search(r"This command spent \$(\d+\.\d+)", result.err)[1]) >= replay.cost.sum() - 5e-3


def test_each_try_that_timed_out_is_counted(upstream, monkeypatch):
    monkeypatch.setattr("smallfirst.models.remote.remote_engine.FIRST_PAUSE", 0)
    [output] = generated(f"openai:small@{upstream.url}", "small:stall", timeout=0.1)
    assert (output.timeouts, output.fault) == (5, "timeout")


@pytest.mark.parametrize("fault", ["huge", "huge-error"])
def test_a_reply_past_the_cap_is_refused_however_well_it_is_packed(upstream, monkeypatch, fault):
    monkeypatch.setattr("smallfirst.models.remote.http_errors.MAX_REPLY_BYTES", 2**20)
    huge, other = generated(f"openai:small@{upstream.url}", f"small:{fault}", "1 + 1")
    assert ("a reply of over 1 MiB" in huge.error, other.error, len(upstream.requests)) == (True, None, 2)


def test_one_refusal_switches_nothing_off_for_later_requests(upstream):
    first, *later = generated(f"openai:small+blip@{upstream.url}", *SUMS[:5], concurrency=1)
    assert (first.fault, [output.fault for output in later]) == ("refused", [None] * 4)
    assert [body.get("temperature") for body in upstream.requests[2:]] == [0] * 4


def test_a_field_that_is_always_refused_is_left_out_in_time(upstream):
    generated(f"openai:small+strict@{upstream.url}", *SUMS[:5], concurrency=1)
    assert [sorted(body.keys() & {"logprobs", "temperature", "max_tokens"}) for body in upstream.requests[-2:]] == [
        ["logprobs"],
        [],
    ]


@pytest.mark.slow
def test_record_names_a_fault_once(tmp_path, upstream):
    result = record(tmp_path, upstream, data=[*SUMS, *(f"{n} small:refusal" for n in range(30))])
    assert result.err.count("refuses some inputs") == 1


@pytest.mark.slow
def test_a_cost_without_usage_is_unknown_and_not_zero(tmp_path, upstream):
    assert "reports no usage" in record(tmp_path, upstream, "--max-spend", 1, small="small+no-usage").err
    assert record(tmp_path, upstream, small="small+no-usage").status == 0
    assert load_replay(tmp_path / "r").unit == "seconds"


def test_max_spend_needs_prices(tmp_path, upstream):
    with pytest.raises(sf.SmallfirstError, match="needs the prices"):
        sf.record(SUMS, [f"openai:small@{upstream.url}"], tmp_path / "r", max_spend=1)


@pytest.mark.slow
def test_a_key_goes_only_where_it_was_named_and_into_no_file(tmp_path, upstream, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-of-openai")
    generated(f"openai:small@{upstream.url}", "1")
    assert "sk-of-openai" not in upstream.requests.pop()["key"]
    assert "OWN_KEY is empty" in record(tmp_path, upstream, more='api_key_env = "OWN_KEY"').err
    monkeypatch.setenv("OWN_KEY", "sk-own")
    result = record(tmp_path, upstream, more='api_key_env = "OWN_KEY"', data=[*SUMS, "small:500", "small:401"])
    assert {body["key"] for body in upstream.requests} == {"Bearer sk-own"}
    sf.export(tmp_path / "r", tmp_path / "out.jsonl")
    assert "HTTP 500" in (tmp_path / "out.jsonl").read_text()
    assert (
        "sk-own" not in result.err + (tmp_path / "out.jsonl").read_text() + (tmp_path / "r/manifest.json").read_text()
    )


@pytest.mark.parametrize("url", ["http://me:secret@{}", "http://{}?key=secret", "{}"])
def test_an_address_that_cannot_be_stored_is_refused(tmp_path, upstream, url):
    url = url.format(upstream.url.removeprefix("http://"))
    with pytest.raises(sf.SmallfirstError, match="base_url") as error:
        sf.record(SUMS, [f"openai:small@{url}"], tmp_path / "r")
    assert "secret" not in str(error.value)
    assert not (tmp_path / "r").exists()


@pytest.mark.parametrize(("fault", "message"), [("401", "Check its key"), ("404", "ends in /v1"), ("garbage", "shape")])
def test_a_wrong_last_server_shows_before_the_first_is_paid_in_full(tmp_path, upstream, fault, message):
    result = record(tmp_path, upstream, large=f"large+{fault}")
    assert (result.status, message in result.err, len(upstream.asked("small"))) == (2, True, 4)


def test_a_server_that_is_not_there_is_named(monkeypatch):
    monkeypatch.setattr("smallfirst.models.remote.remote_engine.FIRST_PAUSE", 0)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        [output] = generated(f"openai:small@http://127.0.0.1:{ours.getsockname()[1]}/v1", "1")
    assert "cannot be reached" in output.error


@pytest.mark.slow
def test_run_defers_as_check_does_and_follows_a_server_that_moved(tmp_path, upstream):
    cascade = sums_cascade(tmp_path, upstream.url)
    new = [f"{n} + 8" for n in range(50)]
    checked = sf.check(cascade, sf.record(new, ["small", "large"], tmp_path / "new", config=tmp_path / "models.toml"))
    with Upstream() as moved:
        summary = sf.run(cascade, new, tmp_path / "out.jsonl", config=write_config(tmp_path / "moved.toml", moved.url))
    assert [line["id"] for line in read_lines(tmp_path / "out.jsonl") if line["deferred"]] == checked.deferred
    assert summary.cost / 50 == pytest.approx(checked.cost)
    assert 0 < len(moved.asked("large")) == len(checked.deferred) < 25
    assert sf.Cascade.load(cascade)("1 + 1 small:500").model == "large"


@pytest.mark.slow
def test_fit_says_where_cut_offs_cost_a_saving(tmp_path, upstream):
    assert record(tmp_path, upstream, data=[*SUMS, *(f"{n} small:length" for n in range(9))]).status == 0
    assert "cut off by the limit" in cli("fit", tmp_path / "r", "--defer", 0.3, "-o", tmp_path / "c").err


def test_max_spend_needs_the_prices_of_a_paid_judge(tmp_path, upstream, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", upstream.url)
    assert "prices of the judge" in record(tmp_path, upstream, "--max-spend", 1, "--metric", "judge:openai:j").err


@pytest.mark.slow
def test_tool_calls_agree_only_where_their_arguments_do(tmp_path, upstream):
    assert record(tmp_path, upstream, "--metric", "chrf", small="small+measured-tool", large="large+tool").status == 0
    assert load_replay(tmp_path / "r").quality[0].tolist() == [float(doubt(prompt) <= 0.75) for prompt in SUMS]


def test_batch_files_are_joined_on_custom_id(tmp_path, upstream):
    def results(model, numbers):
        lines = []
        for n in numbers:
            usage = {"prompt_tokens": 10, "completion_tokens": 3}
            body = {"model": model, "choices": [choice(model, SUMS[n], None, {"logprobs": True})[0]], "usage": usage}
            lines.append(
                {"id": f"b{n}", "custom_id": f"q{n}", "response": {"status_code": 200, "body": body}, "error": None}
            )
        return write_lines(tmp_path / f"{model}.jsonl", lines)

    failures = [
        {"custom_id": "q18", "response": None, "error": {"code": "expired", "message": ""}},
        {"custom_id": "q19", "response": {"status_code": 500, "body": {}}, "error": None},
    ]
    requests = [{"custom_id": f"q{n}", "body": {"messages": [{"role": "user", "content": SUMS[n]}]}} for n in range(20)]
    files = [results("small", range(20)), results("large", range(17, -1, -1))]
    files += [write_lines(tmp_path / "errors.jsonl", failures), write_lines(tmp_path / "requests.jsonl", requests)]
    result = cli("import", *files, "-c", write_config(tmp_path / "m.toml", upstream.url), "-o", tmp_path / "r")
    assert "failed for 2 examples" in result.err
    replay = load_replay(tmp_path / "r")
    assert replay.quality[0].tolist() == [float(doubt(prompt) <= 0.75) for prompt in SUMS[:18]]
    assert replay.outputs[0].values("logprobs")[3][0] == -doubt(SUMS[3])
    assert (replay.measure, replay.cost[1, 0]) == ("agreement", pytest.approx(0.016))
    sf.export(tmp_path / "r", tmp_path / "out.jsonl")
    assert read_lines(tmp_path / "out.jsonl")[5]["messages"][0]["content"] == SUMS[5]

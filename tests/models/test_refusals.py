"""Whose fault a server's error is, and what a job does about it."""

import json
import time

import pytest

import smallfirst as sf
from smallfirst.core.model_signature import Decoding, Server
from smallfirst.core.request import read_input
from smallfirst.models import engine_registry
from smallfirst.models.engine import Hardware, Needs, in_order
from smallfirst.models.remote.thought_signatures import ThoughtSignatures
from smallfirst.protocols.protocol_registry import PROTOCOLS, protocol_for
from smallfirst.recording.replay import load_replay
from tests.support.helpers import chat, cli, read_lines, write_lines
from tests.support.serving import TOOLS, write_config
from tests.support.strict import SIGNATURE, STAND_IN, TOOLS_BESIDE_REASONING, Strict, signatures_in

EMPTY_ACCOUNTS = [
    (400, {"type": "invalid_request_error", "message": "Your credit balance is too low to access the Anthropic API."}),
    (400, {"type": "invalid_request_error", "message": "You have reached your specified API usage limits."}),
    (429, {"code": "insufficient_quota", "message": "You exceeded your current quota."}),
]
WITH_TOOLS = sf.Request(**read_input({"messages": chat("1 + 2"), "tools": TOOLS}))


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("smallfirst.models.remote.remote_engine.FIRST_PAUSE", 0)
    with Strict() as upstream:
        yield upstream


def signed(address, **spec):
    spec = engine_registry.find_spec(f"openai:large@{address}", {}).model_copy(update=spec)
    return engine_registry.sign(spec, Decoding(), Hardware())


def asked(address, request=WITH_TOOLS, **spec):
    [output] = in_order(
        engine_registry.load(signed(address, **spec), Hardware()).generate([request], Needs(logprobs=False))
    )
    return output


def record(folder, server):
    config = write_config(folder / "models.toml", server.address("compatible"))
    sums = write_lines(folder / "in.jsonl", [{"prompt": f"{n} + 7"} for n in range(20)])
    return cli("record", sums, "-m", "small", "-m", "large", "-c", config, "-o", folder / "r")


def assert_a_second_run_mends_it(folder, server):
    server.trouble = lambda body: None
    assert record(folder, server).status == 0
    assert [outputs.has("text").sum() for outputs in load_replay(folder / "r").outputs] == [20, 20]
    assert not (folder / "r" / "errors.jsonl").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("status", "error"), EMPTY_ACCOUNTS)
def test_an_empty_account_stops_a_recording_before_the_large_model_is_paid(tmp_path, server, status, error):
    server.trouble = lambda body: (
        len(server.accepted) >= 10 and body["model"] == "small" and (status, {"error": error}, {})
    )
    result = record(tmp_path, server)
    assert (result.status != 0, "out of credit" in result.err, len(server.asked("large"))) == (True, True, 4)
    assert_a_second_run_mends_it(tmp_path, server)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["small", "large"])
def test_a_rate_limit_is_not_stored_as_the_models_failure(tmp_path, server, model):
    def limited(body):
        return (body["model"], body["messages"]) == (model, chat("3 + 7")) and (
            429,
            {"error": {"message": "Slow."}},
            {},
        )

    server.trouble = limited
    assert record(tmp_path, server).status != 0
    assert "429" in read_lines(tmp_path / "r" / "errors.jsonl")[0]["error"]
    sf.export(tmp_path / "r", tmp_path / "out.jsonl")
    assert "429" not in json.dumps(
        [line["outputs"].get(model, {}).get("error") for line in read_lines(tmp_path / "out.jsonl")]
    )
    assert_a_second_run_mends_it(tmp_path, server)


@pytest.mark.slow
def test_a_wait_in_the_body_is_kept_and_is_no_part_of_the_models_time(server):
    times = []

    def once(body):
        times.append(time.monotonic())
        return len(times) == 1 and (429, [{"error": {"code": 429, "details": [{"retryDelay": "0.6s"}]}}], {})

    server.trouble = once
    output = asked(server.address("gemini"))
    assert (output.error, times[1] - times[0] >= 0.6) == (None, True)
    assert output.seconds < time.monotonic() - times[0] - 0.3


@pytest.mark.parametrize(
    ("status", "error", "cure", "tries"),
    [
        (403, {"code": 403, "message": "Flagged.", "metadata": {"reasons": ["violence"]}}, "Mend the input", 1),
        (403, {"code": 403, "message": "No."}, "Check its key", 1),
        (200, {"code": "invalid_image_url", "message": "No."}, "Mend the input", 1),
        (200, {"code": "invalid_prompt", "message": "No."}, "Mend the input", 1),
        (200, {"code": "server_error", "message": "No."}, "Check the server", 5),
        (400, {"message": "API key not valid. Please pass a valid API key."}, "Check its key", 1),
        (429, {"message": "Request too large for large in organization o."}, "Mend the input", 1),
        (429, {"details": [{"violations": [{"quotaId": "RequestsPerDayPerProject"}]}]}, "Check your quota", 1),
    ],
)
def test_an_error_is_blamed_on_its_cause(server, status, error, cure, tries):
    seen = []
    server.trouble = lambda body: seen.append(body) or (status, {"error": error}, {})
    assert (cure in asked(server.address("compatible")).error, len(seen)) == (True, tries)


def test_reasoning_stays_on_where_no_route_takes_it_beside_tools(server):
    assert "set reasoning_effort to 'none'" in asked(server.address("reasoning"), api="chat").error
    server.trouble = lambda body: (400, {"error": {"message": TOOLS_BESIDE_REASONING}}, {})
    assert "set reasoning_effort to 'none'" in asked(server.address("compatible")).error
    assert not server.accepted


def test_azure_is_asked_through_its_responses_route(server):
    deployment = server.address("reasoning").replace("/v1", "/openai/deployments/large?api-version=2026-01-01")
    assert asked(deployment, model="any-name").tool_calls
    assert [(sent["route"], sent["model"]) for sent in server.accepted] == [("responses", "large")]
    request = PROTOCOLS["/responses"].read_request({"input": "1"}, {})
    at_azure = signed(server.url).model_copy(update={"server": Server(base_url="https://x.openai.azure.com")})
    assert protocol_for(request, at_azure).route == "/responses"


def test_a_thought_signature_returns_only_to_its_own_conversation():
    call = {"id": "call_1", "type": "function", "function": {"name": "add", "arguments": "{}"}}
    signatures = ThoughtSignatures()
    signatures.keep(chat("mine"), [call | {"extra_content": {"google": {"thought_signature": SIGNATURE}}}])
    for text, expected in (("mine", SIGNATURE), ("theirs", STAND_IN)):
        turns = signatures.restored([*chat(text), {"role": "assistant", "tool_calls": [call]}])
        assert signatures_in({"messages": turns}) == [expected]

"""`check`, `run`, the library and the gateway give the same answers, decisions and costs."""

import asyncio
import json
from dataclasses import replace

import pytest

import smallfirst as sf
from smallfirst.cascade.stage import Threshold
from smallfirst.recording.replay import load_replay
from tests.support.helpers import chat, read_lines
from tests.support.parity import assert_parity
from tests.support.serving import JSON, OTHER_SHAPES, TOOLS, serving, sums_cascade, write_config
from tests.support.upstream import Upstream, answer, doubt


def asking(words, hard=False, **more):
    """A chat that the small model is sure of, unless it is to be hard."""
    texts = (f"{n} + 1 {words}".strip() for n in range(999))
    return {
        "messages": chat(next(text for text in texts if (doubt(text) > 0.9 if hard else doubt(text) < 0.2))),
        **more,
    }


# Each with the model that must answer it.
CASES = {
    "plain": (asking(""), "small"),
    "doubtful": (asking("", hard=True), "large"),
    "tool call": (asking("small:measured-tool", tools=TOOLS), "small"),
    "tool call without a signal": (asking("small:tool large:tool", tools=TOOLS), "large"),
    "tool call that does not parse": (asking("small:unparsed-tool large:tool", tools=TOOLS), "large"),
    "JSON": (asking("small:json", **JSON), "small"),
    "invalid JSON": (asking("large:json", **JSON), "large"),
    "another tool": (asking("small:measured-tool", tools=[{"type": "function", "function": {"name": "f"}}]), "large"),
    "a second turn": (
        {"messages": [*chat("Hi"), {"role": "assistant", "content": "Hi"}, *asking("")["messages"]]},
        "large",
    ),
    "refusal": (asking("small:refusal"), "large"),
    "refusal by both": (asking("small:refusal large:refusal"), "large"),
    "filtered": (asking("small:filtered"), "large"),
    "cut off": (asking("small:length"), "large"),
    "cut off as asked": (asking("one", settings={"max_tokens": 1}), "small"),
    "doubtful and cut off as asked": (asking("one", hard=True, settings={"max_tokens": 1}), "large"),
    "cut off within a long limit": (asking("small:long", settings={"max_tokens": 17}), "large"),
    "failure": (asking("small:400"), "large"),
    "unfitted settings": (asking("warm", settings={"temperature": 0.7}), "large"),
    **{fault: (asking(f"small:{fault}"), "large") for fault in ("null", "marker", "logits", "speculative", "think")},
}
# A rule that reads no log-probs leaves only the policy to keep bad outputs from the user.
NEEDS_NO_SIGNAL = ("tool call without a signal", "null", "marker", "logits", "speculative", "think")


@pytest.fixture(scope="module")
def server():
    with Upstream() as upstream:
        yield upstream


def test_four_ways_agree_on_every_kind_of_request(server, tmp_path):
    cascade = sums_cascade(tmp_path, server.url, rows=OTHER_SHAPES, rule="chow-sum")
    rows = [row for row, _ in CASES.values()]
    answers = assert_parity(cascade, rows, ["small", "large"], tmp_path)
    assert dict(zip(CASES, (given.model for given in answers), strict=True)) == {
        name: model for name, (_, model) in CASES.items()
    }
    by_name = dict(zip(CASES, answers, strict=True))
    assert by_name["tool call"].tool_calls[0]["function"]["name"] == "add"
    assert by_name["cut off as asked"].text == "It"
    text = CASES["refusal"][0]["messages"][0]["content"]
    assert by_name["refusal"].cost == pytest.approx((len(text) + 6) * (100 + 1000) / 1e6)


@pytest.mark.slow
def test_the_policy_holds_under_a_rule_that_reads_no_logprobs(server, tmp_path):
    cascade = sums_cascade(tmp_path, server.url, rows=OTHER_SHAPES, rule="random", defer=0.3)
    fitted = sf.Cascade.load(cascade).fitted
    never = replace(fitted.stages[0], threshold=Threshold(0.0))
    sf.Cascade(replace(fitted, stages=(never, fitted.stages[1]))).save(cascade)
    cases = {name: case for name, case in CASES.items() if "doubtful" not in name}
    answers = assert_parity(cascade, [row for row, _ in cases.values()], ["small", "large"], tmp_path)
    expected = ["small" if name in NEEDS_NO_SIGNAL else model for name, (_, model) in cases.items()]
    assert [given.model for given in answers] == expected


@pytest.mark.slow
def test_a_cascade_from_a_gateways_traffic_asks_a_bare_text_as_that_traffic_did(server, tmp_path):
    config = write_config(tmp_path / "models.toml", server.url)
    opening = [{"role": "system", "content": "Add up."}]
    asked = {"model": "m", "max_tokens": 2, "tools": TOOLS, "temperature": 0.5}
    with serving("-m", "small", "-m", "large", "-c", config, "--record-to", tmp_path / "r") as served:
        client = served.client()
        for n in range(60):
            client.chat.completions.create(messages=opening + chat(f"{n} + 7"), **asked)
        client.chat.completions.create(model="m", messages=chat("1 + 1"), top_p=0.1)
        assert served.stop() == 0
    replay = load_replay(tmp_path / "r")
    assert not replay.outputs[0].has("error").any()
    fitted = sf.fit(tmp_path / "r", defer=0.3, rule="chow-sum")
    assert (fitted.to_dict()["rows"], fitted.to_dict()["settings"]) == (60, [{"temperature": 0.5}])
    fitted.save(tmp_path / "c")
    server.requests.clear()
    cascade = sf.Cascade.load(tmp_path / "c")
    text = asking("")["messages"][0]["content"]
    assert (cascade(text).model, cascade(text).text) == ("small", "It is")
    sf.run(cascade, [text], tmp_path / "out.jsonl")
    asyncio.run(cascade.acall(text))
    sent = {json.dumps({name: body[name] for name in ("messages", *asked)}) for body in server.requests}
    assert sent == {json.dumps({"messages": opening + chat(text), **asked, "model": "small"})}
    assert read_lines(tmp_path / "out.jsonl")[0]["answer"] == answer("small", text)[:5]

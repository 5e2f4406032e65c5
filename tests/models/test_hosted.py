"""Hosted models: their dialects, their thinking and their prices."""

import json
from datetime import UTC, datetime

import genai_prices
import pytest

import smallfirst as sf
from smallfirst.core.model_signature import Decoding, Server, Signature
from smallfirst.core.output import Output
from smallfirst.core.output_table import Outputs
from smallfirst.core.prices import Prices, output_costs
from smallfirst.core.spending import Account, Spending
from smallfirst.models import engine_registry
from smallfirst.models.engine import Hardware, in_order
from smallfirst.models.list_prices import list_prices_of
from smallfirst.protocols.openai.chat_replies import output_of
from smallfirst.protocols.openai.chat_requests import CHAT, read_request, write_request
from smallfirst.protocols.openai.chat_streams import ChatStreamReader
from smallfirst.protocols.protocol_registry import PROTOCOLS
from smallfirst.recording.replay import load_replay
from tests.models.test_remote import SUMS, generated, record
from tests.support.helpers import chat, cli, read_lines, write_lines
from tests.support.serving import serving, write_config
from tests.support.upstream import THOUGHT, answer


def test_content_may_be_a_list_of_parts(upstream):
    [output] = generated(f"openai:large+parts@{upstream.url}", "1 + 2")
    assert (output.text, output.error, output.thought) == ("It is 3", None, True)


def test_empty_arguments_are_an_empty_object(upstream):
    [output] = generated(f"openai:small+bare-tool@{upstream.url}", "1 + 2")
    assert (output.fault, output.tool_calls[0]["function"]["arguments"]) == (None, "{}")


def part(name=None, arguments="", **more):
    return {"function": {"name": name, "arguments": arguments}, **more}


@pytest.mark.parametrize(
    "parts",
    [
        [part("a", "{}", id="1"), part("b", '{"x"', id="2"), part(None, ": 1}")],
        [part("a", "", id="1", index=0), part("b", '{"x": 1}', id="2", index=0)],
        [part("a", "{}"), part("b", '{"x": 1}')],
        [part("a", "{", id="1"), part("b", '{"x": 1}', id="2"), part(None, "}", id="1")],
        [part("a", "{", index=3), part("b", '{"x": 1}', index=5), part(None, "}", index=3)],
    ],
)
def test_streamed_calls_stay_apart(parts):
    gathered = ChatStreamReader()
    passed_on = [gathered.add({"choices": [{"delta": {"tool_calls": [given]}}]}, True).original for given in parts]
    gathered.add({"choices": [{"delta": {}, "finish_reason": "tool_calls"}]}, True)
    calls = [call["function"] for call in gathered.reply()["choices"][0]["message"]["tool_calls"]]
    assert calls == [{"name": "a", "arguments": "{}"}, {"name": "b", "arguments": '{"x": 1}'}]
    assert [event["choices"][0]["delta"]["tool_calls"][0]["index"] for event in passed_on[:2]] == [0, 1]


@pytest.mark.parametrize("fault", ["inner-error", "broke-off"])
def test_an_error_inside_a_200_is_tried_again_and_never_scored(upstream, monkeypatch, fault):
    monkeypatch.setattr("smallfirst.models.remote.remote_engine.FIRST_PAUSE", 0)
    [output] = generated(f"openai:large+{fault}@{upstream.url}", "1 + 2")
    assert (output.text, output.failure.status, len(upstream.requests)) == (None, 503, 5)
    assert "Too busy" in output.error


@pytest.mark.parametrize(("status", "cure"), [(401, "its key"), (402, "out of credit"), (404, "the model's name")])
@pytest.mark.slow
def test_a_fault_of_the_setup_is_named_and_not_tried_again(upstream, status, cure):
    [output] = generated(f"openai:large+{status}@{upstream.url}", "1 + 2")
    assert (cure in output.error, len(upstream.requests)) == (True, 1)
    with serving("-m", f"openai:large+{status}@{upstream.url}") as served, pytest.raises(Exception, match=cure):
        served.client().with_options(max_retries=2).chat.completions.create(model="m", messages=chat("1"))
    assert len(upstream.requests) == 2


@pytest.mark.slow
def test_log_probs_that_are_all_zero_are_not_recorded(tmp_path, upstream):
    assert "gives 0.0 for every log-prob" in record(tmp_path, upstream, small="small+zeros").err
    assert not load_replay(tmp_path / "r").outputs[0].has("logprobs").any()
    twice_certain = {"token": "a", "logprob": 0, "top_logprobs": [{"token": text, "logprob": 0} for text in "ab"]}
    reply = {"choices": [{"message": {"content": "a"}, "logprobs": {"content": [twice_certain]}}]}
    assert output_of(reply, logprobs=True).fault == "zeros"


def test_openais_own_headers_go_only_with_its_key(upstream, monkeypatch):
    for name in ("ORG_ID", "PROJECT_ID", "API_KEY"):
        monkeypatch.setenv(f"OPENAI_{name}", "secret")
    generated(f"openai:large@{upstream.url}", "1")
    monkeypatch.setenv("OPENAI_BASE_URL", upstream.url)
    generated("openai:large", "1")
    assert [list(body["headers"].values()).count("secret") for body in upstream.requests] == [0, 2]


def test_an_azure_address_keeps_its_version_and_gets_its_header(upstream, monkeypatch):
    monkeypatch.setenv("KEY", "secret")
    address = upstream.url.replace("/v1", "/openai/deployments/large/chat/completions?api-version=2026-01-01")
    [output] = generated(f"openai:large@{address}", "1 + 2", api_key_env="KEY")
    [sent] = upstream.requests
    assert (output.text, sent["query"], sent["headers"]["api-key"]) == ("It is 3", "api-version=2026-01-01", "secret")
    assert Server(base_url="https://x.openai.azure.com/").base_url == "https://x.openai.azure.com/openai/v1"


def written(body, extra, limited=True, refused=(), **decoding):
    signature = Signature(
        model="m", revision="", engine="openai", precision="", decoding=Decoding(**decoding), extra=extra
    )
    request = read_request(CHAT, {"messages": chat("1"), **body})
    return write_request(request, signature, logprobs=False, limited=limited, stream=False, refused=set(refused))


def test_a_clients_fields_do_not_change_the_signature():
    extra = {"reasoning_effort": "none", "max_tokens": 50}
    body = written({"reasoning_effort": "high", "max_completion_tokens": 5, "user": "u"}, extra)
    assert (body["reasoning_effort"], body["max_tokens"], body["user"]) == ("none", 5, "u")


def test_an_early_model_that_reasons_takes_a_request_that_was_meant_for_another():
    asked = {"temperature": 0, "top_p": 1, "max_tokens": 5}
    refused = ["temperature", "top_p", "max_tokens"]
    early = written(asked, {}, refused=refused, max_new_tokens=0, thinking_tokens=100)
    assert early == {"model": "m", "messages": chat("1"), "max_completion_tokens": 105}
    assert written(asked, {}, limited=False, refused=refused).items() >= asked.items()


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["small", "large"])
def test_a_reasoning_model_works_as_either_stage_with_no_flag(tmp_path, upstream, stage):
    result = record(tmp_path, upstream, **{stage: f"{stage}+thinks"})
    assert (result.status, "reasons before it answers" in result.err) == (0, True)
    replay = load_replay(tmp_path / "r")
    outputs = replay.outputs[stage == "large"]
    assert outputs.values("text") == [answer(stage, prompt) for prompt in SUMS]
    assert set(outputs.values("output_tokens")) == {THOUGHT + 3, THOUGHT + 3 + 128}  # a first try is charged too
    sf.fit(tmp_path / "r", defer=0.5, rule="random").save(tmp_path / "c")
    answers = sf.Cascade.load(tmp_path / "c", config=tmp_path / "models.toml").batch(SUMS)
    assert [given.text for given in answers] == [answer(given.model, SUMS[n]) for n, given in enumerate(answers)]
    upstream.requests.clear()
    assert (record(tmp_path, upstream, **{stage: f"{stage}+thinks"}).status, upstream.requests) == (0, [])


def test_a_reasoning_model_that_nothing_probed_gets_room_and_is_charged_for_both_tries(upstream):
    spec = engine_registry.find_spec(f"openai:small+thinks@{upstream.url}", {})
    engine = engine_registry.load(engine_registry.sign(spec, Decoding(max_new_tokens=0), Hardware()), Hardware())
    first, second = (in_order(engine.generate([sf.Request("1 + 2", settings={"max_tokens": 8})]))[0] for _ in "12")
    assert first.text == second.text == answer("small", "1 + 2")
    assert (first.output_tokens, second.output_tokens) == (8 + THOUGHT + 3, THOUGHT + 3)


def test_max_spend_sets_the_thinking_aside(tmp_path, upstream):
    config = write_config(tmp_path / "m.toml", upstream.url, large="large+thinks")
    recording = sf.record(SUMS, ["large"], tmp_path / "r", config=config, max_spend=5)
    assert not any(body.get("max_completion_tokens", 0) > 128 for body in upstream.requests)
    assert len(recording) == len(SUMS)


@pytest.mark.parametrize("read", [2000, 400_000])
@pytest.mark.parametrize("model", ["gpt-6-luna", "claude-sonnet-4-5"])
def test_list_prices_give_what_genai_prices_bills(model, read):
    usage = {"prompt_tokens": read, "completion_tokens": 10, "total_tokens": read + 510}
    usage["prompt_tokens_details"] = {"cached_tokens": 1024, "cache_write_tokens": 300}
    output = output_of({"choices": [{"message": {"content": "a"}}], "usage": usage}, logprobs=False)
    used = genai_prices.Usage(input_tokens=read, output_tokens=510, cache_read_tokens=1024, cache_write_tokens=300)
    expected = float(genai_prices.calc_price(used, model).total_price)
    assert output_costs([output], "money", list_prices_of(model))[0] == pytest.approx(expected)
    assert output_costs([Output(error="down")], "money", list_prices_of(model))[0] == 0


def billed(model, used, **context):
    return float(genai_prices.calc_price(genai_prices.Usage(**used), model, **context).total_price)


def live_and_stored_cost(output, prices):
    [live], [stored] = output_costs([output], "money", prices), Outputs.of([output]).costs("money", prices)
    assert live == stored
    return live


@pytest.mark.parametrize("read", [2000, 400_000])
@pytest.mark.parametrize("tier", ["default", "flex", "priority", "fast"])
def test_a_reply_is_priced_in_the_tier_that_it_names(tier, read):
    usage = {"input_tokens": read, "output_tokens": 10}
    gathered = ChatStreamReader()
    gathered.add({"choices": [{"delta": {}, "finish_reason": "stop"}], "service_tier": tier, "usage": usage}, False)
    response = PROTOCOLS["/responses"].as_chat_reply({"output": [], "service_tier": tier, "usage": usage})
    expected = billed("gpt-6-sol", usage, price_context={"service_tier": tier})
    listed = list_prices_of("gpt-6-sol")
    for reply in (gathered.reply(), response):
        for prices in (listed, listed.model_copy(update={"tiers": None})):
            assert live_and_stored_cost(output_of(reply, False), prices) == pytest.approx(expected)


@pytest.mark.parametrize("speed", ["standard", "fast"])
def test_an_hours_cache_and_fast_mode_are_priced_as_anthropic_bills_them(speed):
    usage = {"input_tokens": 10, "output_tokens": 5, "cache_read_input_tokens": 70, "cache_creation_input_tokens": 900}
    usage |= {"cache_creation": {"ephemeral_1h_input_tokens": 800}, "speed": speed, "service_tier": "priority"}
    output = output_of(PROTOCOLS["/messages"].as_chat_reply({"content": [], "usage": usage}), False)
    used = {"input_tokens": 980, "output_tokens": 5, "cache_read_tokens": 70, "cache_write_tokens": 900}
    expected = billed("claude-opus-5-5", used | {"cache_write_1h_tokens": 800}, price_context={"speed": speed})
    listed = list_prices_of("claude-opus-5-5")
    for prices in (listed, listed.model_copy(update={"tiers": None, "per_million_cache_write_1h_tokens": None})):
        assert live_and_stored_cost(output, prices) == pytest.approx(expected)


def test_a_call_is_priced_at_its_time_of_day():
    address, used = "https://api.deepseek.com/v1", {"input_tokens": 1000, "output_tokens": 10}
    times = [datetime.now(UTC).replace(hour=hour) for hour in range(24)]
    expected = [billed("deepseek-flash", used, provider_api_url=address, genai_request_timestamp=at) for at in times]
    prices = list_prices_of("deepseek-flash", address)
    assert len(set(expected)) == 2
    assert [live_and_stored_cost(Output(**used, called_at=at.timestamp()), prices) for at in times] == pytest.approx(
        expected
    )


def test_max_spend_holds_in_a_dearer_tier():
    signature = Signature(model="m", revision="", engine="openai", precision="", decoding=Decoding(max_new_tokens=100))
    prices = Prices(per_million_output_tokens=10_000)  # 1 for a whole output
    requests = [sf.Request("1")] * 10
    asking = signature.model_copy(update={"extra": {"service_tier": "priority"}})
    assert Account(Spending(1.5), "m", asking, prices).affordable(requests) == 0
    by_default = Account(Spending(9), "m", signature, prices)
    by_default.add(requests[0], Output(input_tokens=1, output_tokens=1, service_tier="priority"))
    assert (by_default.spending.total, by_default.affordable(requests)) == (0.02, 4)


@pytest.mark.slow
def test_a_recording_in_the_flex_tier_costs_half_wherever_it_is_read(tmp_path, upstream):
    result = record(tmp_path, upstream, more='extra = { service_tier = "flex" }')
    half = [(len(prompt) + 2 * 3) / 2000 for prompt in SUMS]
    assert (result.status, load_replay(tmp_path / "r").cost[1].tolist()) == (0, pytest.approx(half))
    assert json.loads(cli("show", tmp_path / "r", "--json").out)["models"][1]["cost"] == pytest.approx(sum(half) / 60)
    sf.export(tmp_path / "r", tmp_path / "out.jsonl")
    assert [line["outputs"]["large"]["cost"] for line in read_lines(tmp_path / "out.jsonl")] == pytest.approx(half)


def test_calls_side_by_side_each_take_their_own_time_and_share_a_price_for_it(upstream):
    upstream.gather = 8
    outputs = generated(f"openai:large+gather@{upstream.url}", *map(str, range(8)))
    all_in = max(body["time"] for body in upstream.requests)
    waits = {body["messages"][0]["content"]: all_in - body["time"] for body in upstream.requests}
    assert all(output.seconds >= waits[str(n)] for n, output in enumerate(outputs))
    paid_for = output_costs(outputs, "money", Prices(per_hour=3600))
    assert all(paid < output.seconds for paid, output in zip(paid_for, outputs, strict=True))


def test_only_a_model_that_nobody_can_host_is_priced_by_its_name(tmp_path, upstream, caplog):
    assert list_prices_of("gpt-oss-20b", upstream.url) is list_prices_of("deepseek-chat", upstream.url) is None
    assert list_prices_of("deepseek-chat", "https://api.deepseek.com/v1").per_million_input_tokens > 0
    caplog.set_level("INFO", "smallfirst")
    models = [f"openai:{name}@{upstream.url}" for name in ("gpt-6-luna", "gpt-6-sol")]
    replay = load_replay(sf.record(["1 + 2"], models, tmp_path / "r"))
    rates = [list_prices_of(name) for name in ("gpt-6-luna", "gpt-6-sol")]
    billed = [(5 * rate.per_million_input_tokens + 3 * rate.per_million_output_tokens) / 1e6 for rate in rates]
    assert (replay.unit, replay.cost[:, 0].tolist()) == ("money", pytest.approx(billed))
    assert "gpt-6-sol is priced at $" in caplog.text


def test_a_log_without_costs_is_priced_by_its_tokens(tmp_path):
    reply = {"choices": [{"message": {"role": "assistant", "content": "yes"}}]}
    call = {"call_type": "completion", "status": "success", "model": "gpt-6-luna", "response": json.dumps(reply)}
    lines = [call | {"messages": chat(f"Is {n} odd?"), "prompt_tokens": 100, "completion_tokens": 1} for n in range(3)]
    replay = load_replay(sf.import_(write_lines(tmp_path / "log.jsonl", lines), tmp_path / "r"))
    rate = list_prices_of("gpt-6-luna")
    assert replay.cost[0, 0] == pytest.approx(
        (100 * rate.per_million_input_tokens + rate.per_million_output_tokens) / 1e6
    )

"""Every client protocol, through its official SDK, before every kind of upstream."""

import json
from dataclasses import dataclass

import anthropic
import httpx2
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

import smallfirst as sf
from tests.support.helpers import chat
from tests.support.serving import EASY, HARD, serving
from tests.support.strict import ROUTES, SIGNATURE, STAND_IN, Strict, signatures_in
from tests.support.upstream import answer

pytestmark = pytest.mark.slow

FUNCTION = {"name": "add", "parameters": {"type": "object", "properties": {"sum": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
BYPASS = {"x-smallfirst-bypass": "1"}
QUICK_PINGS = """
from smallfirst.cli.main import main
from smallfirst.gateway import reply_writer
reply_writer.PING_SECONDS = 0.3
main()
"""
every_upstream = pytest.mark.parametrize("kind", ROUTES)
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@dataclass
class Reply:
    model: str
    text: str
    call: tuple | None  # its name and arguments
    with_result: list  # the turns that give the call's result
    headers: httpx2.Headers


class Client:
    """Each method asks in one protocol. A reply must also be valid by the SDK's own types."""

    def __init__(self, url):
        self.headers = None
        hooks = {"response": [lambda response: setattr(self, "headers", response.headers)]}
        options = {"api_key": "unused", "max_retries": 0, "http_client": httpx2.Client(event_hooks=hooks)}
        self.openai = openai.OpenAI(base_url=url, **options)
        self.anthropic = anthropic.Anthropic(base_url=url.removesuffix("/v1"), **options)

    def chat(self, kind, turns, stream=False, tools=False, **more):
        body = {"model": kind, "messages": turns, "max_completion_tokens": 100} | more
        body |= {"tools": TOOLS} if tools else {}
        if stream:
            state = ChatCompletionStreamState()
            for chunk in self.openai.chat.completions.create(stream=True, **body):
                state.handle_chunk(chunk)
            whole = state.get_final_completion()
        else:
            whole = self.openai.chat.completions.create(**body)
            openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
        message = whole.choices[0].message
        assert whole.choices[0].finish_reason == ("tool_calls" if message.tool_calls else "stop")
        if not message.tool_calls:
            return Reply(whole.model, message.content, None, [], self.headers)
        [call] = message.tool_calls
        function = {"name": call.function.name, "arguments": call.function.arguments}
        made = {"role": "assistant", "tool_calls": [{"id": call.id, "type": "function", "function": function}]}
        result = {"role": "tool", "tool_call_id": call.id, "content": "five"}
        return Reply(
            whole.model, "", (function["name"], json.loads(function["arguments"])), [made, result], self.headers
        )

    def responses(self, kind, turns, stream=False, tools=False, **more):
        body = {"model": kind, "input": turns, "max_output_tokens": 100} | more
        body |= {"tools": [{"type": "function", **FUNCTION}]} if tools else {}
        if stream:
            with self.openai.responses.stream(**body) as events:
                seen = list(events)
                whole = events.get_final_response()
            assert "".join(one.delta for one in seen if one.type == "response.output_text.delta") == whole.output_text
            assert {one.response.id for one in seen if hasattr(one, "response")} == {whole.id}
        else:
            whole = self.openai.responses.create(**body)
            openai.types.responses.Response.model_validate(whole.to_dict())
        [item] = whole.output
        if item.type == "message":
            return Reply(whole.model, whole.output_text, None, [], self.headers)
        result = {"type": "function_call_output", "call_id": item.call_id, "output": "five"}
        made = item.model_dump(include={"type", "id", "call_id", "name", "arguments"})
        return Reply(whole.model, "", (item.name, json.loads(item.arguments)), [made, result], self.headers)

    def messages(self, kind, turns, stream=False, tools=False, **more):
        body = {"model": kind, "messages": turns, "max_tokens": 100} | more
        body |= {"tools": [{"name": "add", "input_schema": FUNCTION["parameters"]}]} if tools else {}
        if stream:
            with self.anthropic.messages.stream(**body) as events:
                whole = events.get_final_message()
        else:
            whole = self.anthropic.messages.create(**body)
            anthropic.types.Message.model_validate(whole.to_dict())
        [block] = whole.content
        assert whole.stop_reason == ("end_turn" if block.type == "text" else "tool_use")
        if block.type == "text":
            return Reply(whole.model, block.text, None, [], self.headers)
        made = {"role": "assistant", "content": [block.model_dump(include={"type", "id", "name", "input"})]}
        result = chat([{"type": "tool_result", "tool_use_id": block.id, "content": "five"}])
        return Reply(whole.model, "", (block.name, block.input), [made, *result], self.headers)


@pytest.fixture(scope="module")
def server():
    with Strict() as upstream:
        yield upstream


@pytest.fixture(scope="module")
def gateway(server, tmp_path_factory):
    """A task for each kind of last model, named after it."""
    folder = tmp_path_factory.mktemp("conformance")
    rows = [{"messages": chat(f"{n} + 7")} | ({"tools": TOOLS} if n % 2 else {}) for n in range(72)]
    for kind in ROUTES:
        api = 'api = "responses"' * (kind == "responses")
        engine = "anthropic" if kind == "anthropic" else "openai"
        (config := folder / f"{kind}.toml").write_text(
            f'[models.small]\nmodel = "openai:small@{server.address("compatible")}"\n'
            "prices = { per_million_input_tokens = 1, per_million_output_tokens = 1 }\n"
            f'[models.large]\nmodel = "{engine}:large@{server.address(kind)}"\n{api}\n'
            "prices = { per_million_input_tokens = 1000, per_million_output_tokens = 2000 }\n"
        )
        recording = sf.record(rows, ["small", "large"], folder / kind, config=config, batch_size=16)
        assert not recording.errors
        sf.fit(recording, defer=0.5, rule="chow-sum").save(folder / f"{kind}.cascade")
    with serving(*(f"{kind}={folder / kind}.cascade" for kind in ROUTES), program=("-c", QUICK_PINGS)) as served:
        yield served
        assert "failed with" not in served.log


@pytest.fixture(scope="module")
def client(gateway):
    return Client(gateway.url)


@pytest.fixture(params=["chat", "responses", "messages"])
def ask(request, client):
    return getattr(client, request.param)


@every_upstream
@streamed_or_not
@pytest.mark.parametrize("tools", [False, True], ids=["text", "tools"])
@pytest.mark.parametrize(("prompt", "model"), [(EASY, "small"), (HARD, "large")], ids=["early", "deferred"])
def test_a_client_gets_the_answer(ask, server, kind, stream, tools, prompt, model):
    server.accepted.clear()
    reply = ask(kind, chat(prompt), stream, tools)
    expected = answer(model, prompt)
    assert (reply.model, reply.text, reply.call) == (
        model,
        *(("", ("add", {"sum": expected})) if tools else (expected, None)),
    )
    assert reply.headers["x-request-id"] == reply.headers["request-id"] == server.request_id
    assert [sent["model"] for sent in server.accepted] == ["small", "large"][: 1 + (model == "large")]
    if tools:
        after = ask(kind, [*chat(prompt), *reply.with_result], stream, tools)
        assert (after.model, after.text) == ("large", "The tool said five")
        if kind == "gemini":
            assert signatures_in(server.accepted[-1]) == [SIGNATURE if model == "large" else STAND_IN]
    for sent in server.accepted:
        assert "reasoning_effort" not in sent
        assert "reasoning" not in sent
        assert 100 in (sent.get(name) for name in ("max_tokens", "max_completion_tokens", "max_output_tokens"))
        if sent["route"] == "responses":  # which stores by default, as only its own clients expect
            assert sent.get("store", True) == (ask.__name__ == "responses")


@every_upstream
@streamed_or_not
def test_settings_that_the_last_model_lacks_do_not_fail_a_translated_request(client, kind, stream):
    sampling = {} if kind == "anthropic" else {"temperature": 0.2}
    reply = client.messages(kind, chat(HARD), stream, stop_sequences=[" is"], extra_body=sampling)
    assert reply.text == ("It" if kind in ("reasoning", "responses") else answer("large", HARD))  # the others ignore it


def test_a_model_that_has_shown_its_form_is_not_asked_in_another_again(client, server):
    for _ in range(4):
        before = server.refused
        client.messages("reasoning", chat(HARD))
        client.messages("reasoning", chat(HARD), tools=True)
    assert server.refused == before


def test_a_clients_effort_reaches_the_last_model_beside_tools(client, server):
    client.messages("reasoning", chat(HARD), tools=True, output_config={"effort": "high"})
    assert server.accepted[-1]["reasoning"] == {"effort": "high"}


def test_openais_own_fields_are_put_into_anthropics_words(client, server):
    hints = {"prompt_cache_key": "k", "safety_identifier": "s", "prompt_cache_retention": "24h", "verbosity": "low"}
    client.chat("anthropic", chat(HARD), service_tier="flex", reasoning_effort="minimal", **hints)
    assert server.accepted[-1]["output_config"] == {"effort": "low"}
    client.responses("anthropic", chat(HARD), service_tier="default", text={"verbosity": "low"}, prompt_cache_key="k")
    assert server.accepted[-1]["service_tier"] == "standard_only"


def test_a_chat_is_stored_only_where_it_asks(client, server):
    client.chat("responses", chat(HARD), store=True)
    assert server.accepted[-1]["store"] is True


@pytest.mark.parametrize(
    ("protocol", "kind", "field", "reason"),
    [
        ("messages", "anthropic", {"thread": {"type": "continue", "previous_message_id": "msg_up"}}, "thread"),
        ("messages", "anthropic", {"compaction": {"type": "summarize"}}, "compaction"),
        ("messages", "anthropic", {"inference_geo": "us"}, "unknown fields"),
        ("messages", "anthropic", {"output_config": {"task_budget": {"total": 9}}}, "unknown fields"),
        ("responses", "responses", {"reasoning": {"mode": "pro"}}, "unknown fields"),
        ("responses", "responses", {"moderation": {"model": "m"}}, "unknown fields"),
        ("chat", "compatible", {"session_id": "s1"}, "unknown fields"),
        ("chat", "compatible", {"web_search_options": {}}, "built-in tools"),
    ],
)
def test_state_and_unknown_fields_reach_only_the_last_model(gateway, client, server, protocol, kind, field, reason):
    ask = getattr(client, protocol)
    before = gateway.get("/status")["tasks"][kind]["pinned"].get(reason, 0)
    server.accepted.clear()
    assert ask(kind, chat(EASY), extra_body=field).model == "large"
    [sent] = server.accepted
    assert sent.items() >= field.items()
    assert gateway.get("/status")["tasks"][kind]["pinned"][reason] == before + 1
    if protocol == "chat":
        assert next(iter(field)) in gateway.log
    else:  # dropping it could lose the conversation
        with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match=next(iter(field))):
            ask("compatible" if protocol == "messages" else "anthropic", chat(EASY), extra_body=field)


def test_fields_that_change_no_answer_leave_a_request_to_the_early_stage(client):
    hints = {"user": "u", "metadata": {"a": "b"}, "prompt_cache_key": "k", "store": False, "extra_body": {"new": None}}
    assert client.chat("compatible", chat(EASY), **hints).model == "small"
    assert client.responses("compatible", chat(EASY), include=[], truncation="auto", **hints).model == "small"
    assert client.messages("compatible", chat(EASY), metadata={"user_id": "u"}, service_tier="auto").model == "small"


def test_anthropics_pings_reach_its_clients(gateway):
    body = {"model": "anthropic", "messages": chat("large:pings"), "max_tokens": 9, "stream": True}
    assert httpx2.post(f"{gateway.url}/messages", json=body, headers=BYPASS).text.count('"from":"upstream"') == 2


def test_a_silent_last_model_does_not_leave_a_stream_silent(gateway, ask):
    prompt = "1 + 2 large:long-wait"
    reply = ask("compatible", chat(prompt), stream=True, extra_headers=BYPASS)
    # The server's id is missing, since the stream began before its reply did.
    assert (reply.text, reply.headers["x-smallfirst-model"]) == ("It is 3", "large")
    assert "x-request-id" not in reply.headers


def test_a_rate_limits_headers_reach_the_client(ask, server, monkeypatch):
    headers = {"retry-after-ms": "1500", "x-should-retry": "false"}
    monkeypatch.setattr(server, "trouble", lambda body: (429, {"error": {"message": "Slow down."}}, headers))
    with pytest.raises((openai.RateLimitError, anthropic.RateLimitError)) as limited:
        ask("compatible", chat(HARD), extra_headers=BYPASS)
    assert {name: limited.value.response.headers[name] for name in headers} == headers


def cost_of(gateway, protocol, kind, stream):
    body = {"input": "1 + 2"} if protocol == "responses" else {"messages": chat("1 + 2"), "max_completion_tokens": 99}
    body = {"messages": chat("1 + 2"), "max_tokens": 99} if protocol == "messages" else body
    body |= {"stream_options": {"include_usage": True}} if stream and protocol == "chat/completions" else {}
    reply = httpx2.post(f"{gateway.url}/{protocol}", json=body | {"model": kind, "stream": stream}, headers=BYPASS)
    if not stream:
        return float(reply.headers["x-smallfirst-cost"])
    [closing] = (line for line in reply.text.splitlines() if "smallfirst_cost" in line)
    return json.loads(closing.removeprefix("data: "))["smallfirst_cost"]


@streamed_or_not
@pytest.mark.parametrize("protocol", ["chat/completions", "responses", "messages"])
def test_a_replys_tier_and_cache_writes_set_its_cost(gateway, server, monkeypatch, protocol, stream):
    monkeypatch.setattr(server, "tier", "flex")
    hour = {"cache_creation_input_tokens": 50, "cache_creation": {"ephemeral_1h_input_tokens": 40}, "speed": "fast"}
    compaction = {"iterations": [{"type": "compaction", "input_tokens": 7, "output_tokens": 1}]}
    monkeypatch.setattr(server, "usage", hour | compaction)
    in_flex = (5 * 1000 + 3 * 2000) / 2
    in_fast_mode = 2 * ((10 + 7 + 100 + 10) * 1000 + 40 * 2000 + (3 + 1) * 2000)
    costs = [1e6 * cost_of(gateway, protocol, kind, stream) for kind in ("compatible", "responses", "anthropic")]
    assert costs == pytest.approx([in_flex, in_flex, in_fast_mode])

"""The official SDKs through the gateway, in each protocol, before upstreams of each protocol."""

import http.client
import json

import anthropic
import httpx2
import openai
import pydantic
import pytest

import smallfirst as sf
from tests.support.helpers import chat
from tests.support.providers import Providers
from tests.support.serving import EASY, HARD, serving, three_cascades
from tests.support.upstream import answer

pytestmark = pytest.mark.slow

SCHEMA = {"type": "object", "properties": {"sum": {"type": "string"}}, "required": ["sum"]}
FUNCTION = {"type": "function", "name": "add", "parameters": SCHEMA}
IMAGE = "data:image/png;base64,AAAA"
every_upstream = pytest.mark.parametrize("task", ["chat", "responses", "messages"])
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Sum(pydantic.BaseModel):
    sum: str


@pytest.fixture(scope="module")
def server():
    with Providers() as upstream:
        yield upstream


@pytest.fixture(scope="module")
def gateway(server, tmp_path_factory):
    cascades = three_cascades(tmp_path_factory.mktemp("protocols"), server.url)
    with serving(*cascades, "--pass-through", "get /v1/files/") as served:
        yield served
        assert "failed with" not in served.log


@pytest.fixture(scope="module")
def client(gateway):
    return gateway.client()


@pytest.fixture(scope="module")
def claude(gateway):
    return anthropic.Anthropic(base_url=gateway.url.removesuffix("/v1"), api_key="unused", max_retries=0)


def respond(client, stream, **body):
    if not stream:
        return client.responses.create(**body)
    with client.responses.stream(**body) as events:
        seen = list(events)
        whole = events.get_final_response()
    assert "".join(event.delta for event in seen if event.type == "response.output_text.delta") == whole.output_text
    assert {event.response.id for event in seen if hasattr(event, "response")} == {whole.id}
    return whole


def message(claude, stream, **body):
    if not stream:
        return claude.messages.create(max_tokens=100, **body)
    with claude.messages.stream(max_tokens=100, **body) as events:
        return events.get_final_message()


@every_upstream
@streamed_or_not
def test_a_tools_result_may_name_the_response_that_called_it(client, task, stream):
    [call] = (first := respond(client, stream, model=task, input=HARD, tools=[FUNCTION])).output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "five"}
    second = respond(client, stream, model=task, tools=[FUNCTION], input=[result], previous_response_id=first.id)
    assert second.output_text == "The tool said five"


@every_upstream
def test_structured_output(client, claude, task):
    expected = Sum(sum=answer("large", HARD))
    assert client.responses.parse(model=task, input=HARD, text_format=Sum).output_parsed == expected
    assert (
        claude.messages.parse(model=task, messages=chat(HARD), max_tokens=99, output_format=Sum).parsed_output
        == expected
    )


@every_upstream
@streamed_or_not
def test_a_follow_up_on_an_early_stages_reply_reaches_the_last_model_whole(gateway, client, server, task, stream):
    before = gateway.get("/status")["tasks"][task]["pinned"].get("previous_response_id", 0)
    first = respond(client, stream, model=task, input=EASY)
    assert first.model == "small"
    assert client.responses.retrieve(first.id).output_text == first.output_text
    second = respond(client, stream, model=task, input="2 + 2", previous_response_id=first.id)
    third = respond(client, stream, model=task, input="3 + 3", previous_response_id=second.id)
    assert [(one.model, one.output_text) for one in (second, third)] == [("large", "It is 4"), ("large", "It is 6")]
    sent = json.dumps(server.requests[-2], default=str)
    assert sent.index(EASY) < sent.index(first.output_text) < sent.index("2 + 2")
    assert gateway.get("/status")["tasks"][task]["pinned"]["previous_response_id"] == before + 2

    referring = [*chat(EASY), {"type": "item_reference", "id": first.output[0].id}, *chat(HARD)]
    assert respond(client, stream, model=task, input=referring).model == "large"
    assert first.output_text in json.dumps(server.requests[-1], default=str)


def test_a_reply_that_was_not_to_be_stored_or_was_deleted_is_gone(client):
    unstored = client.responses.create(model="chat", input=EASY, store=False)
    deleted = client.responses.create(model="chat", input=EASY)
    client.responses.delete(deleted.id)
    for gone in (unstored, deleted):
        with pytest.raises(openai.BadRequestError, match="Send the whole conversation"):
            client.responses.create(model="chat", input=EASY, previous_response_id=gone.id)
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(gone.id)
    with pytest.raises(openai.NotFoundError, match="resp_nobody"):
        client.responses.create(model="responses", input=EASY, previous_response_id="resp_nobody")


@pytest.mark.parametrize(
    ("reason", "fields"),
    [
        ("conversation", {"conversation": "conv_1"}),
        ("built-in tools", {"tools": [{"type": "web_search"}]}),
        ("reasoning", {"input": [{"type": "reasoning", "id": "rs_up", "encrypted_content": "x"}, *chat(EASY)]}),
    ],
)
def test_a_providers_state_goes_to_the_last_model_as_it_came(gateway, client, server, reason, fields):
    asked = len(server.asked("small"))
    body = {"input": EASY, "metadata": {"a": "b"}} | fields
    assert client.responses.create(model="responses", **body).model == "large"
    assert len(server.asked("small")) == asked
    assert {name: server.requests[-1][name] for name in body} == body
    assert gateway.get("/status")["tasks"]["responses"]["pinned"][reason] == 1


def test_thinking_and_marks_for_the_cache_reach_only_anthropic(claude, server):
    system = [{"type": "text", "text": "Add.", "cache_control": {"type": "ephemeral"}}]
    reply = claude.messages.with_raw_response.create(
        model="messages", system=system, messages=chat(HARD), max_tokens=99
    )
    assert "cache_control" not in json.dumps(server.requests[-2]["messages"])
    assert server.requests[-1]["system"] == system
    assert reply.parse().usage.cache_read_input_tokens == 100
    thought = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": "s"}]}
    turns = [*chat("1"), thought, *chat(EASY)]
    assert claude.messages.create(model="messages", messages=turns, max_tokens=99).model == "large"
    assert server.requests[-1]["messages"] == turns
    with pytest.raises(anthropic.BadRequestError, match="no form of this request's reasoning"):
        claude.messages.create(model="chat", messages=turns, max_tokens=99)


@every_upstream
def test_an_image_is_carried_to_each_upstream(client, server, task):
    parts = [{"type": "input_text", "text": "1 + 2"}, {"type": "input_image", "image_url": IMAGE}]
    client.responses.create(model=task, input=chat(parts), extra_headers={"x-smallfirst-bypass": "1"})
    expected = {
        "chat": {"url": IMAGE},
        "responses": IMAGE,
        "messages": {"type": "base64", "media_type": "image/png", "data": "AAAA"},
    }
    sent = server.requests[-1]
    part = (sent.get("input") or sent["messages"])[0]["content"][1]
    assert part.get("image_url", part.get("source")) == expected[task]


def test_errors_have_the_clients_shape_and_the_upstreams_wait_and_id(client, claude):
    with pytest.raises(anthropic.RateLimitError) as limited:
        claude.messages.create(model="responses", messages=chat("small:429 large:429"), max_tokens=99)
    error = limited.value
    assert (error.body["type"], error.body["error"]["type"]) == ("error", "rate_limit_error")
    assert (error.body["request_id"], error.request_id, error.response.headers["retry-after"]) == (
        "req_7",
        "req_7",
        "7",
    )
    with pytest.raises(openai.InternalServerError) as overloaded:
        client.responses.create(model="messages", input="small:500 large:529")
    error = overloaded.value
    assert (error.status_code, error.request_id, error.response.headers["retry-after"]) == (529, "req_9", "3")


@pytest.mark.parametrize("task", ["chat", "messages"])
def test_a_stream_that_is_cut_raises_in_each_client(client, claude, task):
    with pytest.raises(anthropic.APIStatusError, match="ended its stream"):
        message(claude, True, model=task, messages=chat("small:500 large:cut"))
    with pytest.raises(openai.APIError, match="ended its stream"):
        list(client.responses.create(model=task, input="small:500 large:cut", stream=True))


@pytest.mark.parametrize("route", ["responses", "messages", "messages/count_tokens"])
def test_a_malformed_body_gets_a_400(gateway, route):
    bad = [None, 3, "", [], [3], [{}], [{"role": 3}], {"a": 1}, [{"role": "user", "content": [3]}], [{"id": []}]]
    good = {"model": "chat"} | ({"input": "1"} if route == "responses" else {"max_tokens": 9, "messages": chat("1")})
    own = ("text", "instructions", "include") if route == "responses" else ("system", "thinking", "output_config")
    with httpx2.Client() as web:
        for value in bad:
            reply = web.post(f"{gateway.url}/{route}", json=good | {"input" if "input" in good else "messages": value})
            assert (reply.status_code, bool(reply.json()["error"]["message"])) == (400, True), value
            for name in ("tools", "tool_choice", "stream", *own):
                status = web.post(f"{gateway.url}/{route}", json=good | {name: value}).status_code
                assert status in (200, 400), (name, value)


def test_tokens_are_counted_by_anthropic_and_else_marked_as_estimated(claude, server):
    count = claude.messages.with_raw_response.count_tokens
    counted = count(model="messages", messages=chat("word " * 100))
    assert (counted.parse().input_tokens, json.loads(server.passed[-1]["body"])["model"]) == (41, "large")
    assert "x-smallfirst-estimated" not in counted.headers
    estimated = count(model="chat", messages=chat("word " * 100))
    assert 100 < estimated.parse().input_tokens < 200
    assert estimated.headers["x-smallfirst-estimated"] == "true"


def test_inference_routes_pass_through_without_the_clients_key(gateway, server):
    client = gateway.client("the-clients-own")
    reply = client.embeddings.with_raw_response.create(model="embed", input="a", extra_body={"api_base": "elsewhere"})
    assert (reply.parse().data[0].embedding, reply.headers["x-request-id"]) == ([0.5, 0.25], "req_e")
    assert "set-cookie" not in reply.headers
    assert json.loads(server.passed[-1]["body"]).keys() == {"model", "input", "encoding_format"}
    assert "the-clients-own" not in str(server.passed[-1]["headers"])
    assert client.audio.speech.create(model="tts", voice="a", input="a").content == bytes(range(256)) * 4096
    theirs = client.responses.create(model="responses", input=HARD)
    assert client.responses.retrieve(theirs.id).output_text == theirs.output_text
    with pytest.raises(openai.NotFoundError, match="No such one"):
        client.responses.retrieve("resp_nobody")
    assert client.files.list(limit=2).data == []
    assert server.passed[-1]["line"] == "GET /v1/files?limit=2"


@pytest.mark.parametrize(
    "line",
    [
        "DELETE /v1/files/a",
        "GET /v1/batches",
        "GET /v1/responses",
        "POST /v1/images/../../admin",
        "POST /v1/images/%2e%2e/files",
        "POST /v1/images/%252e%252e/files",
        "POST /v1/images/..%5Cfiles",
        "POST /v1/images/a%3Fb",
        "POST /v1/images/a%0Ab",
        "POST /v1//images",
        "POST /v1/embeddingsx",
    ],
)
def test_no_other_route_or_path_is_passed_on(gateway, server, line):
    before = len(server.passed)
    connection = http.client.HTTPConnection(httpx2.URL(gateway.url).netloc.decode())
    connection.request(*line.split())
    assert (connection.getresponse().status, len(server.passed)) == (404, before)


def test_the_anthropic_engine_prices_cached_input(server, tmp_path):
    config = tmp_path / "models.toml"
    prices = "per_million_input_tokens = 1000, per_million_cached_tokens = 100, per_million_output_tokens = 2000"
    config.write_text(f'[models.large]\nmodel = "anthropic:large"\nbase_url = "{server.url}"\nprices = {{ {prices} }}')
    sf.export(sf.record(["1 + 2"], ["large"], tmp_path / "r", config=config), tmp_path / "lines.jsonl")
    output = json.loads((tmp_path / "lines.jsonl").read_text())["outputs"]["large"]
    assert (output["text"], output["input_tokens"]) == ("It is 3", 110)
    assert output["cost"] == pytest.approx((10 * 1000 + 100 * 100 + 3 * 2000) / 1e6)

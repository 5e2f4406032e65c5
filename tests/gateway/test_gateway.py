"""A served cascade, through the official client."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx2
import openai
import pytest

import smallfirst as sf
from smallfirst.data.template import Shot, Template
from tests.support.helpers import chat, cli, eventually
from tests.support.serving import EARLIER_TURNS, OTHER_SHAPES, TOOLS, load, serving, sums_cascade, write_config
from tests.support.upstream import Upstream, answer, doubt

pytestmark = pytest.mark.slow


def prompt(hard, words=""):
    candidates = (f"{n} + 1 {words}".strip() for n in range(999))
    return next(one for one in candidates if (doubt(one) > 0.9 if hard else doubt(one) < 0.3))


EASY, HARD = prompt(False), prompt(True)


@pytest.fixture(scope="module")
def server():
    with Upstream() as upstream:
        yield upstream


@pytest.fixture(scope="module")
def cascade(server, tmp_path_factory):
    return sums_cascade(tmp_path_factory.mktemp("gateway"), server.url, rows=OTHER_SHAPES, rule="chow-sum")


@pytest.fixture(scope="module")
def served(cascade):
    with serving(cascade, "--timeout", 1) as gateway:
        yield gateway


@pytest.fixture
def client(served, server):
    server.requests.clear()
    return served.client()


@pytest.mark.parametrize(("text", "model", "price"), [(EASY, "small", 100), (HARD, "large", 1100)])
def test_the_reply_names_the_model_with_its_score_cost_and_usage(client, server, text, model, price):
    raw = client.chat.completions.with_raw_response.create(model="anything", messages=chat(text))
    reply = raw.parse()
    assert (reply.model, reply.choices[0].message.content) == (model, answer(model, text))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.choices[0].logprobs) == (len(text), 3, None)
    assert float(raw.headers["x-smallfirst-score"]) == pytest.approx(-doubt(text) - 0.02)
    assert float(raw.headers["x-smallfirst-cost"]) == pytest.approx((len(text) + 6) * price / 1e6)
    assert [(body["model"], "logprobs" in body) for body in server.requests] == [("small", True), ("large", False)][
        : 1 + (model == "large")
    ]


def test_the_gateway_decides_as_the_library_does(client, cascade):
    texts = [f"{n} + 11" for n in range(60)]
    models = [client.chat.completions.create(model="m", messages=chat(text)).model for text in texts]
    assert models == [one.model for one in sf.Cascade.load(cascade).batch(texts)]


@pytest.mark.parametrize(("text", "model"), [(EASY, "small"), (HARD, "large")])
@pytest.mark.parametrize("usage", [False, True])
def test_a_stream_holds_only_the_accepted_answer(client, text, model, usage):
    options = {"model": "m", "stream": True, "stream_options": {"include_usage": usage}}
    chunks = list(client.chat.completions.create(messages=chat(text), **options))
    choices = [chunk.choices[0] for chunk in chunks if chunk.choices]
    assert "".join(choice.delta.content or "" for choice in choices) == answer(model, text)
    assert [choice.finish_reason for choice in choices if choice.finish_reason] == ["stop"]
    assert len({(chunk.id, chunk.model, chunk.object) for chunk in chunks}) == 1
    assert [chunk.usage.completion_tokens for chunk in chunks if not chunk.choices] == [3] * usage
    assert "".join(
        one.choices[0].text for one in client.completions.create(prompt=text, **options) if one.choices
    ) == answer(model, text)
    assert client.completions.create(model="m", prompt=text).choices[0].text == answer(model, text)


def test_the_last_stage_streams_live_and_a_client_that_leaves_cancels_it(client, server):
    before = server.cancelled
    with client.chat.completions.create(model="m", messages=chat(prompt(True, "large:hang")), stream=True) as stream:
        assert next(stream).choices[0].delta.content == "It"  # though the server never sends the rest
    eventually(lambda: server.cancelled == before + 1)
    with pytest.raises(openai.APITimeoutError):
        client.chat.completions.create(model="m", messages=chat(prompt(True, "large:stall")), timeout=0.5)
    eventually(lambda: server.cancelled == before + 2)


@pytest.mark.parametrize(("words", "model"), [("small:measured-tool", "small"), ("small:tool large:tool", "large")])
def test_turns_tools_and_other_fields_pass_through(client, server, words, model):
    turns = [*EARLIER_TURNS, *chat(words)]
    asked = {"model": "m", "messages": turns, "tools": TOOLS, "extra_body": {"seed": 1, "api_base": "elsewhere"}}
    whole = client.chat.completions.create(**asked)
    assert (whole.model, whole.served_by) == (model, "upstream")
    [streamed] = [
        call
        for one in client.chat.completions.create(**asked, stream=True)
        for call in one.choices[0].delta.tool_calls or ()
    ]
    assert (streamed.index, streamed.function.arguments) == (
        0,
        whole.choices[0].message.tool_calls[0].function.arguments,
    )
    for sent in server.requests:
        assert (sent["messages"], sent["tools"], sent["seed"], "api_base" in sent) == (turns, TOOLS, 1, False)


@pytest.mark.parametrize(
    ("given", "fault"),
    [
        *((one, "failed") for one in ("429", "500", "400", "garbage", "broken")),
        ("stall", "timeout"),
        ("length", "truncated"),
        ("null", "missing"),
        ("marker", "marker"),
        ("speculative", "speculative"),
        ("reasoning", "reasoning"),
    ],
)
def test_a_small_model_that_fails_defers_and_is_counted(client, served, given, fault):
    def counted():
        return sum(
            one["count"] for one in served.get("/status")["faults"] if (one["model"], one["fault"]) == ("small", fault)
        )

    before = counted()
    assert client.chat.completions.create(model="m", messages=chat(prompt(False, f"small:{given}"))).model == "large"
    assert counted() == before + 1
    assert "+ 1" not in served.log


def test_invalid_json_defers(client):
    asked = {"model": "m", "response_format": {"type": "json_object"}}
    assert client.chat.completions.create(messages=chat(prompt(False, "small:json")), **asked).model == "small"
    assert client.chat.completions.create(messages=chat(EASY), **asked).model == "large"


@pytest.mark.parametrize("setting", [{"temperature": 0.7}, {"n": 2}, {"stop": ["x"]}, {"logit_bias": {"1": 5}}])
def test_settings_that_the_rule_was_not_fitted_for_defer(client, served, server, setting):
    before = served.get("/status")["unfitted"]
    assert client.chat.completions.create(model="m", messages=chat(EASY), **setting).model == "large"
    [sent] = server.requests
    assert setting.items() <= sent.items()
    assert client.chat.completions.create(model="m", messages=chat(EASY), temperature=0, top_p=1, n=1).model == "small"
    assert served.get("/status")["unfitted"] == before + 1


def test_a_refusal_that_a_client_caused_changes_no_other_request(client):
    client.chat.completions.create(model="m", messages=chat(prompt(False, "small:strict")), seed=1)
    assert client.chat.completions.create(model="m", messages=chat(EASY)).model == "small"
    with pytest.raises(openai.BadRequestError, match="logprobs"):
        client.chat.completions.create(model="m", messages=chat(prompt(True, "large:strict")), logprobs=True)


def test_a_cheaper_model_alone_is_not_given_untested_settings(server, tmp_path):
    with serving(sums_cascade(tmp_path, server.url, keep=0.5)) as served:
        create = served.client().chat.completions.create
        assert [create(model="m", messages=chat(HARD), temperature=value).model for value in (0, 1)] == [
            "small",
            "large",
        ]


def test_only_the_small_model_is_held_to_the_fitted_length(client, server):
    client.chat.completions.create(model="m", messages=chat(HARD), max_completion_tokens=900)
    assert [(one.get("max_tokens"), one.get("max_completion_tokens")) for one in server.requests] == [
        (128, None),
        (None, 900),
    ]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fault", "status"), [("500", 502), ("401", 502), ("garbage", 502), ("429", 429), ("400", 400)]
)
def test_a_failed_last_model_never_passes_off_the_rejected_answer(client, stream, fault, status):
    with pytest.raises(openai.APIStatusError) as raised:
        client.chat.completions.create(model="m", messages=chat(prompt(True, f"large:{fault}")), stream=stream)
    assert (raised.value.status_code, set(raised.value.body)) == (status, {"message", "type", "param", "code"})
    assert raised.value.response.headers.get("retry-after") == ("7" if status == 429 else None)


@pytest.mark.parametrize("fault", ["broken", "cut"])
def test_a_stream_that_breaks_ends_in_an_error(client, fault):
    with pytest.raises(openai.APIError, match="no answer"):
        list(client.chat.completions.create(model="m", messages=chat(prompt(True, f"large:{fault}")), stream=True))


@pytest.mark.parametrize(
    ("content", "status"),
    [
        *((one, 400) for one in (b"", b"{", b"[]", b"{}", b"\xff", b'{"messages": "hi"}', b'{"messages": [{}]}')),
        *(
            (json.dumps({"messages": chat("1")} | more).encode(), 400)
            for more in (
                {"stream": "yes"},
                {"max_tokens": -1},
                {"stop": [1]},
                {"tools": 1},
                {"x": float("nan")},
                {"x": "\ud800"},
            )
        ),
        (b'{"x": ' + b"[" * 70 + b"]" * 70 + b"}", 400),
        (b"[" * 40_000, 400),
        (b'{"x": [' + b"[]," * 500_000 + b"[]]}", 413),
        (b'{"x": "\\\\", "y": [' + b"0," * 500_000 + b"0]}", 413),
        (b"{" + b'"a": 0,' * 100_000 + b'"a": 0}', 413),
        (b" " * (33 * 2**20), 413),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_a_bad_request_gets_openais_error_body(client, served, server, content, status):
    response = httpx2.post(f"{served.url}/chat/completions", content=content)
    assert (response.status_code, set(response.json()["error"])) == (status, {"message", "type", "param", "code"})
    assert not server.requests


def test_brackets_and_commas_inside_a_long_text_are_no_values(client):
    text = '[], "\\' * 500_000 + " " * 15 * 2**20
    assert client.chat.completions.create(model="m", messages=chat("1"), metadata={"a": text}).choices


def test_a_body_of_unstated_length_is_limited_too(served):
    address = urlsplit(served.url)
    with socket.create_connection((address.hostname, address.port)) as raw:
        raw.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n")
        raw.sendall((b"100000\r\n" + b" " * 2**20 + b"\r\n") * 33)
        assert raw.recv(100).startswith(b"HTTP/1.1 413")


def test_the_other_routes(client, served):
    assert [model.id for model in client.models.list()] == ["smallfirst", "small", "large"]
    assert client.models.retrieve("org/any").id == "org/any"
    assert served.get("/healthz") == {"status": "ok"}
    assert "smallfirst_saving_share " in served.get("/metrics")
    with pytest.raises(openai.NotFoundError, match="--pass-through"):
        client.files.list()
    for header in ({"host": "pages.test"}, {"origin": "http://pages.test"}):
        assert httpx2.get(f"{served.url}/models", headers=header).status_code == 403


def test_another_address_needs_a_key(cascade, monkeypatch):
    result = cli("serve", cascade, "--host", "0.0.0.0")
    assert (result.status, "SMALLFIRST_API_KEY" in result.err) == (2, True)
    monkeypatch.setenv("SMALLFIRST_API_KEY", "ours")
    with serving(cascade) as served:
        assert served.client("ours").chat.completions.create(model="m", messages=chat(EASY)).model == "small"
        for path in ("/v1/models", "/metrics", "/status"):
            with pytest.raises(openai.AuthenticationError):
                served.get(path)
        assert served.get("/healthz")
        assert "ours" not in served.log


def test_a_full_queue_answers_429_and_sigterm_drains(cascade, server):
    def ask(_):
        return served.client().chat.completions.create(model="m", messages=chat(prompt(False, "small:stall"))).model

    with serving(cascade, "--max-requests", 3, "--timeout", 3) as served, ThreadPoolExecutor(3) as pool:
        answers = pool.map(ask, range(3))
        eventually(lambda: server.active == 3)
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            ask(0)
        assert served.stop() == 0
        assert list(answers) == ["large"] * 3


WITHOUT_COLLECTOR = """
import atexit, gc
from smallfirst.cli.main import main
gc.disable()
kinds = {"Connection", "Response", "CascadeRun"}
atexit.register(lambda: print("Left:", sum(type(one).__name__ in kinds for one in gc.get_objects()), flush=True))
main()
"""


def test_a_request_that_ended_is_freed_without_the_garbage_collector(cascade):
    bodies = [{"messages": chat(text)} for text in (EASY, HARD, prompt(True, "large:400"))] + [{"messages": 3}]
    with serving(cascade, program=("-c", WITHOUT_COLLECTOR)) as served, httpx2.Client() as client:
        statuses = {
            client.post(f"{served.url}/chat/completions", json={"model": "m", "stream": stream, **body}).status_code
            for body in bodies * 10
            for stream in (False, True)
        }
        assert (statuses, served.stop()) == ({200, 400}, 0)
        assert int(served.log.partition("Left:")[2]) < 10


def test_each_request_gets_one_well_formed_reply_from_a_failing_upstream(cascade, tmp_path):
    with (
        Upstream(chaos=0.2, keep=False) as upstream,
        serving(
            cascade, "-c", write_config(tmp_path / "m.toml", upstream.url, "timeout = 2"), "--audit", 0.1
        ) as served,
    ):
        kinds, _ = load(served.url, 1500, clients=200, streams=0.5)
        assert (kinds.total(), set(kinds)) == (1500, {"answer", "429", "502", "error in the stream"})
        assert "smallfirst_in_flight 0.0" in served.get("/metrics")
        assert "Traceback" not in served.log


@pytest.mark.parametrize("given", ["5", "Q: 5\nA:", "Q: 1\nA: 2\n\nQ: 5\nA:"])
def test_a_text_goes_through_the_template_once(given):
    template = Template(text="Q: {question}\nA:", shots=(Shot(prompt="Q: 1\nA:", answer="2"),))
    assert template.around(given) == "Q: 1\nA: 2\n\nQ: 5\nA:"

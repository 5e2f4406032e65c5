"""Replicas behind nginx, keys, traces, and the files in deploy/."""

import json
import os
import re
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx2
import openai
import pytest
import typer
import yaml
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from starlette.datastructures import Headers

import smallfirst as sf
from smallfirst.cli.gateway_commands import serve
from smallfirst.gateway import auth
from tests.gateway.test_home import stored
from tests.gateway.test_ledger import traffic
from tests.support.billing import Changeable, config_with_a_judge
from tests.support.helpers import chat, eventually
from tests.support.nginx import free_port, is_open, nginx
from tests.support.postgres import Postgres
from tests.support.serving import EASY, HARD, load, serving, sums_cascade, write_config
from tests.support.upstream import Upstream

DEPLOY = Path(__file__).parents[2] / "deploy"
TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


def root(gateway):
    return gateway.url.removesuffix("/v1")


@pytest.mark.slow
def test_a_rolling_restart_behind_nginx_loses_no_request_and_no_money(tmp_path, monkeypatch):
    monkeypatch.setenv("SMALLFIRST_CACHE", str(tmp_path / "cache"))
    ports, kinds, stop = [free_port(), free_port()], Counter(), threading.Event()
    with Changeable() as upstream, Postgres() as database, nginx(*ports) as url, ExitStack() as stack:
        cascade = sums_cascade(tmp_path, upstream.url, defer=0.15, rule="chow-sum")
        upstream.bill.clear()
        flags = [f"sums={cascade}", "-c", config_with_a_judge(tmp_path / "m.toml", upstream.url), "--audit", 0.2]
        flags += ["--metric", "judge:judge", "--timeout", 3, "--home", tmp_path / "home", "--database", database.url]

        def started(port):
            return stack.enter_context(serving(*flags, "--port", port, "--drain", 1))

        def keep_loading():
            while not stop.is_set():
                kinds.update(load(url, 100, 8, streams=0.5)[0])
                time.sleep(0.1)

        replicas = [*map(started, ports)]
        with ThreadPoolExecutor(1) as pool:
            loading = pool.submit(keep_loading)
            try:
                for place, port in enumerate(ports):
                    old = replicas[place]
                    assert httpx2.get(f"{root(old)}/readyz").status_code == 200
                    old.process.terminate()
                    eventually(lambda: httpx2.get(f"{root(old)}/readyz").status_code == 503)  # noqa: B023
                    assert old.process.wait(60) == 0
                    assert not is_open(port)
                    replicas[place] = started(port)
            finally:
                stop.set()
            loading.result()
        assert set(kinds) == {"answer"}
        failed = traffic(url, 100)
        eventually(lambda: not upstream.active and time.monotonic() > upstream.latest + 1.5)
        page = httpx2.get(url.removesuffix("v1")).text
        status = replicas[0].get("/status")
    assert (status["requests"] - status["errors"] >= kinds.total(), status["errors"]) == (True, failed)
    shown = float(re.search(r"All calls cost</dt><dd>\$([\d.]+)", page)[1])
    print(f"{kinds.total()} requests. The page has ${shown}, and the bill ${upstream.bill.total():.2f}.")
    assert shown == pytest.approx(upstream.bill.total(), rel=0.01)
    assert min(status["spent_on"]["judge"], status["estimated_cost"]) > 0


@pytest.mark.slow
def test_replicas_share_responses_and_fall_back_without_their_database(tmp_path):
    with Changeable() as upstream, Postgres() as database:
        flags = [f"sums={sums_cascade(tmp_path, upstream.url)}", "--home", tmp_path / "home", "--audit", 1]
        with serving(*flags, "--database", database.url) as one, serving(*flags, "--database", database.url) as two:
            first = one.client().responses.create(model="large", input=EASY)
            assert first.model == "small"
            two.client().responses.create(model="large", input="And 2 + 2?", previous_response_id=first.id)
            texts = [json.dumps(body["messages"]) for body in upstream.asked("large")]
            assert any(EASY in text and first.output_text in text and "2 + 2" in text for text in texts)
            two.client().responses.delete(first.id)
            eventually(lambda: httpx2.get(f"{one.url}/responses/{first.id}").status_code == 404)
            unstored = one.client().responses.create(model="large", input=EASY, store=False)
            assert httpx2.get(f"{one.url}/responses/{unstored.id}").status_code == 404

            def answered_by(gateway):
                return gateway.client().chat.completions.create(model="large", messages=chat(EASY)).model

            database.kill()
            upstream.rewrite = lambda _: "Something else"
            eventually(lambda: answered_by(one) == "large")
            status = one.get("/status")
            assert (status["tasks"]["sums"]["state"], bool(status["database"]["error"])) == ("fallen-back", True)
            assert "database cannot be reached" in one.get("/").replace("&#39;", "'")
            database.start()
            eventually(lambda: "fallen-back" in two.log)
            assert answered_by(one) == answered_by(two) == "large"
            assert [event["kind"] for event in two.get("/status")["tasks"]["sums"]["history"]] == [
                "fallen-back",
                "promoted",
            ]


class WithCollector(Upstream):
    def __init__(self):
        super().__init__()
        self.exported = b""

    def app(self):
        async def collect(request):
            self.exported += await request.read()  # protobuf merges what is joined
            return web.Response()

        app = super().app()
        app.router.add_post("/v1/traces", collect)
        return app

    @property
    def spans(self):
        batches = ExportTraceServiceRequest.FromString(self.exported).resource_spans
        return [span for batch in batches for scope in batch.scope_spans for span in scope.spans]


def attributes(span):
    return {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in span.attributes}


@pytest.mark.slow
def test_named_keys_rotate_and_each_request_is_traced_without_its_text(tmp_path):
    keys = tmp_path / "keys.toml"
    keys.write_text('[keys.shop]\nkey = "old-secret"\n[keys.scraper]\nkey = "reader"\nread_only = true')
    with WithCollector() as upstream:
        cascade = sums_cascade(tmp_path, upstream.url)
        env = os.environ | {
            "OTEL_EXPORTER_OTLP_ENDPOINT": upstream.url.removesuffix("/v1"),
            "SMALLFIRST_API_KEY": "env",
        }
        with serving(
            f"sums={cascade}", "--keys", keys, "--home", tmp_path / "home", "--audit", 1e-9, env=env
        ) as gateway:

            def call(key, text=EASY, **headers):
                body = {"model": "large", "messages": chat(text)}
                return httpx2.post(f"{gateway.url}/chat/completions", json=body, headers={"x-api-key": key, **headers})

            def read(path):
                return httpx2.get(root(gateway) + path, headers={"authorization": "Bearer reader"})

            given = {"traceparent": f"00-{TRACE}-00f067aa0ba902b7-01", "x-request-id": "mine", "baggage": "user=ada"}
            traced = call("old-secret", HARD, **given)
            sent = upstream.requests[-1]["headers"]
            assert (traced.headers["x-request-id"], sent["x-request-id"], "baggage" in sent) == ("mine", "mine", False)
            assert [call(key).status_code for key in ("env", "reader", "new-secret")] == [200, 403, 401]
            theirs = gateway.client("env").responses.create(model="large", input=EASY).id
            with pytest.raises(openai.NotFoundError):
                gateway.client("old-secret").responses.retrieve(theirs)

            keys.write_text('[keys.shop]\nkey = "new-secret')
            eventually(lambda: read("/status").status_code == 200 and "earlier keys stay" in gateway.log)
            keys.write_text('[keys.shop]\nkey = ["new-secret"]\n[keys.scraper]\nkey = "reader"\nread_only = true')
            eventually(lambda: call("new-secret").status_code == 200)
            assert call("old-secret").status_code == 401

            status = read("/status").json()
            assert {name: key["requests"] for name, key in status["keys"].items()} == {"shop": 3, "default": 2}
            assert sum(key["cost"] for key in status["keys"].values()) == pytest.approx(status["cost"])
            assert status["tokens"] == {"input": 2 * len(HARD) + 3 * len(EASY), "output": 15}
            metrics = read("/metrics").text
            assert f'smallfirst_tokens_total{{kind="input",model="large",task="sums"}} {len(HARD)}.0' in metrics
            assert 'smallfirst_request_seconds_count{task="sums"} 4.0' in metrics
            assert httpx2.get(root(gateway), auth=("", "reader")).status_code == 200
            assert gateway.stop() == 0
            assert "secret" not in gateway.log + stored(tmp_path / "home") + upstream.exported.decode("latin-1")
    spans = {span.name: span for span in upstream.spans if span.trace_id.hex() == TRACE}
    whole, small, large = (spans[name] for name in ("POST /v1/chat/completions", "chat small", "chat large"))
    assert (whole.parent_span_id.hex(), attributes(whole)["smallfirst.task"]) == ("00f067aa0ba902b7", "sums")
    assert small.parent_span_id == large.parent_span_id == whole.span_id
    assert sent["traceparent"] == f"00-{TRACE}-{large.span_id.hex()}-01"
    said = {
        "request.model": "large",
        "response.model": "large-2026",
        "usage.output_tokens": 3,
        "provider.name": "openai",
    }
    assert {name: attributes(large)[f"gen_ai.{name}"] for name in said} == said
    assert not re.search(rb"\d \+ 1|It is", upstream.exported)


@pytest.mark.slow
def test_a_clients_own_key_reaches_only_the_last_models_server_and_is_never_stored(tmp_path):
    with WithCollector() as upstream, Upstream() as cheap:
        cascade = sums_cascade(tmp_path, upstream.url)
        config = write_config(tmp_path / "m.toml", upstream.url, 'api_key_env = "OWN"')
        config.write_text(config.read_text().replace(upstream.url, cheap.url, 1))
        env = os.environ | {"OWN": "own-key", "SMALLFIRST_API_KEY": "gate"}
        env |= {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{upstream.url}/traces"}
        env |= {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "SPAN_ONLY"}
        upstream.requests.clear()
        flags = [f"sums={cascade}", "-c", config, "--home", tmp_path / "home", "--audit", 1, "--forward-keys"]
        with serving(*flags, env=env) as gateway:
            client = gateway.client("sk-client").with_options(
                project="proj_a", default_headers={auth.KEY_HEADER: "gate"}
            )
            for text in (EASY, HARD):
                client.chat.completions.create(model="large", messages=chat(text))
            client.chat.completions.create(model="another", messages=chat(EASY))
            client.audio.transcriptions.create(model="large", file=("a.wav", b"1 + 1"))
            for _ in range(6):
                with pytest.raises(openai.AuthenticationError, match="provider key that you sent"):
                    client.chat.completions.create(model="large", messages=chat("large:401 small:500"))
            with pytest.raises(openai.BadRequestError) as refused:
                client.chat.completions.create(model="large", messages=chat("large:400 small:400"))
            assert "No: Bearer [key]" in str(refused.value)
            with pytest.raises(openai.AuthenticationError, match="x-smallfirst-key"):
                gateway.client("gate").chat.completions.create(model="large", messages=chat(HARD))
            assert gateway.stop() == 0
            assert "sk-client" not in gateway.log + stored(tmp_path / "home") + upstream.exported.decode("latin-1")
    assert {(body["key"], body["headers"]["openai-project"]) for body in upstream.requests} == {
        ("Bearer sk-client", "proj_a")
    }
    assert not any(auth.KEY_HEADER in body["headers"] for body in upstream.requests)
    assert {(body["key"], "openai-project" in body["headers"]) for body in cheap.requests} == {
        ("Bearer own-key", False)
    }
    assert sf.Home(tmp_path / "home").status().to_dict()["outages"] == {}
    assert HARD.encode() in upstream.exported


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("", "no file of keys"),
        ('[keys]\n"sk-secret!" = "shop"', "no file of keys"),
        ("[keys.shop]\nkey = sk-secret", "not valid UTF-8 TOML"),
        ('[keys.shop]\nkey = ""', "no file of keys"),
        ("[keys.shop]\nkey = []", "holds no key"),
        ('[keys.a]\nkey = "sk-secret"\n[keys.b]\nkey = "sk-secret"', "a and b are the same"),
        ('[keys.a]\nkey = "sk-secret"\nread_only = true', "Every key is read-only"),
    ],
)
def test_a_faulty_file_of_keys_is_refused_without_quoting_one(tmp_path, content, said):
    (tmp_path / "keys.toml").write_text(content)
    with pytest.raises(sf.SmallfirstError, match=said) as refused:
        auth.Keys("127.0.0.1", tmp_path / "keys.toml")
    assert "secret" not in str(refused.value).replace(str(tmp_path), "")


def test_a_file_of_keys_as_windows_saves_it(tmp_path):
    (tmp_path / "keys.toml").write_bytes(b'\xef\xbb\xbf[keys.shop]\r\nkey = " secret "\r\n')
    key = auth.Keys("0.0.0.0", tmp_path / "keys.toml").admit(Headers({"authorization": "bearer secret"}), "models")
    assert key == auth.Key("shop", read_only=False)


def test_the_shipped_files_give_serve_flags_that_it_has():
    app = typer.Typer()
    app.command()(serve)
    compose = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]["one"]["command"]
    _, deployment, _ = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    for verb, *words in (compose, deployment["spec"]["template"]["spec"]["containers"][0]["args"]):
        given = typer.main.get_command(app).make_context(verb, words).params
        assert (verb, given["host"], given["auto"]) == ("serve", "0.0.0.0", True)


class WithSessions(Upstream):
    async def handle(self, request):
        reply = await super().handle(request)
        reply.set_cookie("session", request.headers["authorization"].split()[1], path="/")
        return reply


@pytest.mark.slow
@pytest.mark.parametrize("is_proxied", [False, True])
def test_a_cookie_that_one_clients_key_earned_is_not_sent_for_another(tmp_path, is_proxied):
    with WithSessions() as upstream, WithSessions() as proxy:
        named = upstream.url.replace("127.0.0.1", "localhost")  # no cookie is kept for a bare address
        env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        env |= {"HTTP_PROXY": proxy.url.removesuffix("/v1")} if is_proxied else {}
        config = write_config(tmp_path / "m.toml", named)
        with serving("-m", "large", "-c", config, "--forward-keys", env=env) as gateway:
            for key in ("sk-first", "sk-second"):
                gateway.client(key).chat.completions.create(model="large", messages=chat(EASY))
                gateway.client(key).audio.transcriptions.create(model="large", file=("a.wav", b"1 + 1"))
    assert [body["headers"].get("cookie") for body in (proxy if is_proxied else upstream).requests] == [None] * 4

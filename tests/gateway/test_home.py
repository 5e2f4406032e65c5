"""Gateways with a home."""

import os
import re
import shutil
import stat

import httpx2
import openai
import pytest
from aiohttp import web

import smallfirst as sf
from tests.report.test_report import HOSTILE
from tests.support.helpers import chat, cli, eventually
from tests.support.homes import Recorded, controller_of, send
from tests.support.postgres import PASSWORD, Postgres
from tests.support.serving import EASY, load, serving, sums_cascade, write_config
from tests.support.topics import tickets

pytestmark = pytest.mark.slow

AUTO = ["--auto", "--keep", 0.9, "--student", "ngrams"]


class WithWebhook(Recorded):
    def app(self):
        async def hook(request):
            self.requests.append(await request.json())
            return web.Response()

        app = super().app()
        app.router.add_post("/v1/hook", hook)
        return app


def topics(rows, seed=0, start=""):
    return {start + row["text"]: row["topic"] for row in tickets(rows, seed, clarity=0.7)}


def only_task(gateway):
    tasks = [task for name, task in gateway.get("/status")["tasks"].items() if name != "other"]
    return tasks[0] if tasks else {"state": None, "history": [], "waits_for": ""}


def send_until(gateway, texts, state):
    """At the pace of the controller."""
    while only_task(gateway)["state"] != state:
        send(gateway.url, [next(texts) for _ in range(100)])
        eventually(lambda: "Training" not in only_task(gateway)["waits_for"])


def stored(home):
    """All that its files hold, with its recordings unpacked."""
    recorded = [str(list(sf.Recording(path.parent).to_frame().values.tolist())) for path in home.rglob("manifest.json")]
    return "".join([*recorded, *(path.read_bytes().decode("latin-1") for path in home.rglob("*") if path.is_file())])


def test_it_collects_switches_on_falls_back_and_serves_again(tmp_path):
    answers = topics(20_000)
    answers |= {HOSTILE + text: "fraud" for text in list(answers)[:50]}
    texts = iter(answers)
    home = tmp_path / "home"
    with WithWebhook(answers) as upstream:
        config = write_config(tmp_path / "m.toml", upstream.url)
        flags = [
            "-m",
            "large",
            "-c",
            config,
            "--home",
            home,
            *AUTO,
            "--audit",
            0.2,
            "--webhook",
            f"{upstream.url}/hook",
        ]
        with serving(*flags) as gateway:
            send_until(gateway, texts, "serving")
            first = only_task(gateway)["cascade"]
            replies = send(gateway.url, fresh := [next(texts) for _ in range(200)])
            assert sum(model == "student" for model, _ in replies) > 150
            assert sum(answer == answers[text] for text, (_, answer) in zip(fresh, replies, strict=True)) > 170
            assert gateway.stop() == 0
        status = cli("gateway", "status", "--home", home, "--json").json
        [(name, task)] = status["tasks"].items()
        assert (task["state"], task["large_calls"]) == ("serving", upstream.calls["large"])
        assert task["saving"]["large_alone"] == pytest.approx(task["requests"] * 0.026)
        assert task["saving"]["spent"] + task["saving"]["audits"] == pytest.approx(
            task["large_calls"] * 0.026, rel=1e-3
        )
        assert re.search(rf"{name} +serving", cli("gateway", "status", "--home", home).out)

        answers |= {text: HOSTILE for text, topic in answers.items() if topic == "delivery"}
        with serving(*flags) as gateway:
            assert (only_task(gateway)["requests"], only_task(gateway)["cascade"]) == (task["requests"], first)
            send_until(gateway, texts, "fallen-back")
            assert {model for model, _ in send(gateway.url, [next(texts) for _ in range(20)])} == {"large"}
            assert f"Warning: {name}, fallen-back" in gateway.log
            assert f'smallfirst_task_state{{state="fallen-back",task="{name}"}} 1' in gateway.get("/metrics")
            eventually(lambda: "fallen-back" in [event["kind"] for event in upstream.requests])
            send_until(gateway, texts, "serving")
            assert only_task(gateway)["cascade"] != first
            assert HOSTILE in {
                answer for model, answer in send(gateway.url, [next(texts) for _ in range(50)]) if model == "student"
            }

            upstream.version = "2"
            send_until(gateway, texts, "testing")
            eventually(lambda: only_task(gateway)["history"][0]["kind"] == "new-version")
            assert gateway.stop() == 0
            assert "failed" not in gateway.log
    assert len(list(home.glob("tasks/*/cascades/*"))) >= 2
    assert [path for path in (home, *home.rglob("*")) if stat.S_IMODE(path.stat().st_mode) & 0o77] == []


def test_an_operator_steers_two_replicas_through_kills_and_the_ledger_adds_up(tmp_path, upstream):
    cascade = sums_cascade(tmp_path, upstream.url)
    upstream.requests.clear()
    home = tmp_path / "home"
    with Postgres() as database:
        flags = ["-m", "large", "-c", tmp_path / "models.toml", "--home", home, "--database", database.url]
        sent = []

        def steer(*words):
            return cli("gateway", *words, "--home", home, "--database", database.url)

        def answered_by(gateway):
            sent.append(1)
            return gateway.client().chat.completions.create(model="large", messages=chat(EASY)).model

        with serving(*flags) as one, serving(*flags) as two:
            broken = shutil.copytree(cascade, tmp_path / "broken")
            next(broken.glob("*.safetensors")).write_bytes(b"")
            assert steer("promote", "sums", broken).status == steer("pause", "sums").status == 2
            steps = [
                (["promote", "Sums", cascade], "small"),
                (["pause", "sums"], "large"),
                (["resume", "sums"], "small"),
            ]
            for words, model in [*steps, (["rollback", "sums"], "large"), steps[0]]:
                assert steer(*words).status == 0
                eventually(lambda: answered_by(one) == answered_by(two) == model)  # noqa: B023

            database.kill()
            assert load(one.url, 100, 8)[0] == load(two.url, 100, 8)[0] == {"answer": 100}
            assert answered_by(one) == "small"
            down = one.get("/status")["database"]
            assert (bool(down["error"]), down["unwritten"]["requests"] > 100) == (True, True)
            assert "keeps its cascades" in one.log
            database.start()

            eventually(lambda: controller_of(one) or controller_of(two))
            (controller_of(one) or controller_of(two)).kill()
            eventually(lambda: not any(gateway.get("/status")["database"]["error"] for gateway in (one, two)))
            one.process.kill()
            assert load(two.url, 100, 8)[0] == {"answer": 100}
            eventually(lambda: controller_of(two))
            assert two.stop() == 0
            assert PASSWORD not in one.log + two.log + stored(home)
        status = steer("status", "--json").json
        assert (status["requests"], status["large_calls"]) == (len(sent) + 300, len(upstream.asked("large")))


def test_a_cascade_that_a_replica_cannot_load_is_withdrawn(tmp_path, upstream, monkeypatch):
    good = sums_cascade(tmp_path, upstream.url)
    (tmp_path / "keyed").mkdir()
    monkeypatch.setenv("ONLY_THE_OPERATORS", "key")
    keyed = sums_cascade(tmp_path / "keyed", upstream.url, 'api_key_env = "ONLY_THE_OPERATORS"')
    home = tmp_path / "home"
    environment = os.environ | {"ONLY_THE_OPERATORS": "", "SMALLFIRST_API_KEY": "secret"}
    with serving(f"sums={good}", "--home", home, env=environment) as gateway:
        before = sf.Home(home).status().tasks["sums"]["cascade"]
        sf.Home(home).promote("sums", keyed)
        eventually(lambda: "not-loaded" in gateway.log)
        assert sf.Home(home).status().tasks["sums"]["cascade"] == before
        create = gateway.client("secret").chat.completions.create
        assert create(model="large", messages=chat(EASY)).model == "small"

        assert create(model="another", messages=chat(EASY), seed=3).model == "another-2026"
        assert {name: upstream.requests[-1][name] for name in ("model", "seed")} == {"model": "another", "seed": 3}
        heard = gateway.client("secret").audio.transcriptions.create(model="whisper-1", file=("a.wav", b"1 + 1"))
        assert (heard.text, upstream.requests[-1]["model"]) == ("It is 2", "whisper-1")

        root = gateway.url.removesuffix("/v1")
        assert httpx2.get(root).headers["www-authenticate"].startswith("Basic")
        paths = ("/", "/status", "/v1/responses/a")
        assert [httpx2.get(root + path, auth=("", "secret")).status_code for path in paths] == [200, 200, 401]

        for _ in range(12):
            assert create(model="large", messages=chat("1 small:500")).model == "large"
        assert len([body for body in upstream.asked("small") if "small:500" in str(body["messages"])]) <= 9
        eventually(lambda: create(model="large", messages=chat(EASY)).model == "small")
        sf.Home(home).rollback("sums")
        assert gateway.stop() == 0
    with serving(f"sums={good}", "--home", home) as gateway:
        assert gateway.get("/status")["tasks"]["sums"]["cascade"] is None
    other = write_config(tmp_path / "other.toml", upstream.url, large="larger")
    assert "made for other models" in cli("serve", "-m", "large", "-c", other, "--home", home, "--port", 0).err


def test_a_paused_task_still_asks_with_its_cascades_template(tmp_path, upstream):
    config = write_config(tmp_path / "m.toml", upstream.url, "concurrency = 64")
    rows = [str(number) for number in range(400)]
    recording = sf.record(rows, ["small", "large"], tmp_path / "r", template="Add up: {text} + 7", config=config)
    sf.fit(recording).save(tmp_path / "c")
    with serving(f"Sums={tmp_path / 'c'}", "--home", tmp_path / "home") as gateway:
        create = gateway.client().chat.completions.create
        sf.Home(tmp_path / "home").pause("sums")
        eventually(lambda: "paused" in gateway.log)
        reply = create(model="Sums", messages=chat("3"))
        assert (reply.model, reply.choices[0].message.content) == ("large", "It is 10")
        with pytest.raises(openai.BadRequestError, match="cannot name a task"):
            create(model="large", messages=chat("3"), extra_headers={"x-smallfirst-task": "a/b"})


def test_texts_are_redacted_before_they_are_stored_and_deleted_when_old(tmp_path):
    answers = topics(40, start="ada@example.org wrote: ") | {"Who wrote?": "bob@example.org", "unreadable": "fraud"}
    home = tmp_path / "home"
    with Recorded(answers) as upstream:
        flags = ["-m", "large", "-c", write_config(tmp_path / "m.toml", upstream.url), "--home", home]
        with serving(*flags, "--redact", "tests.support.homes:without_addresses") as gateway:
            assert [answer for _, answer in send(gateway.url, answers)] == list(answers.values())
            send(gateway.url, ["Who wrote?"], **{"x-smallfirst-task": "Mail"})
            send(gateway.url, ["Who wrote?"], **{"x-smallfirst-bypass": "1"})
            eventually(lambda: sum(len(sf.Recording(path.parent)) for path in home.rglob("manifest.json")) == 42)
            status = gateway.get("/status")
            assert (status["tasks"]["mail"]["requests"], status["requests"], status["dropped"]) == (
                1,
                43,
                {"redaction": 1},
            )
            assert gateway.stop() == 0
        assert "[address] wrote: " in stored(home)
        assert not re.search("example.org|unreadable", stored(home))
        with serving(*flags, "--retain", "0.0001h") as gateway:
            eventually(lambda: not any(len(sf.Recording(path.parent)) for path in home.rglob("manifest.json")))
            assert gateway.stop() == 0
        assert " wrote" not in stored(home)
        assert sf.Home(home).status().to_dict()["requests"] == 43


def test_a_cheaper_model_is_tried_where_answers_are_open_text(tmp_path, upstream):
    config = write_config(tmp_path / "m.toml", upstream.url)
    with serving("-m", "small", "-m", "large", "-c", config, "--home", tmp_path / "home", *AUTO) as gateway:
        texts = (f"{n} + 7" for n in range(5000))
        send_until(gateway, texts, "serving")
        assert {model for model, _ in send(gateway.url, [next(texts) for _ in range(50)])} == {"small", "large"}


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--auto"], "--auto needs --home"),
        (["--home", "H", "--keep", 0.9], "--keep needs --home DIR --auto"),
        (["--home", "H", "--auto", "--keep", 95], "such as 0.95"),
        (["--home", "H", "--retain", "30"], "Give an age"),
        (["--home", "H", "--database", "mysql://a:secret@127.0.0.1/c"], "must be like postgresql://"),
        (["--home", "H", "--redact", "absent_module:f"], "Cannot import"),
        (["--home", "H", "--record-to", "H"], "Drop --record-to"),
        (["--home", "H/.."], "is not a gateway's home"),
    ],
)
def test_mistakes_in_the_command(tmp_path, upstream, flags, said):
    config = write_config(tmp_path / "m.toml", upstream.url)
    (tmp_path / "home").mkdir()
    flags = [str(flag).replace("H", str(tmp_path / "home")) for flag in flags]
    result = cli("serve", "-m", "large", "-c", config, "--port", 0, *flags)
    assert (result.status, said in result.err, "secret" in result.err) == (2, True, False)

"""The gateway's page in each state, in Chromium, and each command that it offers."""

import os
import re
import shlex
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count, islice

import httpx2
import pytest

import smallfirst as sf
from smallfirst.gateway.home.database import minute_of
from smallfirst.gateway.home.database_tables import LEDGER, TASKS
from smallfirst.gateway.home.home_store import HomeStore
from smallfirst.gateway.home.task_state import TaskState
from tests.report.test_report import HOSTILE
from tests.support.billing import Changeable
from tests.support.browser import needs_browser, on_a_phone
from tests.support.helpers import chat, cli, eventually
from tests.support.homes import Recorded, send
from tests.support.hosted import GPT, MINI, Hosted, environment, request_for
from tests.support.serving import serving, sums_cascade, write_config
from tests.support.topics import tickets
from tests.support.upstream import doubt

pytestmark = [pytest.mark.slow, needs_browser]

NUMBERS = count(1000)
LONG = "Add these up. " * 60


def tool_chat(number):
    call = {"id": "c", "type": "function", "function": {"name": "look_up", "arguments": '{"order": "the last"}'}}
    return [
        *chat(LONG + HOSTILE + " Thanks."),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": f"{number} + 7"},
    ]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sums")
    with Changeable() as upstream:
        yield upstream, sums_cascade(folder, upstream.url, rows=[{"messages": tool_chat(n)} for n in range(40)])


@pytest.fixture
def upstream(recorded):
    upstream = recorded[0]
    upstream.is_down, upstream.rewrite, upstream.version = False, None, "2026"
    return upstream


def at_home(recorded, home, *tasks, **options):
    return serving(*(f"{task}={recorded[1]}" for task in tasks), "--home", home, "--audit", 0.3, **options)


def ask(gateway, requests, task="sums", messages=lambda number: chat(f"{number} + 7"), **more):
    def one(number):
        body = {"model": "large", "messages": messages(number), **more}
        return client.post(f"{gateway.url}/chat/completions", json=body)

    with httpx2.Client(headers={"x-smallfirst-task": task}) as client, ThreadPoolExecutor(8) as pool:
        return list(pool.map(one, list(islice(NUMBERS, requests))))


def task_of(gateway, name="sums"):
    return gateway.get("/status")["tasks"][name]


def run(command):
    program, *words = shlex.split(command)
    result = cli(*words)
    assert (program, result.status) == ("smallfirst", 0), result.err
    return result.out


def test_an_outage_is_at_the_top_and_saves_nothing(recorded, upstream, tmp_path):
    with at_home(recorded, tmp_path, "sums") as gateway:
        assert on_a_phone(gateway.get("/")).heading == "No request has come yet"
        ask(gateway, 300)
        eventually(lambda: task_of(gateway)["agreement"]["audits"] > 20)
        before = gateway.get("/status")["saving"]["share"]
        page = on_a_phone(gateway.get("/"))
        assert re.fullmatch(r"The gateway saved \d\d% of the bill in the last 15 minutes", page.heading)
        assert "serving" in page.good

        upstream.is_down = True
        failed = sum(reply.status_code == 502 for reply in ask(gateway, 300))
        page = on_a_phone(gateway.get("/"))
        assert (page.heading, page.good) == ("large is down", [])
        assert f"{failed} of 600 requests failed" in page.first_screen
        assert "The promise cannot be checked" in page.first_screen
        status = gateway.get("/status")
        # The outage spared it the audits and the dearest answers, and neither counts as a saving.
        saving = status["saving"]
        assert saving["share"] == pytest.approx(before, abs=0.12)
        assert 1 - status["cost"] / saving["large_alone"] > saving["share"] + 0.1
        assert status["saving"]["unanswered"] == pytest.approx(failed * 0.014, rel=0.05)
        assert 'smallfirst_outage{task="sums"} 1' in gateway.get("/metrics")
        assert "Problem: large is down" in cli("gateway", "status", "--home", tmp_path).out

        upstream.is_down = False
        ask(gateway, 30)
        assert gateway.get("/status")["headline"] == "Requests have failed"


def test_all_traffic_is_shown_with_why_it_went_where_it_did(recorded, upstream, tmp_path):
    with at_home(recorded, tmp_path, "sums") as gateway:
        ask(gateway, 200, model="another")
        page = on_a_phone(gateway.get("/"))
        assert re.search(r"another\s+200\s+200\s+0", page.visible)
        assert "200 of 200 requests in the last 15 minutes were passed on" in page.first_screen

        ask(gateway, 100)
        ask(gateway, 300, temperature=0.7)
        page = on_a_phone(gateway.get("/"))
        assert page.heading == "The latest requests to sums all go to the last model"
        assert re.search("75% of its requests .* because they set temperature", page.first_screen)
        assert ("Have the client leave out temperature" in page.first_screen, "serving" in page.good) == (True, False)
        assert '{reason="new-setting:temperature",task="sums"} 0.75' in gateway.get("/metrics")
        sf.Home(tmp_path).promote("sums", recorded[1])  # the advice was about the cascade before
        assert [alert["task"] for alert in gateway.get("/status")["alerts"]] == []


def test_a_fall_back_comes_first_and_stays_in_sight(recorded, upstream, tmp_path):
    with at_home(recorded, tmp_path, "a-cheap", "b-dear", "sums") as gateway:
        with closing(HomeStore.open(tmp_path, None)) as home, home.database.transaction() as transaction:
            day = {"requests": 100, "spent": 1, "large_cost": 1, "spared": 10, "spared_fitted": 0.14}
            then = minute_of(time.time() - 25 * 3600)
            transaction.add({("a-cheap", then + 120, name): value for name, value in day.items()})
            transaction.add({("a-cheap", then, "requests"): 1})
        ask(gateway, 20, "a-cheap")
        ask(gateway, 400, "b-dear")
        ask(gateway, 60)
        upstream.rewrite = lambda text: f"{text}, and {'so on, ' * 80}truly"
        easy = (number for number in count() if doubt(f"{number} + 7") < 0.3)
        while task_of(gateway)["state"] != "fallen-back":
            ask(gateway, 30, messages=lambda _: tool_chat(next(easy)))
        page = on_a_phone(gateway.get("/"))
        assert page.tasks == ["sums", "b-dear", "a-cheap"]
        assert page.heading == "sums broke its promise, and fell back"
        assert re.search(r"All \d+ audits of this cascade gave \d+\.\d%", page.first_screen)
        for whole in (LONG + HOSTILE + " Thanks.", 'look_up {"order": "the last"}'):
            assert whole in page.opened
        assert re.search(r"time\s+\d{4}-\d\d-\d\d \d\d:\d\d UTC\s+user", page.opened)
        assert any(mark.endswith(f", and {'so on, ' * 80}truly") for mark in page.marks)
        assert gateway.get("/status")["monthly_saving"] == pytest.approx(30 * 0.14, rel=0.05)

        operator = sf.Home(tmp_path)
        for _ in range(110):
            operator.resume("sums")
            operator.pause("sums")
        operator.pause("a-cheap")
        operator.pause("b-dear")
        page = on_a_phone(gateway.get("/"))
        assert (page.good, "Was broken" in page.visible, "nothing is being saved now" in page.first_screen) == (
            [],
            True,
            True,
        )
        assert gateway.get("/status")["monthly_saving"] == 0
        assert re.search(r"fallen-back\s+The audits fell short", page.opened)
        earlier = on_a_phone(gateway.get("/" + next(link for link in page.links if "task=sums" in link))).links[-1]
        assert "The operator promoted" in gateway.get("/" + earlier)
        assert len(cli("gateway", "history", "sums", "--home", tmp_path, "--json").json["events"]) == 222

        run(next(command for command in page.commands if "b-dear" in command))
        eventually(lambda: "small" in {reply.json()["model"] for reply in ask(gateway, 5, "b-dear")})


def test_a_key_is_asked_for_in_words_and_a_new_version_starts_the_agreement_afresh(recorded, upstream, tmp_path):
    with at_home(recorded, tmp_path, "sums", env=os.environ | {"SMALLFIRST_API_KEY": "secret"}) as gateway:
        refused = httpx2.get(gateway.url.removesuffix("/v1"), auth=("secret", "wrong"))
        assert refused.status_code == 401
        assert "keys as the password" in on_a_phone(refused.text).visible

        def audits():
            return sf.Home(tmp_path).status().tasks["sums"]["agreement"]["audits"]

        def call():
            gateway.client("secret").chat.completions.create(model="large", messages=chat(f"{next(NUMBERS)} + 7"))

        while audits() < 30:
            for _ in range(30):
                call()
        upstream.version = "2027"
        while sf.Home(tmp_path).history("sums").events[0]["kind"] != "new-version":
            call()
            time.sleep(0.1)
        assert audits() < 15


def test_the_command_for_open_text_leads_to_a_saving(tmp_path, monkeypatch):
    monkeypatch.setenv("SMALLFIRST_CACHE", str(tmp_path / "cache"))

    def write(requests):
        def one(number):
            return client.post(f"{gateway.url}/chat/completions", json=request_for(GPT, "Reply kindly.", f"{number}"))

        with httpx2.Client() as client, ThreadPoolExecutor(8) as pool:
            return {reply.json()["model"] for reply in pool.map(one, list(islice(NUMBERS, requests)))}

    def states():
        return {task["state"] for task in gateway.get("/status")["tasks"].values()}

    with Hosted(
        lambda model, text: f"Dear reader, {model} has thought about case {text}.", lambda _, given: "Dear" in given
    ) as provider:
        for name, value in environment(provider).items():
            monkeypatch.setenv(name, value)
        home = tmp_path / "a home"
        with serving("-m", f"openai:{GPT}", "--home", home, "--auto", "--keep", 0.9) as gateway:
            write(650)
            eventually(lambda: "does-not-pay" in states())
            page = on_a_phone(gateway.get("/"))
            assert "Not saving. The answers are free text" in page.visible
            assert "smallfirst record" not in page.opened
            [command] = page.commands
            assert "It now serves" in " ".join(run(command).split())
            eventually(lambda: write(10) == {MINI})
            assert gateway.stop() == 0
    assert sf.Home(home).status().to_dict()["cost"] == pytest.approx(provider.bill.total())


def test_the_commands_to_fit_by_hand_and_to_remove_an_idle_task(tmp_path):
    answers = {row["text"]: row["topic"] for row in tickets(1300, clarity=0.8)}
    home = tmp_path / "home"
    with (
        Recorded(answers) as upstream,
        serving("-m", "large", "-c", write_config(tmp_path / "m.toml", upstream.url), "--home", home) as gateway,
    ):
        send(gateway.url, list(answers)[:1250], **{"x-smallfirst-task": "topics"})
        with closing(HomeStore.open(home, None)) as store, store.database.transaction() as transaction:
            transaction.execute(TASKS.insert().values(name="old", life=TaskState(found=1e9).model_dump_json()))
            transaction.execute(LEDGER.insert().values(task="old", hour=0, figure="latest", value=1e9))
        eventually(lambda: task_of(gateway, "topics")["command"])
        fit, remove = on_a_phone(gateway.get("/")).commands
        run(remove)
        assert "old" not in gateway.get("/status")["tasks"]
        run(fit + " --student ngrams")  # which spares the test a download
        eventually(
            lambda: "student" in dict(send(gateway.url, list(answers)[1250:], **{"x-smallfirst-task": "topics"}))
        )

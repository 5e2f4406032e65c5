"""The gateway's own figures, against the upstream's bill."""

import re
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import httpx2
import pytest

import smallfirst as sf
from smallfirst.core.messages import Message
from smallfirst.core.model_signature import Decoding, Signature
from smallfirst.core.output import Output
from smallfirst.core.request import Request
from smallfirst.gateway.home import sqlite_host_lock, task_discovery
from smallfirst.gateway.home.database import minute_of
from smallfirst.gateway.home.home_config import HomeConfig, HomeModel
from smallfirst.gateway.home.home_store import HomeStore
from smallfirst.gateway.home.outbox import Outbox
from smallfirst.gateway.home.task_state import AutoConfig
from smallfirst.gateway.traffic_recorder import TrafficRow
from tests.support.billing import Billing, config_with_a_judge
from tests.support.helpers import chat, cli, eventually
from tests.support.serving import EASY, HARD, serving, sums_cascade
from tests.support.upstream import Upstream, doubt

FAULTS = {3: "large:broken", 8: "large:cut", 13: "large:500", 18: "small:500"}  # by a request's number, of 20
RARE_FAULTS = {56: "small:stall", 77: "large:hang", 92: "large:stall"}


def traffic(url, requests):
    """Half of it is streamed, and a failed request is tried again. Gives the number of tries that failed."""

    def fails(body):
        with client.stream(
            "POST", "/chat/completions", json=body, timeout=1 if "large:stall" in str(body) else 20
        ) as reply:
            for line in reply.iter_lines():
                if "large:hang" in str(body) and reply.headers["x-smallfirst-model"] == "large":
                    return False  # the client leaves
                if '"error"' in line:
                    return True
        return False

    def ask(number):
        fault = RARE_FAULTS.get(number) or FAULTS.get(number % 20 if number > 20 else None, "")
        texts = (f"{number + 1000 * more} + 7 {fault}".strip() for more in range(99))
        text = next(text for text in texts if "large" not in fault or doubt(text) > 0.9)
        streams = fault in ("large:broken", "large:cut", "large:hang") or (number % 2 and "stall" not in fault)
        body = {"model": "large", "messages": chat(text), "stream": bool(streams)}
        body |= [{}, {"service_tier": "flex"}, {"service_tier": "priority"}][number % 3]
        with suppress(httpx2.ReadTimeout):
            return fails(body) and 1 + fails(body)
        return 0

    with httpx2.Client(base_url=url, headers={"x-smallfirst-task": "sums"}) as client, ThreadPoolExecutor(4) as pool:
        return sum(pool.map(ask, range(requests)))


@pytest.mark.slow
@pytest.mark.parametrize("at_home", [True, False])
def test_the_ledger_is_within_a_hundredth_of_the_upstreams_bill(tmp_path, at_home, monkeypatch):
    monkeypatch.setenv("SMALLFIRST_CACHE", str(tmp_path / "cache"))
    with Billing() as upstream:
        cascade = sums_cascade(tmp_path, upstream.url, defer=0.15, rule="chow-sum")
        upstream.bill.clear()
        flags = ["-c", config_with_a_judge(tmp_path / "m.toml", upstream.url), "--metric", "judge:judge"]
        flags += ["-m", "small", "-m", "large", "--home"] if at_home else ["--record-to"]
        with serving(f"sums={cascade}", *flags, tmp_path / "kept", "--audit", 0.5, "--timeout", 1) as gateway:
            failed = traffic(gateway.url, 100)
            create = gateway.client().chat.completions.create
            gateway.client().embeddings.create(model="embedder", input="x" * 5000)
            create(model="large", messages=chat(EASY), extra_headers={"x-smallfirst-bypass": "1"})
            if at_home:
                list(create(model="another", messages=chat(EASY), stream=True, stream_options={"include_usage": True}))
                create(model="large", messages=chat(EASY), extra_headers={"x-smallfirst-task": "new"})
                assert gateway.stop() == 0
                status = cli("gateway", "status", "--home", tmp_path / "kept", "--json").json
            else:
                recording = tmp_path / "kept" / "sums"
                eventually(lambda: gateway.get("/status")["recorded"] == len(sf.Recording(recording)) > 20)
                eventually(lambda: not upstream.active and time.monotonic() > upstream.latest + 1.5)
                status = gateway.get("/status")
    bill = upstream.bill
    task = status["tasks"]["sums"]
    print(f"Ledger ${status['cost']:.4f}, of which ${status['estimated_cost']:.4f} estimated. Bill ${bill.total():.4f}")
    assert status["cost"] == pytest.approx(bill.total(), rel=0.01)
    assert status["estimated_cost"] > 0.05 * bill.total()  # so that leaving those calls out would fail
    assert task["spent_on"]["judge"] == pytest.approx(bill["judge"])
    assert set(upstream.judged.values()) == {1}
    assert not any('""' in prompt for prompt in upstream.judged)  # as for an answer that failed
    passed = bill["embedder"] + (len(EASY) + 6) / 1000
    assert status["spent_on"]["passed_through"] == pytest.approx(passed)
    assert sum(one["cost"] for one in status["tasks"].values()) == pytest.approx(status["cost"] - passed)
    alone = task["saving"]["large_alone"]
    assert task["saving"]["share"] == pytest.approx(
        (alone - task["cost"] - task["saving"]["failed_audits"]) / (alone + task["saving"]["unanswered"])
    )
    assert (task["errors"], task["model"], status["currency"]) == (failed, "large", "USD")
    assert (failed > 20, task["spent_on"]["audits"] > 0, status["calls_without_a_cost"]) == (True, True, 0)
    if at_home:
        assert status["tasks"]["other:another"]["cost"] == pytest.approx(bill["another"])
        new = status["tasks"]["new"]
        assert (new["spent_on"]["trials"], new["saving"]["share"]) == pytest.approx(((len(EASY) + 6) / 10_000, -0.1))


@pytest.mark.slow
def test_a_home_follows_its_upstream_to_another_address(tmp_path):
    def models(url):
        return [f"openai:small@{url}", f"openai:large@{url}"]

    def started(url):
        return serving(
            *(word for name in models(url) for word in ("-m", name)), "--home", tmp_path / "home", "--audit", 1
        )

    def ask(gateway, text):
        create = gateway.client().chat.completions.create
        return create(model="large", messages=chat(text), extra_headers={"x-smallfirst-task": "sums"}).model

    with Upstream() as old, Upstream() as new:
        recording = sf.record([f"{n} + 7" for n in range(60)], models(old.url), tmp_path / "r")
        sf.fit(recording, defer=0.4, rule="chow-sum").save(tmp_path / "c")
        with started(old.url) as gateway:
            assert ask(gateway, EASY) == "large"
            sf.Home(tmp_path / "home").promote("sums", tmp_path / "c")
            assert gateway.stop() == 0
        old.requests.clear()
        with started(new.url) as gateway:
            assert [ask(gateway, text) for text in (EASY, HARD)] == ["small", "large"]
            assert gateway.stop() == 0
        assert (len(old.requests), len(new.requests)) == (0, 4)
    assert len(sf.Recording(tmp_path / "home" / "tasks" / "sums" / "recording")) == 3


@pytest.fixture
def home(tmp_path):
    signature = Signature(model="large", revision="", engine="openai", precision="", decoding=Decoding())
    about = HomeConfig(models=(HomeModel(name="large", signature=signature),), unit="money", goal=AutoConfig())
    with closing(HomeStore.start(tmp_path / "home", about, None)) as started:
        yield started


@pytest.mark.parametrize(("hours_ago", "monthly"), [([0], None), ([30], None), ([0, 24], -30), ([0, 24, 48, 72], -30)])
def test_a_monthly_rate_takes_whole_days_and_may_be_a_loss(home, hours_ago, monthly):
    figures = {"requests": 10, "spent": 1, "large_cost": 1, "judge_cost": 1}
    now = minute_of(time.time())
    with home.database.transaction() as transaction:
        transaction.add({("t", now - 60 * ago, name): value for ago in hours_ago for name, value in figures.items()})
    assert sf.Home(home.path).status().to_dict()["monthly_saving"] == monthly
    said = " ".join(cli("gateway", "status", "--home", home.path).out.split())
    assert f"cost ${len(hours_ago)}.00 more than the last model alone" in said
    assert ("-$30.00 a month" in said) == ("a month" in said) == bool(monthly)
    assert re.search(rf"\${2 * len(hours_ago)}.00 -100%", said)


def test_others_can_write_while_tasks_are_looked_for(home, monkeypatch):
    def after_a_write(function):
        def call(*arguments):
            with closing(sqlite3.connect(home.path / "home.sqlite", timeout=0)) as other:
                other.execute("BEGIN IMMEDIATE")
            return function(*arguments)

        return call

    for name in ("tasks_among", "best_match", "unpacked"):
        monkeypatch.setattr(task_discovery, name, after_a_write(getattr(task_discovery, name)))
    outbox = Outbox()
    for number in range(40):
        request = Request(messages=(Message("system", "Name the topic."), Message("user", str(number))))
        outbox.add_row(
            "other", TrafficRow(request, {"large": Output("a") if number else Output(error="No.")}, time.time())
        )
    outbox.send(home.database)
    sorting = task_discovery.TaskDiscovery(home)
    for _ in range(2):
        sorting.sort()
    [task] = sf.Home(home.path).status().tasks.values()
    assert (task["requests"], task["errors"]) == (40, 1)


@pytest.mark.parametrize("kept", [0, 4096])
def test_a_damaged_database_is_named_with_a_cure_that_works(home, kept):
    home.close()
    file = home.path / "home.sqlite"
    file.write_bytes(file.read_bytes()[:kept].ljust(file.stat().st_size, b"x"))
    result = cli("gateway", "status", "--home", home.path)
    assert (result.status, f"{file} is damaged" in result.err, "move home.sqlite*" in result.err) == (2, True, True)
    for path in home.path.glob("home.sqlite*"):
        path.unlink()
    assert cli("gateway", "status", "--home", home.path).status == 0


def test_sqlite_serves_one_host_at_a_time(home, monkeypatch):
    monkeypatch.setattr(sqlite_host_lock, "this_host", lambda: "another")
    with pytest.raises(sf.SmallfirstError, match=r"Another host is using .*home.sqlite.*--database"):
        HomeStore.start(home.path, home.about, None)
    home.close()
    HomeStore.start(home.path, home.about, None).close()

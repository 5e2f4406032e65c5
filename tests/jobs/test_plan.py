"""`plan` on a log of two models, and serving it."""

import os
import random
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

import smallfirst as sf
from tests.report.test_report import HOSTILE
from tests.support.helpers import cli, write_lines
from tests.support.hosted import CLAUDE, GPT, HAIKU, MINI, Hosted, cost_of, environment, logged, request_for
from tests.support.serving import serving
from tests.support.topics import tickets

pytestmark = pytest.mark.slow

TOPICS = {row["text"]: row["topic"] for row in tickets(1500, clarity=0.7)}
SORT, WRITE = "Name the topic of the ticket.", f"Write a kind reply. {HOSTILE}"


def answer(model, text):
    return TOPICS.get(text, "other") if model in (GPT, MINI) else f"Dear reader, {model} has thought about {text}."


def quality(_, given):
    return given.startswith("Dear")


def traffic(first, last):
    texts = list(TOPICS)[first:last]
    bodies = [request_for(GPT, SORT, text) for text in texts]
    bodies += [request_for(CLAUDE, WRITE, f"case {n}") for n in range(first // 2, last // 2)]
    bodies += [request_for(GPT, f"{'xyz'[n] * 9} {n}", "Hello") for n in range(3)]
    return random.Random(0).sample(bodies, len(bodies))


def answer_to(body):
    return answer(body["model"], body["messages"][-1]["content"])


@pytest.fixture
def servers(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("smallfirst.metrics.judge.cache_folder", lambda: tmp_path)
    with Hosted(answer, quality) as openai, Hosted(answer, quality, (CLAUDE, HAIKU)) as anthropic:
        for name, value in environment(openai, anthropic).items():
            monkeypatch.setenv(name, value)
        yield openai, anthropic


@pytest.fixture
def log(tmp_path):
    return write_lines(
        tmp_path / "log.jsonl", [logged(n, body, answer_to(body)) for n, body in enumerate(traffic(0, 1000))]
    )


def bill(servers):
    return sum(server.bill.total() for server in servers)


def by_model(plan):
    return {task["model"]: task for name, task in plan["tasks"].items() if task["verdict"] != "unsorted"}


def test_without_a_budget_it_calls_nothing_and_counts_the_whole_log(servers, log, tmp_path):
    plan = cli("plan", log, "-o", tmp_path / "plan", "--student", "ngrams", "--json").json
    assert (bill(servers), plan["spent"], plan["currency"]) == (0, 0, "USD")
    assert plan["cost"] == pytest.approx(sum(cost_of(body, answer_to(body)) for body in traffic(0, 1000)))
    assert sum(task["calls"] for task in plan["tasks"].values()) == 1503
    tasks = by_model(plan)
    assert (tasks[GPT]["answer_type"], tasks[GPT]["stages"][0]["model"]) == ("label", "student")
    assert tasks[GPT]["planned_cost"] < 0.3 * tasks[GPT]["cost"]
    assert (tasks[CLAUDE]["planned_cost"], tasks[CLAUDE]["cascade"]) == (tasks[CLAUDE]["cost"], None)
    assert re.search("judge.* --max-spend", tasks[CLAUDE]["next"])
    assert HOSTILE not in (tmp_path / "plan" / "report.html").read_text()
    assert sf.show(tmp_path / "plan").to_dict()["planned_cost"] == plan["planned_cost"]


def test_a_budget_is_never_passed_and_nothing_is_paid_twice(servers, log, tmp_path):
    command = ["plan", log, "-o", tmp_path / "plan", "--student", "ngrams", "--json", "--max-spend"]
    short = cli(*command, 0.03).json
    assert 0 < bill(servers) == pytest.approx(short["spent"])
    assert short["spent"] <= 0.03
    assert "budget ran out" in by_model(short)[CLAUDE]["next"]
    plan = cli(*command, 5).json
    written = by_model(plan)[CLAUDE]
    assert (written["verdict"], "judge" in written["promise"], "agreement" in written["promise"]) == (
        "single-model",
        True,
        False,
    )
    assert f"Change the model's name to {HAIKU}" in written["next"]
    assert servers[1].calls["judge"] < 300  # of 500 rows, since it stops once the test is passed
    assert cli(*command, 5).json["spent"] == plan["spent"] == pytest.approx(bill(servers))


@pytest.mark.parametrize("at_home", [False, True])
def test_a_served_plan_saves_what_it_said_at_each_models_own_server(servers, log, tmp_path, at_home):
    plan = sf.plan(log, tmp_path / "plan", student="ngrams", max_spend=5)
    later = traffic(1000, 1400)
    for server in servers:
        server.bill.clear()
    flags = ["--home", tmp_path / "home", "--audit", 0.001] * at_home
    with (
        serving(plan.path, *flags, env=os.environ) as gateway,
        httpx2.Client() as client,
        ThreadPoolExecutor(4) as pool,
    ):
        replies = list(pool.map(lambda body: client.post(f"{gateway.url}/chat/completions", json=body), later))
        # The same prompt for another model is another task.
        other = client.post(f"{gateway.url}/chat/completions", json=request_for(MINI, SORT, next(iter(TOPICS))))
    assert Counter(reply.status_code for reply in replies) == {200: len(later)}
    assert other.json()["model"] == MINI
    # The first audit that is drawn also tests the judge, which is much of so short a bill.
    share = (bill(servers) - sum(server.bill["judge"] for server in servers)) / sum(
        cost_of(body, answer_to(body)) for body in later
    )
    assert share == pytest.approx(plan.planned_cost / plan.cost, abs=0.05)


def test_a_folder_that_is_no_plan_is_left_alone(log, tmp_path):
    with pytest.raises(sf.SmallfirstError, match="plan"):
        sf.plan(log, tmp_path)
    assert log.exists()


def test_a_budget_that_finds_no_cheaper_model_leaves_the_plan_as_good(servers, log, tmp_path):
    for server in servers:
        server.models = server.models[:1]
    command = ["plan", log, "-o", tmp_path / "plan", "--student", "ngrams", "--json"]
    free, budgeted = cli(*command), cli(*command, "--max-spend", 5)
    assert by_model(budgeted.json)[GPT]["stages"][0]["threshold"] == by_model(free.json)[GPT]["stages"][0]["threshold"]
    assert f"no model that is known to be cheaper than {GPT}" in budgeted.err

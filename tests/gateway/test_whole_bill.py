"""A home before several models: routing, the cache, budgets, edits and tasks that end."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

import anthropic
import httpx2
import pytest

import smallfirst as sf
from smallfirst.gateway.home.home_store import MAX_TASKS, HomeStore
from smallfirst.gateway.home.task_state import TaskState
from tests.support import documents
from tests.support.helpers import chat, cli, eventually
from tests.support.hosted import CLAUDE, GPT, HAIKU, MINI, Hosted, environment, request_for
from tests.support.serving import serving
from tests.support.topics import tickets

pytestmark = pytest.mark.slow

AUTO = ["--auto", "--keep", 0.9, "--student", "ngrams"]
SORT = "You sort the tickets of a shop. Name the topic, use one word for it, and explain nothing at all."


def home_before(tmp_path, openai, claude=None, *flags):
    models = [*(["-m", f"anthropic:{CLAUDE}"] if claude else []), "-m", f"openai:{GPT}"]
    env = os.environ | environment(openai, claude) | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    return serving(*models, "--home", tmp_path / "home", *flags, env=env)


def ask(gateway, bodies, **headers):
    with httpx2.Client(headers=headers, timeout=60) as client, ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda body: client.post(f"{gateway.url}/chat/completions", json=body), bodies))
    assert {reply.status_code for reply in replies} == {200}, replies[0].text
    return replies


def sources(replies):
    return [reply.headers["x-smallfirst-model"] for reply in replies]


def found(gateway):
    return {name: task for name, task in gateway.get("/status")["tasks"].items() if not name.startswith(("other", "("))}


def ask_until(gateway, bodies, condition):
    """How many requests it took, at the pace of the controller."""
    for sent in range(0, 3000, 50):
        if condition(found(gateway)):
            return sent
        ask(gateway, islice(bodies, 50))
        time.sleep(0.6)
        eventually(lambda: all("Training" not in task["waits_for"] for task in found(gateway).values()))
    raise AssertionError(gateway.log)


def serving_tasks(number):
    return lambda tasks: sum(bool(task["cascade"]) for task in tasks.values()) >= number


def test_each_model_has_its_server_and_its_tasks_and_the_ledger_is_the_bill(tmp_path):
    def answer(model, _):
        return model

    with (
        Hosted(answer) as openai,
        Hosted(answer, models=(CLAUDE, HAIKU)) as claude,
        home_before(tmp_path, openai, claude) as gateway,
    ):
        for model in (GPT, MINI, CLAUDE):
            replies = ask(gateway, [request_for(model, SORT, f"ticket {n}") for n in range(60)])
            assert {reply.json()["choices"][0]["message"]["content"] for reply in replies} == {model}
        client = anthropic.Anthropic(base_url=gateway.url.removesuffix("/v1"), api_key="unused")
        assert client.messages.create(model=HAIKU, max_tokens=9, messages=chat("Hi")).content[0].text == HAIKU
        eventually(
            lambda: (
                sorted((t["model"], t["requests"]) for t in found(gateway).values())
                == [(CLAUDE, 60), (GPT, 60), (MINI, 60)]
            )
        )
        status = gateway.get("/status")
        assert (status["requests"], status["cost"]) == (181, pytest.approx(openai.bill.total() + claude.bill.total()))
        assert (openai.calls, claude.calls) == ({GPT: 60, MINI: 60}, {CLAUDE: 60, HAIKU: 1})
        assert gateway.stop() == 0
        with home_before(tmp_path, openai, claude) as again:
            [reply] = ask(again, [request_for(MINI, SORT, "later")])
            assert found(again)[reply.headers["x-smallfirst-task"]]["model"] == MINI


def test_the_cache_keeps_to_one_caller_and_leaves_variety_alone(tmp_path):
    numbers = count()
    with Hosted(lambda *_: f"Essay {next(numbers)}") as openai, home_before(tmp_path, openai, None, *AUTO) as gateway:
        body = request_for(GPT, "Write.", "About cats")
        assert sorted(sources(ask(gateway, [body] * 5, authorization="Bearer a"))) == ["cache"] * 4 + [GPT]
        status = gateway.get("/status")
        assert (status["large_calls"], status["cost"]) == (1, pytest.approx(openai.bill.total()))
        assert status["saving"]["share"] == pytest.approx(0.8)
        stream = gateway.client("a").chat.completions.create(**body, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == "Essay 0"
        ask(gateway, [body], authorization="Bearer b")
        ask(gateway, [body], authorization="Bearer a", **{"cache-control": "no-cache"})
        ask(gateway, [body], authorization="Bearer a", **{"x-smallfirst-bypass": "1"})
        ask(gateway, [body | {"temperature": 0.8}] * 2, authorization="Bearer a")
        assert openai.calls[GPT] == 6


def test_a_budget_finds_a_cheaper_model_for_open_text_and_is_kept(tmp_path):
    def answer(model, text):
        return f"Dear reader, {model} has thought about {text} for a long while."

    with (
        Hosted(answer, lambda _, given: given.startswith("Dear")) as openai,
        home_before(tmp_path, openai, None, *AUTO, "--max-spend", 0.4, "--audit", 0.5) as gateway,
    ):
        bodies = (request_for(GPT, "Write a kind reply.", f"case {n}") for n in count())
        ask_until(gateway, bodies, serving_tasks(1))
        eventually(lambda: sources(ask(gateway, islice(bodies, 1))) == [MINI])
        ask(gateway, islice(bodies, 900))
        judged = openai.bill["judge"]  # the controller goes on judging, so the bill is read before the status
        eventually(lambda: gateway.get("/status")["cost"] == pytest.approx(openai.bill.total()))
        [task] = found(gateway).values()
        assert "nothing to do" in task["waits_for"]  # more rows would only pay for the same trial again
        assert "judge" in task["agreement"]["measure"]
        assert (task["agreement"]["mean"], 0 < task["agreement"]["audits"] < 400) == (1, True)
        assert 0 < task["spent_on"]["judge"] <= 0.3 * 0.4
        assert judged < task["spent_on"]["trials"] + task["spent_on"]["judge"] <= 0.4
        assert not list((tmp_path / "home").rglob("trials"))


def test_tool_calls_are_learned_and_streamed_but_not_the_one_that_a_task_reserves(tmp_path):
    calls = documents.commands(4000)
    (tmp_path / "m.toml").write_text('[tasks.serve-user]\nalways_defer = ["close_ticket"]')
    with (
        Hosted(lambda _, text: calls[text]) as openai,
        home_before(tmp_path, openai, None, *AUTO, "-c", tmp_path / "m.toml") as gateway,
    ):
        bodies = (request_for(GPT, "Serve the user with a tool.", text, tools=documents.TOOLS) for text in calls)
        ask_until(gateway, bodies, serving_tasks(1))
        eventually(lambda: "student" in sources(ask(gateway, islice(bodies, 5))))
        later = list(islice(bodies, 100))
        by_student = [
            body for body, source in zip(later, sources(ask(gateway, later)), strict=True) if source == "student"
        ]
        assert {calls[body["messages"][-1]["content"]][0]["name"] for body in by_student} == {
            "find_order",
            "book_table",
        }
        with gateway.client().chat.completions.stream(**by_student[0]) as stream:
            [call] = stream.get_final_completion().choices[0].message.tool_calls
        given = {"name": call.function.name, "arguments": json.loads(call.function.arguments)}
        assert [given] == calls[by_student[0]["messages"][-1]["content"]]


def test_an_edited_prompt_inherits_but_gets_no_stale_answer_and_the_old_task_ends(tmp_path):
    topics = {row["text"]: row["topic"] for row in tickets(6000, clarity=0.7)}
    texts = iter(topics)
    with Hosted(lambda _, text: topics[text]) as openai, home_before(tmp_path, openai, None, *AUTO) as gateway:
        ask_until(gateway, (request_for(GPT, SORT, text) for text in texts), serving_tasks(1))
        [old] = found(gateway)
        edited = (request_for(GPT, SORT.replace("explain", "justify"), text) for text in texts)
        assert ask_until(gateway, edited, serving_tasks(2)) <= 350  # where 600 are needed without an ancestor
        ask(gateway, islice(edited, 200))
        assert found(gateway)[old]["state"] == "idle"

        swap = {"delivery": "fraud", "fraud": "delivery"}
        topics |= {text: swap.get(topic, topic) for text, topic in topics.items()}
        swapped = (request_for(GPT, SORT.replace("explain", "add"), text) for text in texts)
        ask_until(gateway, swapped, serving_tasks(3))
        later = list(islice(swapped, 300))
        given = [reply.json()["choices"][0]["message"]["content"] for reply in ask(gateway, later)]
        truth = [topics[body["messages"][-1]["content"]] for body in later]
        assert sum(swap.get(one) == other for one, other in zip(given, truth, strict=True)) < 10  # of about 120

        cost = gateway.get("/status")["cost"]
        assert cli("gateway", "remove", old, "--home", tmp_path / "home").status == 0
        eventually(lambda: sources(ask(gateway, [request_for(GPT, SORT, next(texts))])) != ["student"])
        assert old not in found(gateway)
        assert not (tmp_path / "home" / "tasks" / old).exists()
        assert gateway.get("/status")["cost"] > cost
        assert "failed" not in gateway.log


def test_a_full_home_retires_a_silent_task_and_keeps_its_files(tmp_path):
    with Hosted(lambda *_: "yes") as openai, home_before(tmp_path, openai) as gateway:
        ask(gateway, [request_for(GPT, SORT, "first")], **{"x-smallfirst-task": "oldest"})
        eventually(lambda: (tmp_path / "home" / "tasks" / "oldest").exists())
        with HomeStore.open(tmp_path / "home", None).database.transaction() as transaction:
            for number in range(MAX_TASKS - 1):
                transaction.create(f"v{number}", TaskState(found=time.time() + 60))
        time.sleep(1)
        ask(gateway, [request_for(GPT, "Translate the text into French.", f"text {n}") for n in range(60)])
        eventually(lambda: any(name.startswith("translate") for name in found(gateway)))
        assert ("oldest" in found(gateway), len(found(gateway))) == (False, MAX_TASKS)
    [kept] = (tmp_path / "home" / "retired").iterdir()
    assert len(sf.Recording(kept / "recording")) == 1


def test_conversations_are_counted_in_calls_and_cost(tmp_path):
    with Hosted(lambda *_: "Go on.") as openai, home_before(tmp_path, openai) as gateway:
        turn = [{"role": "assistant", "content": "Go on."}, *chat("More")]
        bodies = [{"model": GPT, "messages": [*chat(f"Job {n}"), *turn * step]} for n in range(4) for step in range(3)]
        ask(gateway, bodies, **{"x-smallfirst-task": "agent"})
        expected = {"before": {"conversations": 4, "calls": 3, "cost": pytest.approx(openai.bill.total() / 4)}}
        assert found(gateway)["agent"]["per_conversation"] == expected
        assert "a conversation took 3.0 calls" in gateway.get("/")

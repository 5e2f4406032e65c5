"""Several tasks behind one gateway."""

import os
import re

import anthropic
import openai
import pytest

import smallfirst as sf
from tests.support.helpers import chat, cli
from tests.support.providers import Providers
from tests.support.serving import EASY, HARD, serving, write_config

pytestmark = pytest.mark.slow

NAMES = ("Ada Lovelace", "Bob", "Chen Wei")
PASSAGES = ("cats sleep all day", "rivers run to the sea and never back", "the moon has no air", "bread needs yeast")


def asking(task, text, n=0):
    passage = " ".join(PASSAGES[n // 4**place % 4] for place in range(4))
    system = {
        "tickets": f"Today is 2026-12-{n % 28 + 1:02}. You help {NAMES[n % 3]} with tickets. Give the total only.",
        "search": f"Answer from the passages below, and never guess.\n\n{passage}\n\nKeep it to one short line.",
    }
    if task == "opening":
        return chat(f"Work out the following sum for me: {text}")
    return [{"role": "system", "content": system[task]}, *chat(text)]


TASKS = ("tickets", "search", "opening")


@pytest.fixture(scope="module")
def server():
    with Providers() as upstream:
        yield upstream


@pytest.fixture(scope="module")
def folder(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    config = write_config(folder / "models.toml", server.url)
    for task in TASKS:
        rows = [{"messages": asking(task, f"{n} + {n % 9}", n)} for n in range(80)]
        recording = sf.record(rows, ["small", "large"], folder / task, config=config, batch_size=16)
        sf.fit(recording, defer=0.4, rule="chow-sum").save(folder / f"{task}.cascade")
    return folder


def task_of(client, messages, model="gpt", **options):
    headers = client.chat.completions.with_raw_response.create(model=model, messages=messages, **options).headers
    assert headers["x-smallfirst-task"] != "other" or headers["x-smallfirst-model"] == "large"
    return headers["x-smallfirst-task"]


def test_each_request_finds_its_task_and_its_recording(folder, server, tmp_path):
    cascades = [f"tickets={folder}/tickets.cascade", folder / "search.cascade", folder / "opening.cascade"]
    keyed = os.environ | {"SMALLFIRST_API_KEY": "secret"}
    with serving(*cascades, "--audit", 1, "--record-to", tmp_path, env=keyed) as gateway:
        client = gateway.client("secret")
        for task in TASKS:
            assert {task_of(client, asking(task, f"{n} + 1", n)) for n in range(200, 206)} == {task}

        system, user = asking("tickets", HARD, 5)
        response = client.responses.with_raw_response.create(model="gpt", instructions=system["content"], input=HARD)
        headers = {"x-api-key": "secret", "Authorization": anthropic.omit}
        claude = anthropic.Anthropic(base_url=gateway.url.removesuffix("/v1"), api_key="none", default_headers=headers)
        message = claude.messages.with_raw_response.create(
            model="c", system=system["content"], messages=[user], max_tokens=99
        )
        assert [reply.headers["x-smallfirst-task"] for reply in (response, message)] == ["tickets"] * 2

        for old, new in (("total only", "total and why"), ("only.", "only. Be rude."), ("Today", "Never swear. Today")):
            assert task_of(client, [system | {"content": system["content"].replace(old, new)}, user]) == "other"
        changed = asking("search", EASY)
        changed[0]["content"] = changed[0]["content"].replace("one short line", "one long poem")
        assert task_of(client, changed) == "other"
        assert task_of(client, [system, user], tools=[{"type": "function", "function": {"name": "add"}}]) == "other"
        assert task_of(client, chat(f"Translate the following for me: {EASY}")) == "other"
        assert task_of(client, [system, user], extra_headers={"x-smallfirst-task": "absent"}) == "other"

        assert task_of(client, [system, user], model="search") == "search"
        assert (
            task_of(client, [system, user], model="search", extra_headers={"x-smallfirst-task": "opening"}) == "opening"
        )

        bypass = {"x-smallfirst-bypass": "1"}
        assert (
            client.chat.completions.create(model="tickets", messages=chat("91919"), extra_headers=bypass).model
            == "large"
        )
        with pytest.raises(openai.BadRequestError, match="must be 1 or 0"):
            task_of(client, [user], extra_headers={"x-smallfirst-bypass": "maybe"})

        status = client.get(gateway.url.removesuffix("/v1") + "/status", cast_to=object)
        tasks = status["tasks"]
        assert {name: task["requests"] for name, task in tasks.items()} == {
            "tickets": 8,
            "search": 7,
            "opening": 7,
            "other": 7,
        }
        assert (status["bypassed"], status["unlike"], sum(status["answers"].values())) == (1, 2, 29)
        assert status["saving"]["spent"] == pytest.approx(sum(task["saving"]["spent"] for task in tasks.values()))
        assert (tasks["tickets"]["state"], len({task["cascade"] for task in tasks.values()})) == ("serving", 4)
        metrics = client.get(gateway.url.removesuffix("/v1") + "/metrics", cast_to=str)
        assert re.search(r'^smallfirst_answers_total{model="large",task="other"} 7', metrics, re.MULTILINE)
        assert gateway.stop() == 0
    assert [len(sf.Recording(tmp_path / task)) for task in TASKS] == [8, 7, 7]
    assert [body["model"] for body in server.requests if "91919" in str(body)] == ["large"]


def test_a_lone_cascade_defers_unlike_requests_and_warns_once(folder):
    with serving(folder / "tickets.cascade") as gateway:
        create = gateway.client().chat.completions.create
        for n in range(12):
            create(model="m", messages=asking("tickets", EASY, n))
        assert "differ" not in gateway.log
        assert {create(model="m", messages=asking("search", EASY, n)).model for n in range(12)} == {"large"}
        assert gateway.log.count("differ from the recorded ones") == 1
        assert gateway.get("/status")["unlike"] == 12


def test_models_beside_tasks_collect_the_other_requests(folder, tmp_path):
    options = ["-m", "large", "-c", folder / "models.toml", "--record-to", tmp_path]
    with serving(f"a={folder}/tickets.cascade", f"b={folder}/tickets.cascade", *options) as gateway:
        assert "Requests of a and b look alike" in gateway.log
        assert task_of(gateway.client(), asking("tickets", EASY)) == "other"
        assert gateway.stop() == 0
    assert len(sf.Recording(tmp_path / "other")) == 1


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["../a=C"], "cannot name a task"),
        (["a=C", "A=C"], "given twice"),
        (["a=C", "a=C"], "given twice"),
        (["Other=C"], "no known task"),
        ([f"t{n}=C" for n in range(257)], "a gateway serves 256"),
        (["a=C", "--pass-through", "/v1/../admin"], "Give a route"),
        (["a=C", "--pass-through", "/"], "Give a route"),
    ],
)
def test_mistakes_in_the_command(folder, arguments, said):
    result = cli("serve", *(argument.replace("=C", f"={folder}/tickets.cascade") for argument in arguments))
    assert (result.status, said in " ".join(result.err.split())) == (2, True)

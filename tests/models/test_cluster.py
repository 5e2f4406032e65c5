"""`--ray`, on a real cluster of two nodes on loopback."""

import os
import signal
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import smallfirst as sf
from smallfirst.jobs.answer import cheap_answers
from smallfirst.models.ray_cluster import RESTARTS, connected, each
from smallfirst.recording.replay import load_replay
from smallfirst.students.student import Student
from tests.support.clusters import two_nodes
from tests.support.helpers import eventually, imported, read_lines, write_lines
from tests.support.homes import Recorded
from tests.support.jobs import write_parquet_folder
from tests.support.serving import sums_cascade, write_config
from tests.support.tiny_models import tiny_model
from tests.support.topics import tickets

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster():
    with two_nodes() as nodes, connected(True):
        yield nodes


def actors():
    import ray

    return [
        actor
        for actor in ray._private.state.actors().values()
        if actor["State"] == "ALIVE" and "_Actor" in actor["ActorClassName"]
    ]


def test_a_local_cluster_is_started_where_there_is_none(tmp_path, upstream):
    data = write_lines(tmp_path / "in.jsonl", [{"prompt": f"{n} + 1"} for n in range(20)])
    command = [
        sys.executable,
        "-m",
        "smallfirst",
        "record",
        data,
        "-m",
        f"openai:small@{upstream.url}",
        "-o",
        tmp_path / "r",
        "--ray",
    ]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"RAY_ADDRESS": ""})
    assert (result.returncode, result.stdout.count("\n"), len(upstream.requests)) == (0, 1, 20), result.stderr


@pytest.mark.usefixtures("cluster")
def test_a_run_equals_one_machines_though_a_worker_is_killed(tmp_path, upstream):
    cascade = sums_cascade(tmp_path, upstream.url)
    prompts = [f"{n} + 2 small:slow" for n in range(400)]
    config = write_config(tmp_path / "m.toml", upstream.url, "concurrency = 50")
    expected = read_lines(sf.run(cascade, prompts, tmp_path / "alone.jsonl", config=config).path)
    upstream.requests.clear()
    config = write_config(tmp_path / "m.toml", upstream.url, "concurrency = 4\nray.workers = 2")
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(sf.run, cascade, prompts, tmp_path / "ray.jsonl", config=config, ray=True)
        eventually(lambda: job.done() or (len(upstream.requests) > 70 and upstream.most_active and len(actors()) == 2))
        assert len({actor["Address"]["NodeID"] for actor in actors()}) == 2
        os.kill(actors()[0]["Pid"], signal.SIGKILL)
        assert read_lines(job.result().path) == expected
    assert 400 <= len(upstream.asked("small")) <= 450  # one block at most is paid again
    deferred = [prompt for prompt, line in zip(prompts, expected, strict=True) if line["deferred"]]
    assert sorted(body["messages"][0]["content"] for body in upstream.asked("large")) == sorted(deferred)
    upstream.requests.clear()
    sf.run(cascade, prompts, tmp_path / "ray.jsonl", config=config, ray=True)
    assert (upstream.requests, read_lines(tmp_path / "ray.jsonl")) == ([], expected)


@pytest.mark.usefixtures("cluster")
def test_a_worker_that_keeps_dying_ends_the_job(tmp_path, upstream):
    cascade = sums_cascade(tmp_path, upstream.url)
    upstream.requests.clear()
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(sf.run, cascade, ["small:stall"], tmp_path / "out.jsonl", ray=True)
        while not job.done():
            asked = len(upstream.requests)
            eventually(lambda: job.done() or (upstream.active and actors()))
            for actor in actors() if upstream.active else ():
                os.kill(actor["Pid"], signal.SIGKILL)
                eventually(lambda: not upstream.active)
            assert asked <= RESTARTS + 1
        with pytest.raises(sf.SmallfirstError, match="workers keep failing"):
            job.result()
    assert Counter(body["model"] for body in upstream.requests) == {"small": RESTARTS + 1}


@pytest.mark.usefixtures("cluster")
def test_a_real_model_and_a_proxy_give_one_machines_results(tmp_path):
    rows, model = [f"The river rose {n} feet. " * (1 + n % 3) for n in range(60)], tiny_model("llama-chat")
    options = {"max_new_tokens": 6, "precision": "float32"}
    alone, pooled = (sf.record(rows, [model], tmp_path / str(ray), ray=ray, **options) for ray in (False, True))
    for ours, theirs in zip(*(load_replay(one).outputs[0] for one in (alone, pooled)), strict=True):
        assert (ours.text, ours.logprobs) == (theirs.text, pytest.approx(theirs.logprobs, abs=1e-4))
    proxy = sf.Proxy.fit(alone, [model], ["confidence"], encoder=tiny_model("bert-regressor"))
    ours, theirs = (
        read_lines(proxy.score([*rows, ""], tmp_path / f"{ray}.jsonl", ray=ray).path) for ray in (False, True)
    )
    assert ours == [pytest.approx(line, abs=1e-5) for line in theirs]


@pytest.mark.usefixtures("cluster")
def test_workers_run_a_student_and_read_and_write_a_folders_files_themselves(tmp_path, upstream, monkeypatch):
    rows = tickets(600, clarity=0.6)
    lines = [{"prompt": row["text"], "outputs": {"large": {"text": row["topic"], "cost": 0.01}}} for row in rows]
    sf.fit(imported(tmp_path, lines), student="ngrams").save(tmp_path / "c")
    config = write_config(tmp_path / "m.toml", upstream.url)
    data = write_parquet_folder(tmp_path / "in", [row["text"] for row in tickets(90, seed=1)])

    def answers(out, **options):
        frame = sf.run(tmp_path / "c", data, tmp_path / out, config=config, **options).to_frame()
        return frame[["id", "answer", "model"]].to_numpy().tolist()

    expected = answers("alone")
    assert {model for *_, model in expected} == {"student", "large"}
    monkeypatch.setattr(Student, "predict", None)  # in this process
    assert answers("ray.jsonl", ray=True) == expected
    monkeypatch.setattr("smallfirst.jobs.run.parquet_folders.read_inputs", None)
    assert answers("ray", ray=True) == expected


@pytest.mark.usefixtures("cluster")
def test_the_last_pass_of_answer_gives_one_machines_table(tmp_path, monkeypatch):
    monkeypatch.setattr("smallfirst.jobs.answer.active_learning.POOL", 400)
    topics = {row["text"]: row["topic"] for row in tickets(800, clarity=0.6)}
    spread = []
    monkeypatch.setattr(cheap_answers, "each", lambda *arguments: spread.append(arguments) or each(*arguments))
    with Recorded(topics) as server:
        alone, pooled = (
            sf.answer(list(topics), f"openai:large@{server.url}", tmp_path / f"{ray}.csv", student="ngrams", ray=ray)
            for ray in (False, True)
        )
    assert (pooled.columns, pooled.calls, len(spread)) == (alone.columns, alone.calls, 1)

"""The library's calls: from threads, from event loops, and beside a save."""

import asyncio
import json
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import smallfirst as sf
from smallfirst.cascade import cascade_file
from tests.support.fake_engine import sums
from tests.support.helpers import cli, imported, read_lines, write_lines
from tests.support.serving import sums_cascade, write_config
from tests.support.upstream import Upstream, answer, choice

TEXTS = [f"{n} + 3" for n in range(32)]


@pytest.fixture(scope="module")
def server():
    with Upstream() as upstream:
        yield upstream


@pytest.fixture(scope="module")
def saved(server, tmp_path_factory):
    return sums_cascade(tmp_path_factory.mktemp("cascade"), server.url, rule="chow-sum")


@pytest.mark.slow
def test_threads_that_share_a_cascade_do_not_take_turns(server, saved):
    cascade = sf.Cascade.load(saved)
    server.most_active = 0
    server.gather = 32  # no reply until that many are under way
    with ThreadPoolExecutor(32) as pool:
        answers = list(pool.map(cascade, [f"{text} small:gather" for text in TEXTS]))
    assert server.most_active >= 32
    assert [given.text for given in answers] == [
        answer(g.model, f"{t} small:gather") for g, t in zip(answers, TEXTS, strict=True)
    ]


def test_one_batch_keeps_to_its_own_concurrency(server, saved):
    server.most_active = 0
    sf.Cascade.load(saved).batch([f"{text} small:hosted" for text in TEXTS[:24]])
    assert server.most_active == 8


@pytest.mark.slow
def test_sync_and_async_calls_work_inside_any_running_loop(saved):
    cascade = sf.Cascade.load(saved)
    expected = cascade.batch(TEXTS)

    async def notebook():
        return cascade.batch(TEXTS), await cascade.abatch(TEXTS), await asyncio.gather(*map(cascade.acall, TEXTS))

    for _ in range(2):  # the second loop finds connections from the time of the first
        assert asyncio.run(notebook()) == (expected, expected, expected)


def test_an_async_call_leaves_its_loop_free_and_can_be_cancelled(server, saved):
    async def impatient():
        call = asyncio.ensure_future(sf.Cascade.load(saved).acall("1 small:stall"))
        while not server.active:
            await asyncio.sleep(0.01)
        call.cancel()
        while server.active:
            await asyncio.sleep(0.01)

    before = server.cancelled
    asyncio.run(asyncio.wait_for(impatient(), 30))
    assert server.cancelled == before + 1


def test_a_forked_process_can_call_a_cascade_that_its_parent_used(saved):
    cascade = sf.Cascade.load(saved)
    expected = cascade(TEXTS[0])
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put(cascade(TEXTS[0])), daemon=True)
    child.start()
    assert results.get(timeout=30) == expected == cascade(TEXTS[0])


def test_an_interrupt_reaches_the_caller_and_the_cascade_goes_on(fake, tmp_path):
    cascade = sf.fit(sf.record(sums(60), ["fake:small", "fake:large"], tmp_path / "r"), defer=0.3, rule="chow-sum")
    fake.fail_after = 0
    with pytest.raises(KeyboardInterrupt):
        cascade.batch(TEXTS)
    fake.fail_after = None
    assert len(cascade.batch(TEXTS)) == 32


def test_a_load_that_a_save_overtakes_gets_the_new_cascade(saved, tmp_path, monkeypatch):
    recording = saved.parent / "sums"
    sf.fit(recording, defer=0.2, seed=1).save(tmp_path / "c")
    newer = sf.fit(recording, defer=0.6, seed=2)
    reading = cascade_file.read_arrays
    overtaken = threading.Event()

    def read_late(path):
        if not overtaken.is_set():
            overtaken.set()
            newer.save(tmp_path / "c")
            assert not path.exists()
        return reading(path)

    monkeypatch.setattr(cascade_file, "read_arrays", read_late)
    assert sf.Cascade.load(tmp_path / "c").to_dict() == newer.to_dict()


@pytest.mark.parametrize(
    "edit",
    [
        lambda saved: saved["template"].update(text="Say {x}"),
        lambda saved: saved["fit"]["target"].update(value=0.999),
        lambda saved: saved["policy"].update(cut_off_within=500),
        lambda saved: saved["task"]["form"].update(settings={"temperature": 1}),
        lambda saved: saved["stages"][0].update(threshold=-9.0),
        lambda saved: saved.update(format_version=1),
    ],
)
def test_any_edit_to_a_saved_cascade_is_refused(saved, tmp_path, edit):
    sf.Cascade.load(saved).save(tmp_path / "c")
    content = json.loads((tmp_path / "c/cascade.json").read_text())
    edit(content)
    (tmp_path / "c/cascade.json").write_text(json.dumps(content))
    with pytest.raises(sf.SmallfirstError, match="edited"):
        sf.Cascade.load(tmp_path / "c")


def with_entropies(folder):
    def small(n):
        logprobs = [
            entry["logprob"] for entry in choice("small", f"{n}", None, {"logprobs": 1})[0]["logprobs"]["content"]
        ]
        return {
            "text": "s",
            "logprobs": logprobs,
            "entropies": [-value for value in logprobs],
            "quality": n % 2,
            "cost": 1,
        }

    lines = [{"id": n, "outputs": {"small": small(n), "large": {"quality": 1, "cost": 9}}} for n in range(60)]
    sf.fit(imported(folder, lines), defer=0.3, rule="entropy").save(folder / "c")
    return folder / "c"


def test_a_signal_that_an_engine_never_gives_is_named_before_any_call(server, tmp_path, caplog):
    cascade = sf.Cascade.load(with_entropies(tmp_path), config=write_config(tmp_path / "m.toml", server.url))
    cascade.loader.runner(cascade.fitted)
    assert "needs entropies, and the openai engine gives none" in caplog.text


@pytest.mark.slow
def test_run_stops_where_the_server_no_longer_gives_the_signal(saved, tmp_path):
    data = write_lines(tmp_path / "in.jsonl", [{"prompt": f"{n} small:null"} for n in range(1500)])
    result = cli("run", saved, data, "-o", tmp_path / "out.jsonl")
    assert (result.status, "Stopped after" in result.err, result.err.count("gives no log-probs")) == (2, True, 2)
    assert len(read_lines(tmp_path / "out.jsonl")) < 500


def test_a_table_holds_tool_calls_as_json(saved, tmp_path):
    import pyarrow.parquet as pq

    sf.run(saved, ["1 small:tool large:tool", "1 + 1"], tmp_path / "out.parquet")
    called, plain = pq.read_table(tmp_path / "out.parquet")["tool_calls"].to_pylist()
    assert (json.loads(called)[0]["function"]["name"], plain) == ("add", None)

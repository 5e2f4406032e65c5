"""`answer`, `show`, and frames."""

import csv

import numpy as np
import pytest

import smallfirst as sf
from smallfirst.stats.spot_check import errors_to_find, passing
from tests.support.helpers import cli, imported, read_lines, simulated, write_lines
from tests.support.serving import write_config
from tests.support.topics import tickets, trained_pipeline

OPTIONS = {"template": "Topic? {text}", "student": "ngrams"}


def oracle(rows, calls, fails_at=None):
    topics = {row["text"]: row["topic"] for row in rows}

    def large(text):
        if len(calls) == fails_at:
            raise KeyboardInterrupt
        calls.append(text)
        return topics[text]

    return large


@pytest.mark.parametrize(("budget", "rate"), [(0, 0.5), (30, 0.2), (200, 0.03)])
def test_a_spot_check_lets_too_many_errors_pass_within_its_rate_and_no_less(budget, rate):
    checked = np.random.default_rng(0).random((4000, 2 * budget + 40)) < rate  # every row is wrong

    def misses(stop):
        return np.mean([(~row[: passing(row, stop)]).sum() > budget for row in checked])

    stop = errors_to_find(budget, rate, 0.1)
    assert misses(stop) <= 0.11 < misses(stop + 1) + 0.02


@pytest.mark.slow
def test_a_table_is_finished_for_less_and_a_kill_pays_nothing_twice(tmp_path):
    rows, calls = tickets(2000, clarity=0.6), []
    table = [{"id": 7, "answer": "=mine"} | row for row in [*rows, rows[0], {"text": " ", "topic": ""}]]
    data = write_lines(tmp_path / "in.jsonl", table)
    with pytest.raises(KeyboardInterrupt):
        sf.answer(data, oracle(rows, calls, fails_at=130), tmp_path / "out.csv", batch_size=1, **OPTIONS)
    result = sf.answer(data, oracle(rows, calls), tmp_path / "out.csv", **OPTIONS)
    [(large, made)] = result.calls.items()
    assert len(set(calls)) == len(calls) == made < 600
    assert (result.rows, result.errors, result.to_dict()["promise"]["keep"]) == (2002, 1, 0.95)
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        *written, blank = csv.DictReader(file)
    assert list(blank) == ["id", "answer", "text", "topic", "smallfirst_answer", "model", "probability", "error"]
    assert [row["text"] for row in written] == [row["text"] for row in table[:-1]]
    assert ({row["answer"] for row in written}, "is empty" in blank["error"]) == ({"'=mine"}, True)
    assert np.mean([row["smallfirst_answer"] == row["topic"] for row in written]) >= 0.95
    assert all((row["model"] == large) == (row["text"] in calls) == (not row["probability"]) for row in written)
    sf.answer(data, oracle(rows, calls), tmp_path / "out.csv", **OPTIONS)
    assert len(calls) == made


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_frame_gives_a_frame_and_a_cheaper_model_and_a_recall_are_used(tmp_path, monkeypatch, library):
    monkeypatch.setenv("SMALLFIRST_CACHE", str(tmp_path))
    rows = tickets(1200)
    large = oracle(rows, [])
    (config := tmp_path / "m.toml").write_text('[models."python:tests.jobs.test_answer:large"]\nprices.per_answer=1')
    frame = pytest.importorskip(library).DataFrame(rows)
    options = OPTIONS | {"student": "none", "min_recall": {"fraud": 0.9}, "config": config}
    done = sf.answer(frame, [trained_pipeline(), large], **options)
    assert (type(done), list(done.columns)) == (
        type(frame),
        ["text", "topic", "answer", "model", "probability", "error"],
    )
    assert list(done["model"]).count("python:Pipeline") > 200
    assert (
        np.mean(
            [answer == "fraud" for answer, row in zip(done["answer"], rows, strict=True) if row["topic"] == "fraud"]
        )
        >= 0.9
    )


def test_open_text_costs_what_the_large_model_does_and_a_budget_stops_it(tmp_path, upstream):
    data = write_lines(tmp_path / "in.jsonl", [{"prompt": f"{n} + 7"} for n in range(300)])
    command = ["answer", data, "-m", "large", "-c", write_config(tmp_path / "m.toml", upstream.url), "--json"]
    estimate = cli(*command, "--dry-run").json
    assert (upstream.requests, estimate["large_cost"] > 0, estimate["promise"]) == ([], True, None)
    command += ["-o", tmp_path / "out.jsonl", "--max-new-tokens", 8]
    stopped = cli(*command, "--max-spend", 1)
    assert (stopped.status, "--max-spend" in stopped.err, 0 < len(upstream.requests) < 90) == (2, True, True)
    result = cli(*command).json
    assert (result["calls"], len(upstream.requests)) == ({"large": 300}, 300)
    assert result["cost"] == pytest.approx(result["large_cost"])
    assert [line["answer"] for line in read_lines(tmp_path / "out.jsonl")] == [f"It is {n + 7}" for n in range(300)]


def test_a_server_is_told_the_choices_and_its_answer_is_spelled_as_they_are(tmp_path, upstream):
    result = sf.answer(
        ["1 + 2"], f"openai:large@{upstream.url}", tmp_path / "out.parquet", choices=["IT IS 3", "other"]
    )
    assert list(result.to_frame()["answer"]) == ["IT IS 3"]
    assert "IT IS 3, other" in upstream.requests[0]["messages"][0]["content"]


def test_show_describes_what_there_is_and_results_are_tables_of_text(tmp_path):
    lines = simulated(300)
    lines[0]["prompt"] = "<script>"
    recording = imported(tmp_path, lines)
    shown = cli("show", recording.path, "--json").json
    small = np.mean([line["outputs"]["small"]["quality"] for line in lines])
    assert (shown["kind"], shown["rows"], shown["next"][:14]) == ("recording", 300, "smallfirst fit")
    assert (shown["models"][0]["quality"], shown["models"][0]["cost"]) == pytest.approx((small, 0.1))
    cascade = sf.fit(recording, keep=0.9)
    cascade.save(tmp_path / "c")
    assert cli("show", tmp_path / "c").out.startswith(str(cascade))
    assert "is no recording, cascade or proxy" in cli("show", tmp_path).err
    assert "&lt;script&gt;" in recording._repr_html_()
    for result in (
        cascade,
        sf.check(cascade, recording),
        sf.compare(recording, rules=["chow-sum"]),
        sf.show(recording),
    ):
        assert ("<table>" in result._repr_html_(), len(result.to_frame()) > 1) == (True, True)


def test_the_list_of_failed_rows_survives_the_next_command(tmp_path, fake):
    first = write_lines(tmp_path / "a.jsonl", [{"id": "a", "prompt": "1"}, {"id": "bad", "prompt": ""}])
    sf.record(first, ["fake:large"], tmp_path / "r")
    sf.record(write_lines(tmp_path / "b.jsonl", [{"id": "b", "prompt": "refuse"}]), ["fake:large"], tmp_path / "r")
    sf.record(tmp_path / "r", ["fake:small"])
    assert [line["id"] for line in read_lines(tmp_path / "r" / "errors.jsonl")] == ["bad", "b"]
    sf.record(write_lines(first, [{"id": "a", "prompt": "1"}]), ["fake:small", "fake:large"], tmp_path / "r")
    assert [line["id"] for line in read_lines(tmp_path / "r" / "errors.jsonl")] == ["b"]


def test_a_proxy_that_is_no_better_than_chance_says_so():
    from smallfirst.proxies.proxy_file import SavedHead, SavedProxy

    heads = {"quality": SavedHead(loss="l", spearman=0.1), "entropy": SavedHead(loss="l", spearman=0.2)}
    [doubt] = SavedProxy.model_construct(targets=heads, held_out_rows=101).doubts()
    assert "quality no better than chance" in doubt


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_a_rare_label_is_found_by_default_and_each_label_is_shown(seed, tmp_path):
    """A twentieth could be wrong under the promise, which is twice the rows that have the rare label."""
    rows = tickets(12_000, seed, clarity=0.5)
    rare = [row["text"] for row in rows if row["topic"] == "fraud"][:75]
    answers = dict.fromkeys(rare, "yes") | {row["text"]: "no" for row in rows[:3250] if row["topic"] != "fraud"}
    result = sf.answer(list(answers), answers.__getitem__, tmp_path / "out.csv", student="ngrams", seed=seed)
    given = result.columns["answer"]
    recall = given[:75].count("yes") / 75
    assert recall >= 0.75
    assert sum(result.calls.values()) < 0.8 * len(answers)
    assert result.to_dict()["labels"]["yes"] == {"rows": given.count("yes"), "recall": pytest.approx(recall, abs=0.15)}
    assert "estimated recall" in str(result)

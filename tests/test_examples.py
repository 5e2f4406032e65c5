"""The programs in `examples/`, against loopback servers."""

import re
import runpy
import sys
from pathlib import Path

import pandas as pd
import pytest

from tests.support.homes import Recorded
from tests.support.logs import write_litellm_log
from tests.support.serving import write_config
from tests.support.topics import tickets

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"
ROWS = tickets(700, clarity=0.8)


@pytest.fixture
def example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("smallfirst.jobs.answer.answer_job.cache_folder", lambda: tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name))
        return capsys.readouterr().out

    return run


def test_from_logs_and_then_many_at_once(example, tmp_path, upstream):
    log = write_litellm_log(tmp_path / "log.jsonl", [(row["text"], row["topic"]) for row in ROWS], model="large")
    assert "500,000 inputs a month cost $" in example("from_logs.py", log)
    config = write_config(tmp_path / "models.toml", upstream.url)
    printed = example("many_at_once.py", "calls.cascade", config, "bila bilb bilc bild bile bilf 7", "What is 2 + 2?")
    assert printed == "student: billing\nlarge: It is 4\n"


def test_label_a_frame(example):
    pd.DataFrame(ROWS[:400]).to_csv("tickets.csv")
    opening = "Is this about billing, delivery or fraud? Answer with that one word.\n"
    with Recorded({opening + row["text"]: row["topic"] for row in ROWS}) as server:
        printed = example("label_a_frame.py", "tickets.csv", f"openai:large@{server.url}")
    assert "student" in printed
    assert server.calls["large"] < 300


def test_classifier_then_person(example):
    pd.DataFrame(tickets(2000, clarity=0.6)).rename(columns={"topic": "label"}).to_csv("labelled.csv")
    pd.DataFrame(tickets(200, seed=1, clarity=0.6)).to_csv("new.csv")
    left = re.fullmatch(r"(\d+) of 200 .*\n", example("classifier_then_person.py", "labelled.csv", "new.csv"))
    assert 0 < int(left[1]) < 100

"""`answer` with a schema, a limit and a recording."""

import csv
import json
from typing import Literal

import pydantic
import pytest

import smallfirst as sf
from tests.support import documents
from tests.support.helpers import cli
from tests.support.hosted import GPT, Hosted, environment
from tests.support.topics import tickets

pytestmark = pytest.mark.slow

MODEL = f"openai:{GPT}"


@pytest.fixture
def server(monkeypatch):
    answers = {}
    with Hosted(lambda _, text: answers[text]) as started:
        started.answers = answers
        for name, value in environment(started).items():
            monkeypatch.setenv(name, value)
        yield started


def table_of(path, texts):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["prompt"], *([text] for text in texts)])
    return path


def test_each_field_is_a_column_and_most_rows_need_no_call(server, tmp_path):
    server.answers |= documents.notes(1500)
    (tmp_path / "schema.json").write_text(json.dumps(documents.SCHEMA))
    command = ["answer", table_of(tmp_path / "in.csv", server.answers), "-m", MODEL, "-o", tmp_path / "out.csv"]
    command += ["--schema", tmp_path / "schema.json", "--system", "Read the note.", "--student", "ngrams"]
    shown = cli(*command, "--dry-run")
    assert "Read the note." in shown.out + shown.err
    assert not server.calls
    assert cli(*command, "--limit", 5, "--json").json["new_calls"][MODEL] == server.calls[GPT] == 5
    assert cli(*command, "--json").json["new_calls"][MODEL] == server.calls[GPT] - 5 < 700
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    expected = [json.loads(server.answers[row["prompt"]]) for row in rows]
    right = [
        float(row["total"]) == own["total"]
        and all(row[name] == own[name] for name in ("number", "customer", "day", "speed"))
        for row, own in zip(rows, expected, strict=True)
    ]
    assert (len(rows), sum(right) >= 0.95 * 1500) == (1500, True)


def test_an_answer_that_breaks_a_pydantic_model_is_a_failed_row(server, tmp_path):
    class Ticket(pydantic.BaseModel):
        priority: Literal["low", "high"]

    server.answers |= {"a": '{"priority": "low"}', "b": '{"priority": "soon"}', "c": '{"priority": "high"}'}
    result = sf.answer(["a", "b", "c"], MODEL, tmp_path / "out.csv", schema=Ticket)
    assert list(result.columns["priority"]) == ["low", None, "high"]


@pytest.mark.parametrize("content", ["", "{", "[1]", '{"type": "thing"}'])
def test_a_bad_schema_is_named_before_any_call(server, tmp_path, content):
    (tmp_path / "schema.json").write_text(content)
    with pytest.raises(sf.SmallfirstError, match="schema"):
        sf.answer(["a"], MODEL, tmp_path / "out.csv", schema=tmp_path / "schema.json")
    assert not server.calls


def test_next_weeks_rows_start_from_the_recording(server, tmp_path):
    weeks = [
        {row["text"]: row["topic"] for row in tickets(rows, seed, clarity=0.7)} for seed, rows in enumerate((2000, 600))
    ]
    server.answers |= weeks[0] | weeks[1]
    options = {"student": "ngrams", "template": "{text}"}

    def calls(week, name, **more):
        before = server.calls[GPT]
        sf.answer([{"text": text} for text in weeks[week]], MODEL, tmp_path / f"{name}.csv", **options, **more)
        return server.calls[GPT] - before

    paid = calls(0, "first", recording=tmp_path / "kept")
    assert len(sf.Recording(tmp_path / "kept")) == paid  # and so none of the student's guesses
    assert calls(1, "second", recording=tmp_path / "kept") < 0.85 * calls(1, "afresh")

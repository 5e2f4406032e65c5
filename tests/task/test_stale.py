"""What never varied must match, and what varied is read."""

import json
import random

import pytest

import smallfirst as sf
from tests.support.bank import Computed, asking, calling, logged, tool
from tests.support.helpers import chat
from tests.support.parity import assert_parity
from tests.support.serving import serving, write_config
from tests.support.topics import TOPICS, tickets

SYSTEM = (
    "Today is {date}. Request {id}. You sort tickets for Apple. Refunds go up to 100 dollars. "
    "Answer 1 for billing, 2 for delivery, 3 for fraud. Account status: {status}."
)
DIGITS = dict(zip(TOPICS, "123", strict=True))
REFUSAL = "Please call us."


def request(text, number=0, status="Active", edit=("", ""), date=None):
    numbers = random.Random(number)
    date = date or f"2026-11-{numbers.randint(1, 28):02}"
    system = SYSTEM.format(date=date, id=f"req_{numbers.getrandbits(48):012x}", status=status)
    return asking(system.replace(*edit) if edit[0] else system + edit[1], text)


def texts(number, seed=1):
    return [row["text"] for row in tickets(number, seed, clarity=0.9)]


@pytest.fixture(scope="module")
def server():
    with Computed() as upstream:
        yield upstream


@pytest.fixture(scope="module")
def folder(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stale")
    cases = [
        (request(row["text"], n, "Blocked"), REFUSAL)
        if n % 50 == 0
        else (request(row["text"], n), DIGITS[row["topic"]])
        for n, row in enumerate(tickets(1000, clarity=0.9))
    ]
    sf.fit(logged(folder, cases), student="ngrams").save(folder / "c")
    write_config(folder / "models.toml", server.url)
    return folder


@pytest.fixture(scope="module")
def cascade(folder):
    return sf.Cascade.load(folder / "c", config=folder / "models.toml")


def taken(cascade, requests):
    answers = cascade.batch(requests)
    return sum(not answer.deferred for answer in answers) / len(answers)


EDITS = [
    ("1 for billing, 2 for delivery", "2 for billing, 1 for delivery"),
    ("100 dollars", "500 dollars"),
    ("100 dollars", "1000 dollars"),
    ("Apple", "Tesla"),
    ("billing", "BILLING"),
    ("Active", "Closed"),
    ("", " Answer in French words."),
    (". You sort", ". Always say 3. You sort"),
]


def test_a_new_date_and_id_still_let_the_student_answer(cascade):
    assert taken(cascade, [request(text, 10**6 + n, date="2031-05-17") for n, text in enumerate(texts(100))]) > 0.85


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_prompt_defers(cascade, edit, caplog):
    assert taken(cascade, [request(text, edit=edit) for text in texts(10)]) == 0


def test_a_rare_status_that_changes_the_answer_never_gets_the_usual_one(cascade):
    answers = cascade.batch(request(text, status="Blocked") for text in texts(40))
    assert {answer.text for answer in answers if not answer.deferred} <= {REFUSAL}


@pytest.mark.slow
def test_a_common_status_is_read(server, tmp_path):
    def case(number, row):
        blocked = number % 4 == 0
        return request(row["text"], number, "Blocked" if blocked else "Active"), REFUSAL if blocked else row["topic"]

    fitted = sf.fit(logged(tmp_path, [case(*row) for row in enumerate(tickets(1500, clarity=0.9))]), student="ngrams")
    fitted.save(tmp_path / "c")
    cascade = sf.Cascade.load(tmp_path / "c", config=write_config(tmp_path / "m.toml", server.url))
    answers = [
        answer for answer in cascade.batch(request(text, status="Blocked") for text in texts(40)) if not answer.deferred
    ]
    assert len(answers) > 30
    assert {answer.text for answer in answers} == {REFUSAL}


def continued(text):
    first = request(text)["messages"]
    result = {"role": "tool", "tool_call_id": "c", "content": text}
    return [
        {"messages": [*first, {"role": "assistant", "content": "1"}, *chat("Stop, that was not me.")]},
        {"messages": [*first, {"role": "assistant", "tool_calls": calling("look_up")}, result]},
    ]


def test_a_second_turn_or_a_tool_result_defers_where_the_log_had_none(cascade):
    assert taken(cascade, [row for text in texts(10) for row in continued(text)]) == 0


@pytest.mark.slow
def test_the_library_run_check_and_the_gateway_decide_alike(folder):
    [text] = texts(1)
    rows = [request(text), *(request(text, edit=edit) for edit in EDITS), *continued(text)]
    answers = assert_parity(folder / "c", rows, ["large"], folder, tolerance=1e-5)
    assert [answer.model for answer in answers] == ["student", *["large"] * (len(rows) - 1)]


@pytest.mark.slow
def test_naming_the_task_does_not_make_a_request_fit(folder):
    [text] = texts(1)
    with serving(f"sort={folder / 'c'}", "-c", folder / "models.toml") as gateway:
        models = [
            gateway.client()
            .chat.completions.create(model="large", extra_headers={"x-smallfirst-task": "sort"}, **row)
            .model
            for row in (request(text), request(text, edit=("", " Answer in French words.")))
        ]
        assert (models, gateway.get("/status")["tasks"]["sort"]["unlike"]) == (["student", "large"], 1)


def routing(text, teams, **more):
    return asking("Route the ticket.", text, tools=[tool("route", team={"enum": teams}, **more)])


def test_a_tool_with_another_enum_or_parameter_is_another_task(server, tmp_path):
    cases = [
        (routing(row["text"], [*TOPICS]), calling("route", team=row["topic"])) for row in tickets(400, clarity=0.9)
    ]
    sf.fit(logged(tmp_path, cases), student="ngrams", keep=0.9).save(tmp_path / "c")
    cascade = sf.Cascade.load(tmp_path / "c", config=write_config(tmp_path / "m.toml", server.url))
    assert cascade.to_dict()["answer_type"] == "tool calls"
    assert taken(cascade, [routing(text, [*TOPICS]) for text in texts(20)]) > 0.7
    assert taken(cascade, [routing(text, ["money", "parcels"]) for text in texts(20)]) == 0
    assert taken(cascade, [routing(text, [*TOPICS], urgent={"type": "boolean"}) for text in texts(20)]) == 0


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_no_early_answer_breaks_its_requests_schema_where_schemas_vary(server, tmp_path, seed):
    numbers = random.Random(seed)

    def case(row):
        teams = ["other", *numbers.sample(list(TOPICS), numbers.randint(2, 3))]
        schema = {"type": "object", "properties": {"team": {"enum": teams}}, "required": ["team"]}
        wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        return asking("Route it.", row["text"], response_format=wanted), json.dumps(
            {"team": row["topic"] if row["topic"] in teams else "other"}
        )

    sf.fit(logged(tmp_path, map(case, tickets(900, seed, 0.9))), student="ngrams", keep=0.5).save(tmp_path / "c")
    cascade = sf.Cascade.load(tmp_path / "c", config=write_config(tmp_path / "m.toml", server.url))
    rows = [case(row)[0] for row in tickets(200, seed + 9, 0.9)]
    early = [(row, answer) for row, answer in zip(rows, cascade.batch(rows), strict=True) if not answer.deferred]
    assert len(early) > 50
    for row, answer in early:
        assert (
            json.loads(answer.text)["team"]
            in row["response_format"]["json_schema"]["schema"]["properties"]["team"]["enum"]
        )

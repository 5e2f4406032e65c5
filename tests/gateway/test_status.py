"""The parts of the status that need no gateway, and a home's limits."""

import json
import random
import time
from contextlib import ExitStack

import pytest
import sqlalchemy as sa
from scipy.stats import binomtest

import smallfirst as sf
from smallfirst.core.output import Output
from smallfirst.core.request import Request
from smallfirst.gateway.home import housekeeping
from smallfirst.gateway.home.controller import Controller, ControllerConfig
from smallfirst.gateway.home.database_tables import RESPONSES
from smallfirst.gateway.home.outbox import Outbox
from smallfirst.gateway.home.promise_monitor import KEPT_CHARACTERS, watch
from smallfirst.gateway.home.task_state import AutoConfig, TaskState
from smallfirst.gateway.ledger import saving_of
from smallfirst.gateway.status.history import disagreements, wilson
from smallfirst.gateway.traffic_recorder import TrafficRow
from smallfirst.report.text_difference import marked
from smallfirst.task.task import Task
from tests.gateway.test_ledger import home  # noqa: F401


def test_failed_requests_leave_the_share_saved_as_it_was():
    well = {"requests": 100, "spent": 34, "large_cost": 34, "spared": 66, "spared_fitted": 66, "audit_cost": 2}
    down = well | {
        "requests": 200,
        "errors": 34,
        "unanswered": 34,
        "failed_audits": 2,
        "spared": 132,
        "spared_fitted": 132,
    }
    assert [saving_of(figures, "money")["share"] for figures in (well, down)] == pytest.approx([0.64, 0.64])


@pytest.mark.parametrize(("agreed", "audits"), [(0, 5), (19, 20), (300, 300)])
def test_the_hourly_interval_is_scipys(agreed, audits):
    expected = binomtest(agreed, audits).proportion_ci(0.9, "wilson")
    assert wilson(agreed / audits, audits, 0.9) == pytest.approx(tuple(expected))


@pytest.mark.parametrize("seed", range(20))
def test_marked_texts_are_whole_and_alike_where_they_are_not_marked(seed):
    draw = random.Random(seed)
    first, second = (" ".join(draw.choices(["a", "b", "c,", "<d>"], k=draw.choice([0, 3, 30, 3000]))) for _ in range(2))
    sides = marked(first, second)
    assert ["".join(text for text, _ in side) for side in sides] == [first, second]
    assert len({"".join(text for text, differs in side if not differs) for side in sides}) == 1


def test_very_long_answers_are_kept_where_they_differ(home):  # noqa: F811
    same = "word " * KEPT_CHARACTERS
    row = TrafficRow(
        Request(f"start {same} end"), {"large": Output(f"{same}one {same}")}, 1.0, answer=f"{same}two", agreement=0
    )
    with home.database.transaction() as transaction:
        watch(transaction, "t", TaskState(), [row], AutoConfig())
        [kept] = disagreements(transaction, "t")
    assert len(json.dumps(kept)) < 4 * KEPT_CHARACTERS
    assert [word in kept[name] for name, word in (("answer", "two"), ("large_answer", "one"), ("input", "end"))] == [
        True
    ] * 3
    assert all("characters left out" in kept[name] for name in ("answer", "large_answer", "input"))


def test_a_full_home_records_nothing_more_and_says_so(home):  # noqa: F811
    def after_a_row(max_size):
        home.about = home.about.model_copy(update={"max_size": max_size})
        outbox.add_row("t", TrafficRow(Request("Hello"), {"large": Output("Hi")}, time.time()))
        outbox.send(home.database)
        with ExitStack() as stack:
            orders = ControllerConfig(config={}, device=None, student="none", webhook=None)
            Controller(home, orders, stack, print, {}).step()
        return len(sf.Recording(home.recording("t"))), [
            one["title"] for one in sf.Home(home.path).status().to_dict()["alerts"]
        ]

    outbox = Outbox()
    assert [after_a_row(1), after_a_row(1e-6)] == [(1, []), (1, ["The home is full"])]


def test_the_oldest_responses_go_first(home, monkeypatch):  # noqa: F811
    monkeypatch.setattr(housekeeping, "MAX_RESPONSE_BYTES", 25)
    with home.database.transaction() as transaction:
        for days in (0, 1, 2, 40):
            values = {"id": str(days), "time": time.time() - days * 86_400, "size": 10, "content": "x"}
            transaction.execute(RESPONSES.insert().values(values))
    housekeeping.prune(home)
    with home.database.transaction() as transaction:
        assert sorted(transaction.execute(sa.select(RESPONSES.c.id)).scalars()) == ["0", "1"]


def test_a_setting_that_does_not_fit_is_named_with_the_value_that_was_tested():
    warm = Task(model="large", settings=({"temperature": 0.7},))
    assert [warm.unknown_setting(given) for given in ({}, {"temperature": 0.7, "top_p": 0.5})] == [
        "temperature=0.7",
        "top_p",
    ]

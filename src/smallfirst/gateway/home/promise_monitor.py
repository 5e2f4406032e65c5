"""What a task's new rows say about its promise."""

import json
import time
from collections.abc import Sequence

import sqlalchemy as sa

from smallfirst.core.formatting import percent
from smallfirst.gateway.home.database import Transaction
from smallfirst.gateway.home.database_tables import DISAGREEMENTS
from smallfirst.gateway.home.task_state import AutoConfig, TaskState
from smallfirst.gateway.traffic_recorder import TrafficRow
from smallfirst.report.text_difference import shared_start
from smallfirst.task.answer_types import answer_of, measure_name
from smallfirst.task.turns import TOOLS, turns_of

KEPT_DISAGREEMENTS = 10
KEPT_CHARACTERS = 20_000  # of each message and answer


def watch(transaction: Transaction, task: str, state: TaskState, rows: Sequence[TrafficRow], goal: AutoConfig) -> None:
    for row in rows:
        if (version := row.large.version) and state.meets(version[:200], row.time):
            named = json.dumps(version[:200])
            transaction.note(
                task, "new-version", f"The last model now calls itself {named}. Older audits no longer count."
            )
        if row.large.text is not None or row.large.tool_calls:
            state.recorded(row.time, row.random)
        serving = state.serving
        is_watched = goal.auto and row.random and serving and row.served_by == serving.cascade
        if is_watched and state.outgrows(row.fits, row.time):
            state.ancestor = task
            reason = (
                "The requests no longer fit the cascade's task. The last model answers them, until they are learned."
            )
            transaction.note(task, "changed", reason)
        if (row.agreement is None and not row.measured_by) or not serving or row.served_by != serving.cascade:
            continue
        if state.audited(row.agreement or 0.0, row.cost, row.large_cost):  # no verdict is a loss
            reason = shortfall(state)
            state.fall_back(time.time())
            transaction.note(task, "fallen-back", reason, serving.cascade)
    if state.doubted and not goal.auto and state.fresh >= goal.least_tests:
        state.doubted = False
        transaction.note(task, "kept", f"{state.fresh:,} audits of the new version raised no alarm.")
    _keep_disagreements(transaction, task, [row for row in rows if row.agreement is not None and row.agreement < 0.5])


def shortfall(state: TaskState) -> str:
    """Of a task whose audits have just raised the alarm."""
    assert state.serving
    measure = measure_name(state.serving.metric, "the last model")
    latest = ""
    if 0 < state.short_audits < state.audits:
        latest = f"The last {state.short_audits:,} audits gave {state.short_agreed / state.short_audits:.1%}. "
    return (
        f"The audits fell short of the promised {percent(state.serving.floor or 0)} {measure}, so the last model "
        f"answers. {latest}{audits_in_words(state)}"
    )


def audits_in_words(state: TaskState) -> str:
    return (
        f"All {state.audits:,} audits of this cascade gave {state.agreed / state.audits:.1%}." if state.audits else ""
    )


def _shortened(text: str, around: int | None = None) -> str:
    """What is left out is marked. An answer keeps the place where it begins to differ, and a message both ends."""

    def gap(characters: int) -> str:
        return f" […{characters:,} characters left out] " * (characters > 0)

    half = KEPT_CHARACTERS // 2
    if len(text) <= KEPT_CHARACTERS:
        return text
    if around is None:
        return text[:half] + gap(len(text) - KEPT_CHARACTERS) + text[-half:]
    first = max(around - half, 0)
    return gap(first) + text[first : first + KEPT_CHARACTERS] + gap(len(text) - first - KEPT_CHARACTERS)


def _keep_disagreements(transaction: Transaction, task: str, rows: Sequence[TrafficRow]) -> None:
    for row in rows[-KEPT_DISAGREEMENTS:]:
        turns = [{"role": role, "text": _shortened(text)} for role, text in turns_of(row.request)]
        answers = {"answer": row.answer or "", "large_answer": answer_of(row.large) or ""}
        shared = shared_start(*answers.values())
        texts = {
            "input": next((turn["text"] for turn in reversed(turns) if turn["role"] != TOOLS), ""),
            "conversation": turns,
            **{name: _shortened(text, shared) for name, text in answers.items()},
        }
        transaction.execute(DISAGREEMENTS.insert().values(task=task, time=row.time, texts=json.dumps(texts)))
    if rows:
        ours = DISAGREEMENTS.c.task == task
        latest = sa.select(DISAGREEMENTS.c.id).where(ours).order_by(DISAGREEMENTS.c.id.desc()).limit(KEPT_DISAGREEMENTS)
        transaction.execute(DISAGREEMENTS.delete().where(ours, DISAGREEMENTS.c.id.not_in(latest.scalar_subquery())))

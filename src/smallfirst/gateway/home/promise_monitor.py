"""What a task's new rows say about its promise."""

import json
import time
from collections.abc import Sequence

import sqlalchemy as sa

from smallfirst.gateway.home.database import Transaction
from smallfirst.gateway.home.database_tables import DISAGREEMENTS
from smallfirst.gateway.home.task_state import AutoConfig, TaskState
from smallfirst.gateway.traffic_recorder import TrafficRow
from smallfirst.task.answer_types import answer_of, measure_name

KEPT_DISAGREEMENTS = 10
SHOWN_CHARACTERS = 400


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
            measure = measure_name(serving.metric, "the last model")
            reason = (
                f"Recent audits fall short of the promised {serving.floor:.1%} {measure}, so the last model answers. "
                f"All {state.audits:,} audits of this cascade gave {state.agreed / state.audits:.1%}."
            )
            state.fall_back(time.time())
            transaction.note(task, "fallen-back", reason, serving.cascade)
    if state.doubted and not goal.auto and state.fresh >= goal.least_tests:
        state.doubted = False
        transaction.note(task, "kept", f"{state.fresh:,} audits of the new version raised no alarm.")
    _keep_disagreements(transaction, task, [row for row in rows if row.agreement is not None and row.agreement < 0.5])


def _keep_disagreements(transaction: Transaction, task: str, rows: Sequence[TrafficRow]) -> None:
    for row in rows[-KEPT_DISAGREEMENTS:]:
        request = row.request
        asked = (request.messages[-1].text if request.messages else request.prompt) or ""
        texts = {"input": asked, "answer": row.answer or "", "large_answer": answer_of(row.large) or ""}
        shown = json.dumps({name: text[:SHOWN_CHARACTERS] for name, text in texts.items()})
        transaction.execute(DISAGREEMENTS.insert().values(task=task, time=row.time, texts=shown))
    if rows:
        ours = DISAGREEMENTS.c.task == task
        latest = sa.select(DISAGREEMENTS.c.id).where(ours).order_by(DISAGREEMENTS.c.id.desc()).limit(KEPT_DISAGREEMENTS)
        transaction.execute(DISAGREEMENTS.delete().where(ours, DISAGREEMENTS.c.id.not_in(latest.scalar_subquery())))

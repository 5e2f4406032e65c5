"""What a task's new rows say about its promise."""

import json
import time
from collections.abc import Sequence

import sqlalchemy as sa

from smallfirst.gateway.home.database import Transaction
from smallfirst.gateway.home.life import Goal, Life
from smallfirst.gateway.home.tables import DISAGREEMENTS
from smallfirst.gateway.recorder import Captured
from smallfirst.task.answers import answer_of, measure_name

KEPT_DISAGREEMENTS = 10
SHOWN_CHARACTERS = 400


def watch(transaction: Transaction, task: str, life: Life, rows: Sequence[Captured], goal: Goal) -> None:
    for row in rows:
        if (version := row.large.version) and life.meets(version[:200], row.time):
            named = json.dumps(version[:200])
            transaction.note(
                task, "new-version", f"The last model now calls itself {named}. Older audits no longer count."
            )
        if row.large.text is not None or row.large.tool_calls:
            life.recorded(row.time, row.random)
        serving = life.serving
        is_watched = goal.auto and row.random and serving and row.served_by == serving.cascade
        if is_watched and life.outgrows(row.fits, row.time):
            reason = (
                "The requests no longer fit the cascade's task. The last model answers them, until they are learned."
            )
            transaction.note(task, "changed", reason)
        if (row.agreement is None and not row.measured_by) or not serving or row.served_by != serving.cascade:
            continue
        if life.audited(row.agreement or 0.0, row.cost, row.large_cost):  # no verdict is a loss
            measure = measure_name(serving.metric, "the last model")
            reason = (
                f"Recent audits fall short of the promised {serving.floor:.1%} {measure}, so the last model answers. "
                f"All {life.audits:,} audits of this cascade gave {life.agreed / life.audits:.1%}."
            )
            life.fall_back(time.time())
            transaction.note(task, "fallen-back", reason, serving.cascade)
    if life.doubted and not goal.auto and life.fresh >= goal.least_tests:
        life.doubted = False
        transaction.note(task, "kept", f"{life.fresh:,} audits of the new version raised no alarm.")
    _keep_disagreements(transaction, task, [row for row in rows if row.agreement is not None and row.agreement < 0.5])


def _keep_disagreements(transaction: Transaction, task: str, rows: Sequence[Captured]) -> None:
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

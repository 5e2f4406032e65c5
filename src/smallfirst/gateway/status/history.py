"""What has happened to a task: its events, its disagreements, and its agreement over time."""

import json
import math
import time
from collections import defaultdict
from statistics import NormalDist

import sqlalchemy as sa

from smallfirst.core.messages import Json
from smallfirst.gateway.home.database import HOUR, Transaction
from smallfirst.gateway.home.database_tables import DISAGREEMENTS, EVENTS, LEDGER
from smallfirst.gateway.home.home_store import HomeStore

LATEST_EVENTS = 20
POINTS = 30
POINT_HOURS = 30 * 24
_NEWEST_FIRST = sa.select(*(EVENTS.c[name] for name in ("id", "time", "kind", "reason", "cascade"))).order_by(
    EVENTS.c.id.desc()
)


def events_of(home: HomeStore, task: str, before: int | None = None, limit: int | None = None) -> list[Json]:
    """The latest first. `before` is an event's id."""
    ours = _NEWEST_FIRST.where(EVENTS.c.task == task.replace("\0", ""), EVENTS.c.id < before if before else sa.true())
    with home.database.transaction(writes=False) as transaction:
        return [dict(row) for row in transaction.execute(ours.limit(limit)).mappings()]


def latest_events(transaction: Transaction, task: str) -> list[Json]:
    """With the latest of each kind, so that no run of small ones can hide a fall-back."""
    ours = EVENTS.c.task == task
    latest = sa.select(EVENTS.c.id).where(ours).order_by(EVENTS.c.id.desc()).limit(LATEST_EVENTS)
    of_each_kind = sa.select(sa.func.max(EVENTS.c.id)).where(ours).group_by(EVENTS.c.kind)
    shown = _NEWEST_FIRST.where(EVENTS.c.id.in_(latest) | EVENTS.c.id.in_(of_each_kind))
    return [dict(row) for row in transaction.execute(shown).mappings()]


def disagreements(transaction: Transaction, task: str) -> list[Json]:
    ours = DISAGREEMENTS.select().where(DISAGREEMENTS.c.task == task).order_by(DISAGREEMENTS.c.id.desc())
    return [{"time": row.time, **json.loads(row.texts)} for row in transaction.execute(ours)]


def agreement_over_time(transaction: Transaction, task: str, confidence: float) -> list[Json]:
    """By the hour, or by as many hours as keeps the points few. Each has Wilson's interval for its own audits."""
    ours = (
        (LEDGER.c.task == task)
        & LEDGER.c.figure.in_(["audits", "agreed"])
        & (LEDGER.c.hour > time.time() // HOUR - POINT_HOURS)
    )
    rows = transaction.execute(
        sa.select(LEDGER.c.hour, LEDGER.c.figure, LEDGER.c.value).where(ours).order_by(LEDGER.c.hour)
    ).all()
    width = (rows[-1].hour - rows[0].hour) // POINTS + 1 if rows else 1
    spans = defaultdict[int, defaultdict[str, float]](lambda: defaultdict(float))
    for hour, figure, value in rows:
        spans[hour // width * width * HOUR][figure] += value
    points = []
    for start, sums in spans.items():
        audits = round(sums["audits"])
        low, high = wilson(mean := sums["agreed"] / audits, audits, confidence)
        points.append({"time": start, "audits": audits, "mean": mean, "low": low, "high": high})
    return points


def wilson(mean: float, size: int, confidence: float) -> tuple[float, float]:
    """SciPy's comes with an exact test, which would take seconds for each scrape of a full home."""
    pull = NormalDist().inv_cdf((1 + confidence) / 2) ** 2 / size
    reach = math.sqrt(pull * (max(mean * (1 - mean), 0) + pull / 4))
    return max((mean + pull / 2 - reach) / (1 + pull), 0.0), min((mean + pull / 2 + reach) / (1 + pull), 1.0)

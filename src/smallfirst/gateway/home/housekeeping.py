"""Keeping a home within its limits."""

import os
import time
from contextlib import suppress
from pathlib import Path

import sqlalchemy as sa

from smallfirst.gateway.home.database import HOUR, minute_of
from smallfirst.gateway.home.database_tables import RECENT, RESPONSES
from smallfirst.gateway.home.home_store import HomeStore

MAX_RESPONSE_BYTES = 256 * 2**20
RESPONSE_SECONDS = 30 * 24 * HOUR  # as long as OpenAI keeps its own
GIGABYTE = 10**9


def response_seconds(home: HomeStore) -> float:
    return min(home.about.retain or RESPONSE_SECONDS, RESPONSE_SECONDS)


def prune(home: HomeStore) -> None:
    now = time.time()
    with home.database.transaction() as transaction:
        transaction.execute(RECENT.delete().where(RECENT.c.minute < minute_of(now - HOUR)))
        transaction.execute(RESPONSES.delete().where(RESPONSES.c.time < now - response_seconds(home)))
        if (transaction.execute(sa.select(sa.func.sum(RESPONSES.c.size))).scalar() or 0) > MAX_RESPONSE_BYTES:
            newer = sa.func.sum(RESPONSES.c.size).over(order_by=RESPONSES.c.time.desc())
            sizes = sa.select(RESPONSES.c.id, newer.label("newer")).subquery()
            too_old = sa.select(sizes.c.id).where(sizes.c.newer > MAX_RESPONSE_BYTES)
            transaction.execute(RESPONSES.delete().where(RESPONSES.c.id.in_(too_old)))


def is_full(home: HomeStore) -> bool:
    return not home.is_temporary and size_of(home.path) >= home.about.max_size * GIGABYTE


def size_of(folder: Path) -> int:
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):  # a part may have been merged meanwhile
                size += Path(parent, name).stat().st_size
    return size

"""Finding new tasks among the requests that belong to none."""

import sqlalchemy as sa

from smallfirst.gateway.home.database import HOUR, Transaction
from smallfirst.gateway.home.folder import MAX_TASKS, task_name
from smallfirst.gateway.home.life import Life
from smallfirst.gateway.home.patterns import Pattern, best_match
from smallfirst.gateway.home.rows import unpacked
from smallfirst.gateway.home.tables import INBOX
from smallfirst.gateway.recorder import Captured
from smallfirst.gateway.tasks import OTHER
from smallfirst.task.discovery import FREQUENT_CALLS, tasks_among

MAX_WAITING = 2000  # rows, of which the oldest are dropped
MAX_WAITING_BYTES = 64 * 2**20


class Discovery:
    """Such rows wait in the inbox, until enough of them are alike."""

    def __init__(self) -> None:
        self._read: dict[int, Captured] = {}

    def sort(self, transaction: Transaction) -> None:
        waiting = self._waiting(transaction)
        if waiting.keys() == self._read.keys():
            return
        lives = transaction.lives()
        left = {id: row for id, row in waiting.items() if not self._place(transaction, lives, id, row)}
        requests = [row.request for row in left.values()]
        for name, places in tasks_among(requests).items():
            if len(places) < FREQUENT_CALLS or len(lives) >= MAX_TASKS:
                continue
            life = Life(patterns=(Pattern.of([requests[place] for place in places]),))
            if any(life.patterns == known.patterns for known in lives.values()):
                continue
            stem = task_name(name) or "task"
            name = next(free for free in (stem, *(f"{stem}-{n}" for n in range(2, MAX_TASKS + 2))) if free not in lives)
            lives[name] = life
            transaction.create(name, life)
            transaction.note(name, "found", f"{len(places)} requests had the same instructions, tools and format.")
            waiting = {}  # so that its rows are placed next time
        self._read = {id: row for id, row in left.items() if id in waiting}

    def _waiting(self, transaction: Transaction) -> dict[int, Captured]:
        listed = (
            sa.select(INBOX.c.id, sa.func.length(INBOX.c.row)).where(INBOX.c.task == OTHER).order_by(INBOX.c.id.desc())
        )
        kept: list[int] = []
        size = 0
        for id, length in transaction.execute(listed).all():
            if len(kept) == MAX_WAITING or (size := size + length) > MAX_WAITING_BYTES:
                transaction.execute(INBOX.delete().where(INBOX.c.task == OTHER, INBOX.c.id <= id))
                break
            kept.append(id)
        new = sa.select(INBOX.c.id, INBOX.c.row).where(INBOX.c.id.in_(set(kept) - self._read.keys()))
        rows = self._read | {id: unpacked(row) for id, row in transaction.execute(new)}
        return {id: rows[id] for id in reversed(kept) if id in rows and rows[id].request.stored_input()}

    def _place(self, transaction: Transaction, lives: dict[str, Life], id: int, row: Captured) -> bool:
        """Its figures move with it."""
        if not (best := best_match(row.request, {name: life.patterns for name, life in lives.items()})):
            return False
        transaction.execute(INBOX.update().where(INBOX.c.id == id).values(task=best))
        figures = {"requests": 1.0, "large_calls": 1.0, "spent": row.cost or 0.0, "large_cost": row.large_cost or 0.0}
        hour = int(row.time // HOUR)
        moves = ((OTHER, -1), (best, 1))
        transaction.add({(task, hour, name): sign * value for task, sign in moves for name, value in figures.items()})
        return True

"""Finding new tasks among the requests that belong to none."""

from collections import defaultdict
from collections.abc import Mapping

import sqlalchemy as sa

from smallfirst.core.request import Request
from smallfirst.gateway.home.database import HOUR, Database, Transaction
from smallfirst.gateway.home.database_tables import INBOX
from smallfirst.gateway.home.home_store import MAX_TASKS, OTHER, task_name
from smallfirst.gateway.home.inbox_rows import unpacked
from smallfirst.gateway.home.known_task_matching import Pattern, best_match
from smallfirst.gateway.home.task_state import TaskState
from smallfirst.gateway.traffic_recorder import TrafficRow
from smallfirst.task.task_clustering import FREQUENT_CALLS, tasks_among

MAX_WAITING = 2000  # rows, of which the oldest are dropped
MAX_WAITING_BYTES = 64 * 2**20


class TaskDiscovery:
    """Such rows wait in the inbox, until enough of them are alike.

    Comparing them takes seconds, so that is done outside any transaction: SQLite lets only one process write.
    """

    def __init__(self) -> None:
        self._read: dict[int, TrafficRow] = {}

    def sort(self, database: Database) -> None:
        with database.transaction(writes=False) as transaction:
            states = transaction.states()
            kept, too_old = _newest(transaction)
            new = sa.select(INBOX.c.id, INBOX.c.row).where(INBOX.c.id.in_(set(kept) - self._read.keys()))
            packed = transaction.execute(new).all()
        if too_old is not None:
            with database.transaction() as transaction:
                transaction.execute(INBOX.delete().where(INBOX.c.task == OTHER, INBOX.c.id <= too_old))
        rows = self._read | {id: unpacked(row) for id, row in packed}
        waiting = {id: rows[id] for id in reversed(kept) if id in rows and rows[id].request.stored_input()}
        if waiting.keys() == self._read.keys():
            return
        patterns = {name: state.patterns for name, state in states.items()}
        placed = {id: task for id, row in waiting.items() if (task := best_match(row.request, patterns))}
        left = {id: row for id, row in waiting.items() if id not in placed}
        found = _new_tasks([row.request for row in left.values()], states)
        if placed or found:
            with database.transaction() as transaction:
                _move(transaction, placed, waiting)
                for name, (state, requests) in found.items():
                    transaction.create(name, state)
                    transaction.note(name, "found", f"{requests} requests had the same instructions, tools and format.")
        self._read = {} if found else left  # so that a new task's rows are placed next time


def _newest(transaction: Transaction) -> tuple[list[int], int | None]:
    """The ids of the rows that may wait, and the latest of those for which there is no room."""
    listed = sa.select(INBOX.c.id, sa.func.length(INBOX.c.row)).where(INBOX.c.task == OTHER).order_by(INBOX.c.id.desc())
    kept: list[int] = []
    size = 0
    for id, length in transaction.execute(listed).all():
        if len(kept) == MAX_WAITING or (size := size + length) > MAX_WAITING_BYTES:
            return kept, id
        kept.append(id)
    return kept, None


def _new_tasks(requests: list[Request], known: Mapping[str, TaskState]) -> dict[str, tuple[TaskState, int]]:
    """Each with the number of its requests."""
    states = dict(known)
    found = {}
    for name, places in tasks_among(requests).items():
        if len(places) < FREQUENT_CALLS or len(states) >= MAX_TASKS:
            continue
        state = TaskState(patterns=(Pattern.of([requests[place] for place in places]),))
        if any(state.patterns == other.patterns for other in states.values()):
            continue
        stem = task_name(name) or "task"
        name = next(free for free in (stem, *(f"{stem}-{n}" for n in range(2, MAX_TASKS + 2))) if free not in states)
        states[name] = state
        found[name] = state, len(places)
    return found


def _move(transaction: Transaction, tasks: Mapping[int, str], rows: Mapping[int, TrafficRow]) -> None:
    """A row's figures move with it."""
    entries = defaultdict[tuple[str, int, str], float](float)
    for id, task in tasks.items():
        row = rows[id]
        figures = {"requests": 1.0, "large_calls": 1.0, "errors": float(bool(row.large.error))}
        figures |= {"spent": row.cost or 0.0, "large_cost": row.large_cost or 0.0}
        for name, value in figures.items():
            entries[OTHER, int(row.time // HOUR), name] -= value
            entries[task, int(row.time // HOUR), name] += value
    for task in set(tasks.values()):
        ids = [id for id in tasks if tasks[id] == task]
        transaction.execute(INBOX.update().where(INBOX.c.id.in_(ids)).values(task=task))
    transaction.add(entries)

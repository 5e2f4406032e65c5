"""Finding new tasks among the requests that belong to none."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

import sqlalchemy as sa

from smallfirst.gateway.home.database import Transaction, minute_of
from smallfirst.gateway.home.database_tables import INBOX
from smallfirst.gateway.home.home_store import MAX_TASKS, OTHER, HomeStore, key_of_other, task_name
from smallfirst.gateway.home.inbox_rows import unpacked
from smallfirst.gateway.home.known_task_matching import Pattern, best_match, likeness, sketch_of
from smallfirst.gateway.home.task_retirement import Activity, retire
from smallfirst.gateway.home.task_state import TaskState
from smallfirst.gateway.ledger import BY, tokens_of
from smallfirst.gateway.traffic_recorder import TrafficRow
from smallfirst.task.task_clustering import FREQUENT_CALLS, tasks_among, tool_names, with_any_tools

MAX_WAITING = 2000  # rows, of which the oldest are dropped
MAX_WAITING_BYTES = 64 * 2**20
RARE_TOOLS = 5  # requests with the same ones, at most
LEAST_LIKENESS = 0.6
IS_UNSORTED = (INBOX.c.task == OTHER) | INBOX.c.task.startswith(f"{OTHER}:")


class TaskDiscovery:
    """Such rows wait in the inbox, until enough of them are alike.

    Comparing them takes seconds, so that is done outside any transaction: SQLite lets only one process write.
    """

    def __init__(self, home: HomeStore) -> None:
        self._home = home
        self._read: dict[int, tuple[str, TrafficRow]] = {}

    def sort(self) -> None:
        database = self._home.database
        with database.transaction(writes=False) as transaction:
            states = transaction.states()
            kept, too_old = _newest(transaction)
            new = sa.select(INBOX.c.id, INBOX.c.task, INBOX.c.row).where(INBOX.c.id.in_(set(kept) - self._read.keys()))
            packed = transaction.execute(new).all()
        if too_old is not None:
            with database.transaction() as transaction:
                transaction.execute(INBOX.delete().where(IS_UNSORTED, INBOX.c.id <= too_old))
        rows = self._read | {id: (other, unpacked(row)) for id, other, row in packed}
        waiting = {id: rows[id] for id in reversed(kept) if id in rows and rows[id][1].request.stored_input()}
        changed = {rows[id][0] for id in waiting.keys() - self._read.keys()}
        for other in sorted(changed):
            own = {id: row for id, (task, row) in waiting.items() if task == other}
            for id in self._sort_one_model(other, own, states):
                del waiting[id]
        self._read = waiting

    def _sort_one_model(self, other: str, rows: dict[int, TrafficRow], states: dict[str, TaskState]) -> list[int]:
        """Gives the rows that are to be forgotten: those of a new task are placed when they are read again."""
        key = key_of_other(other)
        patterns = {name: state.patterns for name, state in states.items() if state.model == key}
        placed = {id: task for id, row in rows.items() if (task := best_match(row.request, patterns))}
        found = list(_new_tasks([row for id, row in rows.items() if id not in placed], key, states))
        if not placed and not found:
            return []
        made = False
        with self._home.database.transaction() as transaction:
            _move(transaction, other, placed, rows)
            for stem, state, requests in found:
                if len(states) >= MAX_TASKS:
                    if not (spare := Activity(transaction, states).spare(state.found)):
                        continue
                    retire(self._home, transaction, spare[0])
                    del states[spare[0]]
                name = next(free for free in (stem, *(f"{stem}-{n}" for n in range(2, 99))) if free not in states)
                state.ancestor = state.supersedes = _ancestor(state, states)
                transaction.create(name, state)
                states[name], made = state, True
                heritage = f" Its student will also train on the rows of {state.ancestor}." * bool(state.ancestor)
                transaction.note(
                    name, "found", f"{requests} requests had the same instructions, tools and format.{heritage}"
                )
        return list(rows if made else placed)


def _newest(transaction: Transaction) -> tuple[list[int], int | None]:
    """The ids of the rows that may wait, and the latest of those for which there is no room."""
    listed = sa.select(INBOX.c.id, sa.func.length(INBOX.c.row)).where(IS_UNSORTED).order_by(INBOX.c.id.desc())
    kept: list[int] = []
    size = 0
    for id, length in transaction.execute(listed).all():
        if len(kept) == MAX_WAITING or (size := size + length) > MAX_WAITING_BYTES:
            return kept, id
        kept.append(id)
    return kept, None


def _new_tasks(
    rows: Sequence[TrafficRow], key: str | None, known: Mapping[str, TaskState]
) -> Iterator[tuple[str, TaskState, int]]:
    """Each with its name and the number of its requests."""
    tool_sets = Counter(tuple(tool_names(row.request)) for row in rows)
    requests = [
        with_any_tools(row.request) if tool_sets[tuple(tool_names(row.request))] <= RARE_TOOLS else row.request
        for row in rows
    ]
    seen = [state.patterns for state in known.values() if state.model == key]
    for name, places in tasks_among(requests).items():
        if len(places) >= FREQUENT_CALLS and (patterns := (Pattern.of([requests[at] for at in places]),)) not in seen:
            seen.append(patterns)
            began = rows[places[-FREQUENT_CALLS]].time
            state = TaskState(patterns=patterns, model=key, found=began, sketch=sketch_of(requests[places[0]]))
            yield task_name(name) or "task", state, len(places)


def _ancestor(heir: TaskState, known: Mapping[str, TaskState]) -> str | None:
    """The task of the same model whose instructions are most like its own, among those that have taught a student."""
    alike = {
        name: (likeness(heir.sketch, state.sketch), state.latest)
        for name, state in known.items()
        if state.model == heir.model and state.serving and state.rows
    }
    best = max(alike, key=alike.__getitem__, default=None)
    return best if best and alike[best][0] >= LEAST_LIKENESS else None


def _move(transaction: Transaction, other: str, tasks: Mapping[int, str], rows: Mapping[int, TrafficRow]) -> None:
    """A row's figures move with it."""
    entries = defaultdict[tuple[str, int, str], float](float)
    for id, task in tasks.items():
        row = rows[id]
        figures = {"requests": 1.0, "large_calls": float(not row.cached), "errors": float(bool(row.large.error))}
        figures |= {} if row.cached else tokens_of(row.large)
        figures |= {"spent": row.cost or 0.0, "large_cost": row.large_cost or 0.0}
        if not row.large.error:
            figures[BY + ("cache" if row.cached else "no-cascade")] = 1.0
        for name, value in figures.items():
            entries[other, minute_of(row.time), name] -= value
            entries[task, minute_of(row.time), name] += value
    for task in set(tasks.values()):
        ids = [id for id in tasks if tasks[id] == task]
        transaction.execute(INBOX.update().where(INBOX.c.id.in_(ids)).values(task=task))
    transaction.add(entries)

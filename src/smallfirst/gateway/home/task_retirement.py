"""Tasks that get no more traffic: telling that, and removing them."""

import shutil
import time
from collections.abc import Mapping

import sqlalchemy as sa

from smallfirst.gateway.home.database import Transaction
from smallfirst.gateway.home.database_tables import DISAGREEMENTS, EVENTS, INBOX, LEDGER, TASKS
from smallfirst.gateway.home.home_store import HomeStore
from smallfirst.gateway.home.task_state import TaskState

IDLE_SECONDS = 86_400
SUPERSEDED_AFTER = 200  # requests with an edited prompt, and none with the old one
ENDINGS = ("removed", "retired")


class Activity:
    """When each task last had a request."""

    def __init__(self, transaction: Transaction, states: Mapping[str, TaskState]) -> None:
        self._states = states
        summed = sa.select(LEDGER.c.task, LEDGER.c.figure, sa.func.sum(LEDGER.c.value))
        rows = summed.where(LEDGER.c.figure.in_(["latest", "requests"])).group_by(LEDGER.c.task, LEDGER.c.figure)
        sums = {(task, figure): float(value) for task, figure, value in transaction.execute(rows)}
        self._requests = {name: sums.get((name, "requests"), 0.0) for name in states}
        self._latest = {name: sums.get((name, "latest"), 0.0) for name in states}

    @property
    def undated(self) -> list[str]:
        return [task for task in self._states if not self._seen(task)]

    def _seen(self, task: str) -> float:
        return max(self._latest[task], self._states[task].found)

    def is_idle(self, task: str) -> bool:
        if 0 < self._seen(task) < time.time() - IDLE_SECONDS:
            return True
        heirs = (name for name, state in self._states.items() if state.supersedes == task)
        return any(self._requests_since(heir, self._latest[task]) >= SUPERSEDED_AFTER for heir in heirs)

    def _requests_since(self, task: str, moment: float) -> float:
        """At its mean rate."""
        latest, found = self._latest[task], self._states[task].found
        return self._requests[task] * min((latest - moment) / max(latest - found, 1e-3), 1)

    def spare(self, silent_since: float = 0.0) -> list[str]:
        """Those that may make room, the longest silent first: idle ones, and any that have nothing to lose."""
        names = (
            name
            for name, state in self._states.items()
            if not (state.promoted or state.paused or state.training)
            and (self.is_idle(name) or (not state.serving and self._seen(name) < silent_since))
        )
        return sorted(names, key=self._seen)


def endings(transaction: Transaction) -> dict[str, float]:
    """When each task was last removed. It may have been found again since."""
    latest = sa.select(EVENTS.c.task, sa.func.max(EVENTS.c.time)).where(EVENTS.c.kind.in_(ENDINGS))
    return dict(transaction.execute(latest.group_by(EVENTS.c.task)).all())


def delete_task(transaction: Transaction, task: str, kind: str, reason: str) -> None:
    """Its figures stay in the ledger, since they were part of the bill."""
    transaction.execute(TASKS.delete().where(TASKS.c.name == task))
    for table in (INBOX, DISAGREEMENTS):
        transaction.execute(table.delete().where(table.c.task == task))
    transaction.note(task, kind, reason)


def retire(home: HomeStore, transaction: Transaction, task: str) -> None:
    """Nobody asked for that, so its files are kept, unless --retain could not reach them there."""
    folder = home.folder(task)
    kept = home.path / "retired" / f"{task}-{int(time.time())}"
    is_kept = folder.exists() and home.about.retain is None
    where = f" Its files are in retired/{kept.name}." * is_kept
    delete_task(transaction, task, "retired", f"The home was full, and this task had been silent the longest.{where}")
    if is_kept:
        kept.parent.mkdir(0o700, exist_ok=True)
        shutil.move(folder, kept)
    shutil.rmtree(folder, ignore_errors=True)

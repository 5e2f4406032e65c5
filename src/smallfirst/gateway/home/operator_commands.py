"""What an operator can do to a task. Every replica follows within a second or two."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager

import sqlalchemy as sa

from smallfirst.cascade.cascade_file import identity
from smallfirst.cascade.fitted_cascade import FittedCascade
from smallfirst.core.errors import SmallfirstError, unknown
from smallfirst.gateway.home.database import Transaction
from smallfirst.gateway.home.database_tables import EVENTS
from smallfirst.gateway.home.home_store import MAX_TASKS, HomeStore, task_name
from smallfirst.gateway.home.task_retirement import delete_task
from smallfirst.gateway.home.task_state import TaskState
from smallfirst.models.engine_registry import public_name
from smallfirst.models.person import is_person


def promote(home: HomeStore, task: str, fitted: FittedCascade, unless_known: bool = False, rows: int = 0) -> None:
    """With `unless_known`, a cascade that the task has had before is left as it is: it may have fallen back.

    No cheaper one is tried before the home has twice as many `rows`.
    """
    if not (name := task_name(task)):
        raise SmallfirstError(f"{task!r} cannot name a task. Use up to 64 letters, digits, dots, _ and -.")
    key = _servable_model(home, fitted)
    with home.database.transaction(writes=False) as transaction:
        known = transaction.states()
        had_it = sa.select(EVENTS.c.id).where(EVENTS.c.task == name, EVENTS.c.cascade == identity(fitted))
        if unless_known and transaction.execute(had_it).first():
            return
    if name not in known and len(known) >= MAX_TASKS:
        raise SmallfirstError(f"A home holds {MAX_TASKS} tasks, and this one is full. Make room with `gateway remove`.")
    if name in known and known[name].model != key:
        model = home.about.last_model(known[name].model).name
        raise SmallfirstError(f"The cascade's promise is about {fitted.task.model}, and {name} is a task of {model}.")
    serving = home.keep(name, fitted, by_operator=True)
    with home.database.transaction() as transaction:
        transaction.create(name, TaskState(model=key, found=time.time(), tried_rows=rows))
        with transaction.changing(name) as state:
            if state.serving != serving:
                state.promote(serving)
        transaction.note(name, "promoted", "The operator promoted this cascade.", serving.cascade)


def roll_back(home: HomeStore, task: str) -> None:
    with changing(home, task) as (transaction, name, state):
        if not state.cascades:
            raise SmallfirstError(f"{name} has no cascade to roll back, and none to return to.")
        state.roll_back()
        to = "the cascade before" if state.serving else "the last model alone"
        transaction.note(
            name, "rolled-back", f"The operator went back to {to}.", state.serving.cascade if state.serving else None
        )


def pause(home: HomeStore, task: str) -> None:
    with changing(home, task) as (transaction, name, state):
        state.paused = True
        transaction.note(name, "paused", "The operator paused it. The last model answers, and nothing is recorded.")


def resume(home: HomeStore, task: str) -> None:
    with changing(home, task) as (transaction, name, state):
        state.wake()
        transaction.note(name, "resumed", "The operator resumed it.")


def remove(home: HomeStore, task: str) -> None:
    with changing(home, task) as (transaction, name, _):
        delete_task(transaction, name, "removed", "The operator removed it, with its recording and cascades.")
    shutil.rmtree(home.folder(name), ignore_errors=True)
    home.database.erase_deleted()


@contextmanager
def changing(home: HomeStore, task: str) -> Iterator[tuple[Transaction, str, TaskState]]:
    with home.database.transaction() as transaction:
        if (name := task_name(task) or task) not in (known := transaction.stored_states()):
            raise unknown("task", task, known) if known else SmallfirstError(f"{home.path} has no tasks yet.")
        with transaction.changing(name) as state:
            yield transaction, name, state


def _servable_model(home: HomeStore, fitted: FittedCascade) -> str | None:
    """The key of its last model."""
    large = fitted.summary.large_stage
    names = [public_name(large.model), *([large.signature.model] if large.signature else [])]
    model = next(filter(None, map(home.about.model_called, names)), None)
    if any(is_person(stage.signature) for stage in fitted.stages):
        raise SmallfirstError("No request can wait for a person. Use `run`, which leaves such rows to be answered.")
    if not model:
        last = home.about.models[-1].name
        raise SmallfirstError(f"The cascade's promise is about {large.model}, and this home's last model is {last}.")
    if fitted.summary.expected.cost_unit == "seconds" != home.about.unit:
        raise SmallfirstError(
            "The cascade's costs are seconds, and this home's are money. Record it with prices, and fit again."
        )
    return home.about.key_of(model.name)

"""While the home cannot be reached, a replica watches each promise on its own audits."""

import time
from collections.abc import Sequence

from smallfirst.core.progress import log
from smallfirst.gateway.home.database import Database
from smallfirst.gateway.home.outbox import Audit
from smallfirst.gateway.home.promise_monitor import shortfall
from smallfirst.gateway.home.task_state import TaskState
from smallfirst.gateway.loaded_tasks import LoadedTasks


class LocalWatch:
    """It goes on from the evidence that the home last had."""

    def __init__(self, tasks: LoadedTasks) -> None:
        self._tasks = tasks
        self.fallen: dict[str, tuple[str | None, str]] = {}  # by task: the cascade, and why

    def watch(self, audits: Sequence[Audit]) -> None:
        states: dict[str, TaskState] = {}
        for task, cascade, agreement in audits:
            if task not in states and (known := self._tasks.state_of(task)):
                states[task] = known.model_copy()
            state = states.get(task)
            if state and cascade and state.cascade == cascade and state.audited(agreement, None, None):
                reason = f"{shortfall(state)} A replica saw that while the home could not be reached."
                self.fallen = self.fallen | {task: (cascade, reason)}
                state.fall_back(time.time())
                log.warning(f"{task}, fallen-back: {reason}")
        for task, state in states.items():
            self._tasks.follow(task, state)

    def report(self, database: Database) -> None:
        """Before the replica follows the home again, which would switch the cascade back on."""
        if not self.fallen:
            return
        with database.transaction() as transaction:
            for task in self.fallen.keys() & transaction.stored_states().keys():
                cascade, reason = self.fallen[task]
                with transaction.changing(task) as state:
                    if state.serving and state.serving.cascade == cascade:
                        state.fall_back(time.time())
                        transaction.note(task, "fallen-back", reason, cascade)
        self.fallen = {}

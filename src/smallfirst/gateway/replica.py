"""A gateway's side of its home: one thread that writes its figures, follows its tasks, and sees to a controller."""

import asyncio
import logging
import queue
import threading
from concurrent.futures import Future
from contextlib import suppress

import sqlalchemy as sa

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.messages import Json
from smallfirst.core.progress import log
from smallfirst.gateway.home.controller_process import ControllerProcess, ControllerThread
from smallfirst.gateway.home.database_tables import EVENTS, INBOX
from smallfirst.gateway.home.home_store import HomeStore
from smallfirst.gateway.home.outbox import Audit
from smallfirst.gateway.home.task_state import TaskState
from smallfirst.gateway.loaded_tasks import LoadedTasks
from smallfirst.gateway.local_watch import LocalWatch
from smallfirst.gateway.status.home_status import overview
from smallfirst.gateway.status.process_status import counts_of, merged

PAUSE = 0.5
STATUS_SECONDS = 2  # after which older figures are given
MAX_INBOX_BYTES = 256 * 2**20  # of a home that lies in memory
STOP_SECONDS = 20
ALARMS = ("fallen-back", "not-loaded", "switched-off")


class Replica:
    def __init__(self, home: HomeStore, tasks: LoadedTasks, controller: ControllerProcess | ControllerThread) -> None:
        self.home = home
        self.tasks = tasks
        self._outbox = tasks.outbox
        self._controller = controller
        self._watch = LocalWatch(tasks)
        self._followed: dict[str, str] = {}
        self._logged: int | None = None  # the latest event
        self._error: str | None = None
        self._asking = queue.Queue[Future[None] | None]()  # for fresh figures; None is to stop
        self._follow()
        self._overview = overview(home)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    async def status(self) -> Json:
        """The home's figures, as fresh as its database allows, with those that only this process has."""
        fresh = Future[None]()
        own = counts_of(self.tasks.all, self.tasks.meters)
        self._asking.put(fresh)
        await asyncio.wait([asyncio.wrap_future(fresh)], timeout=STATUS_SECONDS)
        error = self._error or (None if fresh.done() else "The home's database is slow to answer.")
        database = {"error": error, "unwritten": self._outbox.unwritten}
        return merged(self._overview, own, database, {task: why for task, (_, why) in self._watch.fallen.items()})

    def close(self) -> None:
        self._asking.put(None)
        self._thread.join(STOP_SECONDS)
        if any((unwritten := self._outbox.unwritten).values()):
            log.warning(
                f"The figures of {unwritten['requests']:,} requests, and {unwritten['rows']:,} rows, were not recorded."
            )
        self._controller.close()

    def _run(self) -> None:
        stopping = False
        while not stopping:
            asked = []
            with suppress(queue.Empty):
                asked.append(self._asking.get(timeout=PAUSE))
                asked += [self._asking.get_nowait() for _ in range(self._asking.qsize())]
            stopping = None in asked
            self._step(stopping, figures=any(asked))
            for fresh in filter(None, asked):
                fresh.set_result(None)

    def _step(self, stopping: bool, figures: bool) -> None:
        audits = self._outbox.take_audits()
        try:
            self._watch.report(self.home.database)
            self._outbox.send(self.home.database)
            if not stopping:
                self._follow()
                self._controller.ensure_running()
            self._overview = overview(self.home) if figures else self._overview
        except Exception as error:
            reason = (
                str(error) if isinstance(error, SmallfirstError) else f"The home failed with {type(error).__name__}."
            )
            if not self._error:
                log.warning(f"{reason} This replica keeps its cascades, watches them itself, and holds its figures.")
            self._error = reason
            self._watch_alone(audits)
        else:
            if self._error:
                log.info("The home can be reached again, and has this replica's figures.")
            self._error = None

    def _watch_alone(self, audits: list[Audit]) -> None:
        self._followed = dict.fromkeys(self._followed, "")  # so that the home's states replace this replica's own
        try:
            self._watch.watch(audits)
        except Exception as error:
            log.warning(f"Falling back without the home failed with {type(error).__name__}.")

    def _follow(self) -> None:
        with self.home.database.transaction(writes=False) as transaction:
            states = transaction.stored_states()
            if self.home.is_temporary:
                waiting = transaction.execute(sa.select(sa.func.total(sa.func.length(INBOX.c.row)))).scalar_one()
                self._outbox.is_backed_up = waiting > MAX_INBOX_BYTES
            if self._logged is None:
                self._logged = transaction.execute(sa.select(sa.func.max(EVENTS.c.id))).scalar() or 0
            events = transaction.execute(EVENTS.select().where(EVENTS.c.id > self._logged).order_by(EVENTS.c.id)).all()
        for task in self._followed.keys() - states.keys():
            self.tasks.forget(task)
            del self._followed[task]
        for task, stored in states.items():
            if self._followed.get(task) != stored:
                self._follow_task(task, TaskState.model_validate_json(stored))
                self._followed[task] = stored
        for event in events:
            self._logged = event.id
            log.log(
                logging.WARNING if event.kind in ALARMS else logging.INFO, f"{event.task}, {event.kind}: {event.reason}"
            )

    def _follow_task(self, task: str, state: TaskState) -> None:
        try:
            self.tasks.follow(task, state)
        except Exception as error:
            if not state.serving:
                raise
            reason = str(error) if isinstance(error, SmallfirstError) else f"It raised {type(error).__name__}."
            with self.home.database.transaction() as transaction, transaction.changing(task) as latest:
                if latest.serving == state.serving:
                    latest.roll_back()
                    transaction.note(
                        task, "not-loaded", f"A replica cannot load the cascade, so it is withdrawn. {reason}"
                    )

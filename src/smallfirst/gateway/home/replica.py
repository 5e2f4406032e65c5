"""A gateway's side of its home: one thread that writes its figures, follows its tasks, and sees to a keeper."""

import asyncio
import logging
import os
import queue
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress

import sqlalchemy as sa
from filelock import FileLock, Timeout

from smallfirst.core.cores import cores
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.messages import Json
from smallfirst.core.progress import log
from smallfirst.gateway.home import keeper
from smallfirst.gateway.home.folder import Home
from smallfirst.gateway.home.following import HomeTasks
from smallfirst.gateway.home.life import Life
from smallfirst.gateway.home.outbox import Outbox
from smallfirst.gateway.home.overview import overview
from smallfirst.gateway.home.page import page_of
from smallfirst.gateway.home.tables import EVENTS

PAUSE = 0.5
STATUS_SECONDS = 2  # after which older figures are given
KEEPER_SECONDS = 3  # between two starts
STOP_SECONDS = 20
ALARMS = ("fallen-back", "not-loaded", "switched-off")


class Replica:
    def __init__(self, home: Home, tasks: HomeTasks, outbox: Outbox, orders: keeper.Orders) -> None:
        self.home = home
        self.tasks = tasks
        self._outbox = outbox
        self._orders = orders
        self._followed: dict[str, str] = {}
        self._logged: int | None = None  # the latest event
        self._error: str | None = None
        self._keeper: subprocess.Popen[str] | None = None
        self._next_start = 0.0
        self._asking = queue.Queue[Future[None] | None]()  # for fresh figures; None is to stop
        self._follow()
        self._overview = overview(home)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    async def status(self) -> Json:
        fresh = Future[None]()
        self._asking.put(fresh)
        await asyncio.wait([asyncio.wrap_future(fresh)], timeout=STATUS_SECONDS)
        error = self._error or (None if fresh.done() else "The home's database is slow to answer.")
        return self._overview | {"database": {"error": error, "unwritten": self._outbox.unwritten}}

    async def page(self) -> str:
        return page_of(await self.status())

    def close(self) -> None:
        self._asking.put(None)
        self._thread.join(STOP_SECONDS)
        if any((unwritten := self._outbox.unwritten).values()):
            log.warning(
                f"The figures of {unwritten['requests']:,} requests, and {unwritten['rows']:,} rows, were not recorded."
            )
        if self._keeper:
            with suppress(subprocess.TimeoutExpired, OSError):
                self._keeper.communicate(timeout=STOP_SECONDS)
            self._keeper.kill()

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
        try:
            self._outbox.send(self.home.database)
            if not stopping:
                self._follow()
                self._see_to_a_keeper()
            self._overview = overview(self.home) if figures else self._overview
        except Exception as error:
            reason = (
                str(error) if isinstance(error, SmallfirstError) else f"The home failed with {type(error).__name__}."
            )
            if not self._error:
                log.warning(f"{reason} This replica keeps its cascades, and holds its figures until that is mended.")
            self._error = reason
        else:
            if self._error:
                log.info("The home can be reached again, and has this replica's figures.")
            self._error = None

    def _follow(self) -> None:
        with self.home.database.transaction(writes=False) as transaction:
            lives = transaction.stored_lives()
            if self._logged is None:
                self._logged = transaction.execute(sa.select(sa.func.max(EVENTS.c.id))).scalar() or 0
            events = transaction.execute(EVENTS.select().where(EVENTS.c.id > self._logged).order_by(EVENTS.c.id)).all()
        for task, stored in lives.items():
            if self._followed.get(task) != stored:
                self._follow_task(task, Life.model_validate_json(stored))
                self._followed[task] = stored
        for event in events:
            self._logged = event.id
            log.log(
                logging.WARNING if event.kind in ALARMS else logging.INFO, f"{event.task}, {event.kind}: {event.reason}"
            )

    def _follow_task(self, task: str, life: Life) -> None:
        try:
            self.tasks.follow(task, life)
        except Exception as error:
            if not life.serving:
                raise
            reason = str(error) if isinstance(error, SmallfirstError) else f"It raised {type(error).__name__}."
            with self.home.database.transaction() as transaction, transaction.changing(task) as latest:
                if latest.serving == life.serving:
                    latest.roll_back()
                    transaction.note(
                        task, "not-loaded", f"A replica cannot load the cascade, so it is withdrawn. {reason}"
                    )

    def _see_to_a_keeper(self) -> None:
        if (self._keeper and self._keeper.poll() is None) or time.monotonic() < self._next_start:
            return
        with suppress(Timeout):
            with FileLock(self.home.path / keeper.LOCK, timeout=0, mode=0o600):
                self._next_start = time.monotonic() + KEEPER_SECONDS
            # It leaves the requests a core. In a group of its own, Ctrl-C reaches only the replica, which ends it.
            self._keeper = subprocess.Popen(
                [sys.executable, "-P", "-m", keeper.__name__],
                stdin=subprocess.PIPE,
                text=True,
                env=os.environ | {"OMP_NUM_THREADS": str(max(cores() - 1, 1)), "HF_HUB_DISABLE_PROGRESS_BARS": "1"},
                process_group=0,
            )
            print(self._orders.model_dump_json(), file=self._keeper.stdin, flush=True)

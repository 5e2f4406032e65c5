"""The one process of a home that writes its recordings, watches its promises and trains.

Whichever replica finds its lock free starts it, and it ends with that replica. No request depends on it. A temporary
home, which trains nothing, has it in a thread.
"""

import shutil
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx2
import sqlalchemy as sa

from smallfirst.core.errors import SmallfirstError, first_line
from smallfirst.core.files import Stored
from smallfirst.core.output import Output
from smallfirst.core.prices import Prices
from smallfirst.core.spending import Spending
from smallfirst.gateway.home import housekeeping
from smallfirst.gateway.home.auto_training import make_attempt, trial_means
from smallfirst.gateway.home.budgeted_judging import BudgetedJudging
from smallfirst.gateway.home.daily_budget import DailyBudget
from smallfirst.gateway.home.database import HOUR, DatabaseUnavailable, Transaction, minute_of
from smallfirst.gateway.home.database_tables import DISAGREEMENTS, EVENTS, INBOX, RESPONSES
from smallfirst.gateway.home.home_store import MAX_TASKS, HomeStore
from smallfirst.gateway.home.inbox_rows import unpacked
from smallfirst.gateway.home.promise_monitor import audits_in_words, watch
from smallfirst.gateway.home.task_discovery import IS_UNSORTED, TaskDiscovery
from smallfirst.gateway.home.task_recordings import GivenRecording, TaskRecordings
from smallfirst.gateway.home.task_retirement import Activity, endings
from smallfirst.gateway.home.task_state import AutoConfig, FitAttempt, FitOutcome, TaskState
from smallfirst.gateway.ledger import paid_to_judge
from smallfirst.gateway.traffic_recorder import TrafficRow
from smallfirst.jobs.plan.task_search import WORTH_A_TRIAL
from smallfirst.jobs.record.quality_scoring import MetricContext
from smallfirst.models.engine import Hardware
from smallfirst.models.model_config import Config

PAUSE = 0.5
BATCH = 2000  # rows
BATCH_BYTES = 64 * 2**20
FOLLOWING = 3  # seconds in which a replica may still serve a task that was removed
PRUNING_SECONDS = 10
AFTER_A_CRASH = 10  # seconds before an attempt that was cut short is made again
OUTCOMES = {
    "switched": "",
    "kept": "The cascade that serves stays.",
    "fallen-back": "The last model answers.",
    "too-few-rows": "It is tried again with twice the rows.",
    "does-not-pay": "It is tried again in a week.",
    "over-budget": "--max-spend did not reach, so it is tried again in a day.",
    "outdated": "The task changed meanwhile, so that no longer counts.",
}


class ControllerConfig(Stored):
    """They come on the standard input, since they may hold secrets."""

    config: Config
    device: str | None
    student: str
    webhook: str | None


class Controller:
    def __init__(
        self,
        home: HomeStore,
        orders: ControllerConfig,
        stack: ExitStack,
        warn: Callable[[str], None],
        recordings: Mapping[str, GivenRecording],
    ) -> None:
        self._warn = warn
        self.home = home
        self.orders = orders
        means = MetricContext(device=orders.device, config=orders.config)
        self._recordings = TaskRecordings(home, means, stack, self._judged, recordings)
        self._budget = DailyBudget(home)
        self._judging = BudgetedJudging(home, means, self._budget)
        self._discovery = TaskDiscovery(home)
        self._trainer = ThreadPoolExecutor(1)
        self._caller = ThreadPoolExecutor(1)
        self._training: tuple[str, FitAttempt, Future[FitOutcome]] | None = None
        self._began = time.time()
        self._next_deletion = self._next_pruning = 0.0
        self._is_full = False
        self._said: set[str] = set()
        with home.database.transaction() as transaction:
            undated = Activity(transaction, transaction.states()).undated
            transaction.mark({(task, "latest"): time.time() for task in undated})  # so that they can fall idle
            self._told = transaction.execute(sa.select(sa.func.max(EVENTS.c.id))).scalar() or 0

    def run(self, stopping: threading.Event) -> None:
        """What a lasting home's inbox still holds at the end is left for the next controller."""
        last = False
        while not last:
            last = stopping.wait(PAUSE)
            while self.step() and (self.home.is_temporary or not stopping.is_set()):
                pass

    def step(self) -> bool:
        """Whether more rows are waiting. One part's trouble does not hold up the others."""
        behind = False
        parts = (self._discover, self._take_rows, self._budget.write, self._tend, self._delete_old, self._tell)
        for part in (self._prune, *parts):
            try:
                behind |= bool(part())
            except DatabaseUnavailable:  # which the replicas report
                return False
            except Exception as error:
                self._say_once(f"The home's leader failed with {type(error).__name__} in {part.__name__}.")
        return behind

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._warn(message)

    def _prune(self) -> None:
        if time.time() >= self._next_pruning:
            self._next_pruning = time.time() + PRUNING_SECONDS
            self._is_full = housekeeping.is_full(self.home)
            housekeeping.prune(self.home)

    def _discover(self) -> None:
        if not self.home.is_temporary:
            self._discovery.sort()

    def _judged(self, task: str, output: Output, prices: Prices | None) -> None:
        self._budget.add(task, paid_to_judge(output, prices, self.home.about.unit))

    def _take_rows(self) -> bool:
        by_task = defaultdict[str, dict[int, TrafficRow]](dict)
        with self.home.database.transaction(writes=False) as transaction:
            states = transaction.states()
            ids, behind = _next_rows(transaction, with_other=self.home.is_temporary)
            for id, task, row in transaction.execute(
                sa.select(INBOX.c.id, INBOX.c.task, INBOX.c.row).where(INBOX.c.id.in_(ids)).order_by(INBOX.c.id)
            ):
                by_task[task][id] = unpacked(row)
        for task in self._recordings.close_all_but(states):  # which may have been written to while it was removed
            shutil.rmtree(self.home.folder(task), ignore_errors=True)
        for task, by_id in by_task.items():
            rows = list(by_id.values())
            known = states.get(task) or self._named_task(task, rows[-1])
            lost = 0
            if known:
                rows = self._with_verdicts(task, known, [self._recordings.whole(row, known.model) for row in rows])
                lost = self._record(task, [row for row in rows if row.request.stored_input()], known.model)
            with self.home.database.transaction() as transaction:
                transaction.execute(INBOX.delete().where(INBOX.c.id.in_(by_id)))
                if not known:
                    continue
                with transaction.changing(task) as state:
                    watch(transaction, task, state, rows, self.home.about.goal_of(task))
                    state.has_only(max(state.rows - lost, 0))
                transaction.add({(task, minute_of(time.time()), "unrecorded"): lost} if lost else {})
                transaction.mark({(task, "full"): time.time()} if self._is_full else {})
        return behind

    def _named_task(self, task: str, row: TrafficRow) -> TaskState | None:
        """None where there is no room, or the row is a straggler of a task that was removed."""
        state = TaskState(model=self.home.about.key_of(next(reversed(row.outputs))), found=row.time)
        with self.home.database.transaction() as transaction:
            if row.time < endings(transaction).get(task, -FOLLOWING) + FOLLOWING:
                return None
            if len(transaction.stored_states()) >= MAX_TASKS:
                return None
            transaction.create(task, state)
            transaction.note(task, "found", "A request named it in x-smallfirst-task.")
        return state

    def _with_verdicts(self, task: str, state: TaskState, rows: list[TrafficRow]) -> list[TrafficRow]:
        try:
            return self._judging.judged(task, state, rows)
        except SmallfirstError as error:
            self._say_once(f"The audits of {task} are not judged. {first_line(error)}")
            return rows

    def _record(self, task: str, rows: list[TrafficRow], key: str | None) -> int:
        """How many were lost. The promise is still watched on those."""
        if self._is_full:
            self._say_once(f"The home has reached --max-size {self.home.about.max_size:g}, and records nothing more.")
            return len(rows)
        try:
            self._recordings.add(task, rows, key)
        except Exception as error:
            reason = first_line(error) if isinstance(error, OSError | SmallfirstError) else type(error).__name__
            self._say_once(
                f"Cannot write the recording of {task} ({reason}). Its rows are dropped until that is mended."
            )
            return len(rows)
        return 0

    def _tend(self) -> None:
        if self._training and self._training[2].done():
            self._end_attempt(*self._training)
            self._training = None
        with self.home.database.transaction(writes=False) as transaction:
            states = transaction.states()
        for task, state in sorted(states.items(), key=lambda pair: pair[1].attempts):
            goal = self.home.about.goal_of(task)
            if (
                0 < state.resting_until < time.time()
                or _promises_too_little(state, goal)
                or self._may_train(state, goal)
            ):
                self._tend_to(task, goal)

    def _may_train(self, state: TaskState, goal: AutoConfig) -> bool:
        rested = not state.training or time.time() > self._began + AFTER_A_CRASH
        return not self._training and state.is_due(goal) and rested

    def _tend_to(self, task: str, goal: AutoConfig) -> None:
        attempt = None
        with self.home.database.transaction() as transaction, transaction.changing(task) as state:
            if _promises_too_little(state, goal):
                state.switch(None)
                state.tried_rows = 0
                transaction.note(task, "switched-off", f"Its cascade promises less than --keep {goal.keep:g}.")
            elif 0 < state.resting_until < time.time():
                paused = state.paused
                state.wake()
                state.paused = paused
                transaction.note(task, "resumed", "Its rest is over, so it is tried again.")
            elif self._may_train(state, goal):
                attempt = state.begin_attempt(goal)
        if attempt:
            self._training = task, attempt, self._trainer.submit(self._attempt, task, attempt)

    def _attempt(self, task: str, attempt: FitAttempt) -> FitOutcome:
        means = None
        if self.home.about.goal.max_spend and attempt.to_beat > WORTH_A_TRIAL:
            left = max(self._budget.left("trial_cost"), sys.float_info.min)
            spending = Spending(left, on_spend=lambda cost: self._budget.add(task, {"trial_cost": cost}))
            means = trial_means(self.home, task, attempt, self.orders.config, spending, Hardware(self.orders.device))
        return make_attempt(self.home, task, attempt, self.orders.student, means)

    def _end_attempt(self, task: str, attempt: FitAttempt, future: Future[FitOutcome]) -> None:
        error = future.exception()
        found = (
            FitOutcome(crashed=True, detail=f"Training failed with {type(error).__name__}.")
            if error
            else future.result()
        )
        with self.home.database.transaction(writes=False) as transaction:
            if task not in transaction.stored_states():
                shutil.rmtree(self.home.folder(task), ignore_errors=True)
                return
        with self.home.database.transaction() as transaction, transaction.changing(task) as state:
            audited = audits_in_words(state)
            outcome = state.end_attempt(attempt, found, self.home.about.goal_of(task), time.time())
            cascade = found.serving.cascade if found.serving and outcome == "switched" else None
            said = [found.detail, OUTCOMES[outcome], audited * (outcome == "fallen-back")]
            transaction.note(task, outcome, " ".join(filter(None, said)), cascade)
        if found.serving and not cascade and found.serving.cascade not in state.cascades:
            shutil.rmtree(self.home.cascade(task, found.serving.cascade), ignore_errors=True)

    def _delete_old(self) -> None:
        """Not during an attempt, which is reading its recording."""
        retain = self.home.about.retain
        if retain is None or time.time() < self._next_deletion or self._training:
            return
        self._next_deletion = time.time() + min(retain / 10, HOUR)
        limit = time.time() - retain
        with self.home.database.transaction() as transaction:
            for table in (INBOX, DISAGREEMENTS, RESPONSES):
                transaction.execute(table.delete().where(table.c.time < limit))
            keys = {task: state.model for task, state in transaction.states().items()}
        self.home.database.erase_deleted()
        shutil.rmtree(self.home.path / "retired", ignore_errors=True)
        for task, key in keys.items():
            left = self._recordings.delete_before(task, limit, key)
            with self.home.database.transaction() as transaction, transaction.changing(task) as state:
                state.has_only(left)

    def _tell(self) -> None:
        with self.home.database.transaction(writes=False) as transaction:
            events = (
                transaction.execute(EVENTS.select().where(EVENTS.c.id > self._told).order_by(EVENTS.c.id))
                .mappings()
                .all()
            )
        for event in events if self.orders.webhook else ():
            self._told = event["id"]
            self._caller.submit(self._post, {**event, "text": f"smallfirst, {event['task']}: {event['kind']}"})

    def _post(self, event: dict[str, object]) -> None:
        for pause in (1, 5, 0):
            with suppress(httpx2.HTTPError):
                if httpx2.post(self.orders.webhook or "", json=event, timeout=10).is_success:
                    return
            time.sleep(pause)
        self._warn(f"The webhook did not take the event {event['kind']} of {event['task']}.")


def _promises_too_little(state: TaskState, goal: AutoConfig) -> bool:
    serving = state.serving
    return bool(goal.auto and serving and not serving.by_operator and (serving.floor or 0) < goal.keep)


def _next_rows(transaction: Transaction, with_other: bool) -> tuple[list[int], bool]:
    """Their ids, and whether there are more. Rows of no task wait, where a task may be found for them."""
    listed = sa.select(INBOX.c.id, sa.func.length(INBOX.c.row)).order_by(INBOX.c.id)
    listed = listed if with_other else listed.where(~IS_UNSORTED)
    ids: list[int] = []
    size = 0
    for id, length in transaction.execute(listed.limit(BATCH)).all():
        ids.append(id)
        if (size := size + length) > BATCH_BYTES:
            break
    return ids, len(ids) == BATCH or size > BATCH_BYTES

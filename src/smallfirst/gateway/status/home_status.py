"""A home's figures, from all its replicas."""

import time
from collections.abc import Mapping

import sqlalchemy as sa

from smallfirst.core.messages import Json
from smallfirst.gateway.home.database import HOUR, Transaction
from smallfirst.gateway.home.database_tables import REPLICAS
from smallfirst.gateway.home.home_store import OTHER, HomeStore, TaskInfo, is_other, key_of_other
from smallfirst.gateway.home.task_retirement import Activity, endings
from smallfirst.gateway.home.task_state import TaskState
from smallfirst.gateway.ledger import (
    BY,
    DOWN,
    Figures,
    agreement_of,
    bill_of,
    costs_of_a_task,
    per_conversation,
    saving_of,
    whole_saving,
)
from smallfirst.gateway.status import history
from smallfirst.gateway.status.alerts import diagnosed
from smallfirst.gateway.status.answer_reasons import shares_by_reason
from smallfirst.gateway.status.ledger_sums import NOW_MINUTES, LedgerSums, Period
from smallfirst.gateway.status.next_step import NextStep, next_step, when_idle, without_a_task
from smallfirst.stats.confidence_sequence import ConfidenceSequence

ALIVE_SECONDS = 5
FULL_SECONDS = 60  # since a row was last dropped for that
MONTH_DAYS = 30
REMOVED = "(removed)"
STARTS_A_CASCADE = ("switched", "promoted", "rolled-back")
ENDS_A_CASCADE = ("fallen-back", "rolled-back", "switched-off", "not-loaded")


def overview(home: HomeStore) -> Json:
    with home.database.transaction(writes=False) as transaction:
        return diagnosed(_Overview(home, transaction).status())


class _Overview:
    def __init__(self, home: HomeStore, transaction: Transaction) -> None:
        self.home = home
        self.transaction = transaction
        self.states = transaction.states()
        self.sums = sums = LedgerSums.read(transaction, time.time())
        self.activity = Activity(transaction, self.states)
        for period in (sums.whole, sums.now, sums.rate):
            period.fold(endings(transaction).keys() - self.states.keys(), REMOVED)
        self.infos = {name: self._info(name) for name in [*self.states, *sums.whole.tasks] or [OTHER]}

    def _info(self, name: str) -> TaskInfo:
        return self.home.info(name, self.states[name].model if name in self.states else key_of_other(name))

    def status(self) -> Json:
        sums = self.sums
        outages = self._outages()
        names = [name for name in self.infos if name in self.states or sums.whole.tasks[name]["requests"] > 0.5]
        tasks = {name: self._task(name) | {"outage": self.infos[name].model in outages} for name in names}
        saving = self._saving(sums.whole)
        bill = bill_of(sums.whole.tasks.values(), next(iter(self.infos.values())).unit)
        alive = sa.select(sa.func.count()).where(REPLICAS.c.seen > sums.time - ALIVE_SECONDS)
        other_traffic = _accounts(sums.whole.untasked, sums.now.untasked, bool(saving))
        now = [own["now"] for own in (*tasks.values(), *other_traffic.values())]
        daily = sum(self._saved_lately(name, task) for name, task in tasks.items()) / (sums.days or 1)
        return {
            "time": sums.time,
            "since": sums.since,
            "last_model": ", ".join(dict.fromkeys(info.model for info in self.infos.values())),
            "auto": self.home.about.goal.auto,
            "replicas": self.transaction.execute(alive).scalar(),
            "now": {
                "minutes": NOW_MINUTES,
                **{name: sum(own[name] for own in now) for name in ("requests", "errors")},
                "saving": self._saving(sums.now),
            },
            "outages": outages,
            "last_failure": sums.marks[OTHER]["failed"] or None,
            "is_full": any(marks["full"] > sums.time - FULL_SECONDS for marks in sums.marks.values()),
            **{name: sum(task[name] for task in tasks.values()) for name in ("requests", "errors", "large_calls")},
            "tokens": _tokens(*sums.whole.tasks.values()),
            **(bill if saving else dict.fromkeys(bill)),  # money and seconds never mix
            "saving": saving,
            "monthly_saving": daily * MONTH_DAYS if sums.days and saving else None,
            "monthly_saving_from_hours": 24 * sums.days,
            "keys": _accounts(sums.whole.keys, sums.now.keys, bool(saving)),
            "other_traffic": other_traffic,
            "tasks": tasks,
        }

    def _saving(self, period: Period) -> Json | None:
        savings = [saving_of(self.sums.of_task(period, name), info.unit) for name, info in self.infos.items()]
        return whole_saving(savings, sum(own["passed_cost"] for own in period.tasks.values()))

    def _outages(self) -> dict[str, Json]:
        """By model. Any task's call that succeeds ends one."""
        outages = {}
        for model in {info.model for info in self.infos.values()}:
            marks = [self.sums.marks[name] for name, info in self.infos.items() if info.model == model]
            up = max(own["up"] for own in marks)
            failures = [(moment, mark) for own in marks for mark, moment in own.items() if mark.startswith(DOWN)]
            moment, mark = max(failures, default=(0.0, ""))
            if moment > up and self.sums.is_recent(moment):
                outages[model] = {"since": up or None, "status": int(mark.removeprefix(DOWN)) or None}
        return outages

    def _saved_lately(self, name: str, task: Json) -> float:
        """What it saved in the days of the rate, as far as that goes on."""
        if task["state"] in ("paused", "idle"):
            return 0.0
        saving = saving_of(figures := self.sums.of_task(self.sums.rate, name), self.infos[name].unit)
        saved: float = (saving["large_alone"] or figures["large_cost"]) - saving["spent"] - saving["audits"]
        began = self.sums.time - (24 * self.sums.days + 1) * HOUR
        has_ended = any(event["kind"] in ENDS_A_CASCADE and event["time"] > began for event in task["history"])
        return min(saved, 0.0) if has_ended and not task["cascade"] else saved

    def _standing(self, name: str) -> tuple[str, NextStep]:
        home = self.home
        if name == REMOVED:
            return "idle", NextStep("These are the figures of tasks that were removed.")
        if not (state := self.states.get(name)):
            return "collecting", without_a_task(len(self.states))
        if not state.paused and not home.is_temporary and self.activity.is_idle(name):
            return "idle", when_idle(home, name)
        return state.phase(home.about.goal_of(name)), next_step(home, name, state)

    def _task(self, name: str) -> Json:
        home, transaction, info = self.home, self.transaction, self.infos[name]
        is_known = name in self.states
        state = self.states.get(name) or TaskState()
        whole, now = (self.sums.of_task(period, name) for period in (self.sums.whole, self.sums.now))
        marks, goal, serving = self.sums.marks[name], home.about.goal_of(name), state.serving
        phase, step = self._standing(name)
        events = history.latest_events(transaction, name)
        fall = (event["reason"] for event in events if event["kind"] == "fallen-back")
        switched = next((event["time"] for event in events if event["kind"] in STARTS_A_CASCADE), 0.0)
        return {
            "state": phase,
            "waits_for": step.sentence,
            "command": step.command,
            "is_task": is_known and not is_other(name),
            "is_bypassed": marks["misfit"] > max(marks["fit"], switched) and self.sums.is_recent(marks["misfit"]),
            "fell_back": next(fall, "The last model answers.") if state.fallen else None,
            "model": info.model,
            "now": {
                **{figure: round(now[figure]) for figure in ("requests", "errors", "audits")},
                "saving": saving_of(now, info.unit),
                "answered_by": (shares := shares_by_reason(now)),
                "reasons_since_switch": [reason for reason in shares if marks[BY + reason] > switched],
            },
            **{figure: round(whole[figure]) for figure in ("requests", "errors", "large_calls", "unrecorded")},
            "answered_by": shares_by_reason(whole),
            "tokens": _tokens(whole),
            **costs_of_a_task(whole),
            "saving": saving_of(whole, info.unit),
            "per_conversation": per_conversation(whole),
            "agreement": self._agreement(name, state),
            "cascade": serving and serving.cascade,
            "cascade_path": str(home.cascade(name, serving.cascade)) if serving and not home.is_temporary else None,
            "recording": str(info.recording) if is_known and info.recording else None,
            "audit_share": state.audit_share(goal) if is_known else 0.0,
            "usual_audit_share": goal.serving_share,
            "seconds": whole["seconds"] / whole["answered"] if whole["answered"] else None,
            "large_seconds": whole["large_seconds"] / whole["large_timed"] if whole["large_timed"] else None,
            "agreement_over_time": history.agreement_over_time(transaction, name, goal.confidence),
            "disagreements": history.disagreements(transaction, name),
            "history": events,
        }

    def _agreement(self, name: str, state: TaskState) -> Json:
        about, serving = self.home.about, state.serving
        audits = ConfidenceSequence((serving and serving.confidence) or about.goal_of(name).confidence)
        audits.add_sum(state.audits, state.agreed)
        metric = serving and (about.settings(name).metric or serving.metric)
        agreement = agreement_of(audits, serving.floor if serving else None, metric or None)
        return agreement | ({"promise": "broken"} if state.fallen else {})


def _tokens(*figures: Figures) -> Json:
    return {kind: round(sum(own.get(f"{kind}_tokens", 0) for own in figures)) for kind in ("input", "output")}


def _accounts(whole: Mapping[str, Figures], now: Mapping[str, Figures], has_one_unit: bool) -> dict[str, Json]:
    """The busiest first."""

    def account(figures: Figures) -> Json:
        counts = {name: round(figures.get(f"account_{name}", 0)) for name in ("requests", "errors")}
        return counts | {"cost": figures.get("account_cost", 0.0) if has_one_unit else None}

    names = sorted(whole, key=lambda name: -whole[name]["account_requests"])
    return {name: account(whole[name]) | {"now": account(now.get(name, {}))} for name in names}

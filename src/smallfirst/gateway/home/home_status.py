"""The home's figures, from all replicas and all time: `gateway status`, `/status` and the page."""

import json
import time
from collections import defaultdict

import sqlalchemy as sa
from scipy.stats import binomtest

from smallfirst.core.messages import Json
from smallfirst.core.timestamps import format_moment
from smallfirst.gateway.home.database import HOUR, Transaction
from smallfirst.gateway.home.database_tables import DISAGREEMENTS, EVENTS, LEDGER, REPLICAS
from smallfirst.gateway.home.home_store import MAX_TASKS, OTHER, HomeStore, TaskInfo, key_of_other
from smallfirst.gateway.home.task_retirement import Activity, endings
from smallfirst.gateway.home.task_state import AutoConfig, TaskState
from smallfirst.gateway.ledger import (
    Figures,
    agreement_of,
    bill_of,
    costs_of_a_task,
    per_conversation,
    saving_of,
    whole_saving,
)
from smallfirst.stats.confidence_sequence import ConfidenceSequence

ALIVE_SECONDS = 5
RECENT_DAYS = 7  # from which the rate of saving is taken
MONTH_DAYS = 30
SHOWN_EVENTS = 20
POINTS = 30
REMOVED = "(removed)"
POINT_HOURS = 30 * 24


def overview(home: HomeStore) -> Json:
    now = time.time()
    about = home.about
    with home.database.transaction(writes=False) as transaction:
        states = transaction.states()
        hour = int(now // HOUR)
        sums = _sums(transaction, sa.true())
        days = _days_of_traffic(transaction, hour)
        recent = _sums(transaction, LEDGER.c.hour.between(hour - 24 * days, hour - 1))
        alive = transaction.execute(sa.select(sa.func.count()).where(REPLICAS.c.seen > now - ALIVE_SECONDS)).scalar()
        for name in endings(transaction).keys() & sums.keys() - states.keys():
            for own in (sums, recent):
                for figure, value in own.pop(name, {}).items():
                    own[REMOVED][figure] += value
        activity = Activity(transaction, states)
        names = [*states, *(name for name in sums if name not in states and sums[name]["requests"] > 0.5)]
        tasks = {name: _task(home, transaction, name, states.get(name), sums[name], len(states)) for name in names}
    for name, state in states.items():
        if not state.paused and not home.is_temporary and activity.is_idle(name):
            tasks[name] |= {"state": "idle", "waits_for": f"Requests, or `gateway remove {name}`."}
    if REMOVED in tasks:
        tasks[REMOVED] |= {"state": "idle", "waits_for": "Nothing. These are the figures of removed tasks."}
    infos = {name: _info(home, name, states.get(name)) for name in [*states, *sums] or [OTHER]}
    savings = [saving_of(sums.get(name, {}), info.unit) for name, info in infos.items()]
    saving = whole_saving(savings, sum(own["passed_cost"] for own in sums.values()))
    bill = bill_of(sums.values(), savings[0]["unit"])
    saved = sum(_saved_lately(recent[name], sums[name], home) for name in sums)
    return {
        "last_model": ", ".join(dict.fromkeys(info.model for info in infos.values())),
        "auto": about.goal.auto,
        "replicas": alive,
        **{name: sum(task[name] for task in tasks.values()) for name in ("requests", "errors", "large_calls")},
        **(bill if saving else dict.fromkeys(bill)),  # money and seconds never mix
        "saving": saving,
        "monthly_saving": saved / days * MONTH_DAYS if days and saving else None,
        "monthly_saving_from_hours": 24 * days,
        "tasks": tasks,
    }


def _info(home: HomeStore, name: str, state: TaskState | None) -> TaskInfo:
    return home.info(name, state.model if state else key_of_other(name))


def _days_of_traffic(transaction: Transaction, hour: int) -> int:
    """Traffic follows the clock, so a rate needs whole days. It is 0 until requests have come for more than one."""
    ends = sa.select(sa.func.min(LEDGER.c.hour), sa.func.max(LEDGER.c.hour)).where(LEDGER.c.figure == "requests")
    first, last = transaction.execute(ends).one()
    return 0 if first is None or last - first < 24 else min(int(hour - first) // 24, RECENT_DAYS)


def _sums(transaction: Transaction, hours: sa.ColumnElement[bool]) -> defaultdict[str, defaultdict[str, float]]:
    sums = defaultdict[str, defaultdict[str, float]](lambda: defaultdict(float))
    grouped = sa.select(LEDGER.c.task, LEDGER.c.figure, sa.func.sum(LEDGER.c.value)).where(hours)
    for task, figure, value in transaction.execute(grouped.group_by(LEDGER.c.task, LEDGER.c.figure)):
        sums[task][figure] = value
    return sums


def _saved_lately(recent: Figures, whole: Figures, home: HomeStore) -> float:
    """A spared call is priced by all audits, as in the total."""
    saving = saving_of({**recent, **{name: whole[name] for name in ("spared_audits", "spared_cost")}}, home.about.unit)
    return float((saving["large_alone"] or recent["large_cost"]) - saving["spent"] - saving["audits"])


def _task(
    home: HomeStore, transaction: Transaction, name: str, known: TaskState | None, sums: Figures, tasks: int
) -> Json:
    state = known or TaskState()
    goal = home.about.goal_of(name)
    info = _info(home, name, known)
    serving = state.serving
    audits = ConfidenceSequence((serving and serving.confidence) or goal.confidence)
    audits.add_sum(state.audits, state.agreed)
    metric = serving and (home.about.settings(name).metric or serving.metric)
    agreement = agreement_of(audits, serving.floor if serving else None, metric or None)
    events = EVENTS.select().where(EVENTS.c.task == name).order_by(EVENTS.c.id.desc()).limit(SHOWN_EVENTS)
    differing = DISAGREEMENTS.select().where(DISAGREEMENTS.c.task == name).order_by(DISAGREEMENTS.c.id.desc())
    return {
        "state": state.phase(goal),
        "waits_for": _waits_for(state, goal, home, info) if known else _why_unknown(tasks),
        **{figure: round(sums[figure]) for figure in ("requests", "errors", "large_calls", "unrecorded")},
        "model": info.model,
        **costs_of_a_task(sums),
        "saving": saving_of(sums, info.unit),
        "per_conversation": per_conversation(sums),
        "agreement": agreement | ({"promise": "broken"} if state.fallen else {}),
        "cascade": serving and serving.cascade,
        "cascade_path": str(home.cascade(name, serving.cascade)) if serving and not home.is_temporary else None,
        "recording": str(info.recording) if known and info.recording else None,
        "audit_share": state.audit_share(goal) if known else 0.0,
        "seconds": sums["seconds"] / sums["answered"] if sums["answered"] else None,
        "large_seconds": sums["large_seconds"] / sums["large_timed"] if sums["large_timed"] else None,
        "agreement_over_time": _over_time(transaction, name, goal.confidence),
        "disagreements": [{"time": row.time, **json.loads(row.texts)} for row in transaction.execute(differing)],
        "history": [
            {key: row[key] for key in ("time", "kind", "reason", "cascade")}
            for row in transaction.execute(events).mappings()
        ],
    }


def _over_time(transaction: Transaction, task: str, confidence: float) -> list[Json]:
    """By the hour, or by as many hours as keeps the points few. Each has Wilson's interval for its own audits."""
    ours = (
        (LEDGER.c.task == task)
        & LEDGER.c.figure.in_(["audits", "agreed"])
        & (LEDGER.c.hour > time.time() // HOUR - POINT_HOURS)
    )
    rows = transaction.execute(
        sa.select(LEDGER.c.hour, LEDGER.c.figure, LEDGER.c.value).where(ours).order_by(LEDGER.c.hour)
    ).all()
    width = (rows[-1].hour - rows[0].hour) // POINTS + 1 if rows else 1
    spans = defaultdict[int, defaultdict[str, float]](lambda: defaultdict(float))
    for hour, figure, value in rows:
        spans[hour // width * width * HOUR][figure] += value
    points = []
    for start, sums in spans.items():
        audits = round(sums["audits"])
        low, high = binomtest(round(sums["agreed"]), audits).proportion_ci(confidence, "wilson")
        points.append({"time": start, "audits": audits, "mean": sums["agreed"] / audits, "low": low, "high": high})
    return points


def _why_unknown(tasks: int) -> str:
    if tasks >= MAX_TASKS:
        return f"Room: the home is full with {MAX_TASKS} tasks, until one falls silent or `gateway remove` takes one."
    return "Enough like requests to make a task of them. The last model answers these."


def _waits_for(state: TaskState, goal: AutoConfig, home: HomeStore, info: TaskInfo) -> str:
    if home.is_temporary and not state.serving:
        return "`fit` on its recording, and a restart with that cascade." if info.recording else "Nothing."
    if state.paused:
        return "`gateway resume`."
    if state.resting_until:
        return f"{format_moment(state.resting_until)}, or `gateway resume`."
    if state.is_due(goal):
        return "Training to end."
    if state.is_testing(goal):
        tests = goal.least_tests if not goal.auto else state.wanted_tests(goal)
        rows = state.wanted_rows(goal) - state.rows if goal.auto else 0
        return f"{max(tests - state.fresh, rows):,} more audits, for a test."
    if state.learns(goal):
        lacking = state.wanted_rows(goal) - state.rows
        return f"{lacking:,} more rows, to try {'a cheaper' if state.serving else 'a'} cascade."
    if not state.serving:
        return f"`fit` on its recording, which has {state.rows:,} recent rows, and `gateway promote`."
    return (
        "Nothing."
        if state.serving.floor is not None
        else "Nothing. Its promise is not about agreement, so audits cannot judge it."
    )

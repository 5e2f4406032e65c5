"""`GET /status`: each task's figures, and their sums."""

from collections import Counter
from typing import Protocol

from smallfirst.core.messages import Json
from smallfirst.gateway.figures import bill_of, whole_saving
from smallfirst.gateway.meters import OF_A_TASK, Meters
from smallfirst.gateway.tasks import Tasks


class HomeView(Protocol):
    """The figures of all replicas, as fresh as the database allows."""

    async def status(self) -> Json: ...

    async def page(self) -> str: ...


def with_home(own: Json, shared: Json) -> Json:
    """The home's figures, over those that only this process has."""
    tasks = {name: own["tasks"].get(name, {}) | task for name, task in shared["tasks"].items()}
    return (
        {name: value for name, value in own.items() if name not in ("drift", "agreement")} | shared | {"tasks": tasks}
    )


def status_of(tasks: Tasks, meters: Meters) -> Json:
    """Agreement and drift belong to one promise, so several tasks have them only under their names."""
    by_task = {
        task.name: {
            "state": "serving" if task.cascade else "collecting",
            "model": task.last.name,
            "cascade": task.cascade,
            **task.monitor.status(),
        }
        for task in tasks.all
    }
    each = list(by_task.values())
    whole: Json = {"saving": whole_saving([status["saving"] for status in each])}
    bill = bill_of((task.monitor.meters.figures for task in tasks.all), tasks.other().monitor.unit)
    whole |= bill if whole["saving"] else dict.fromkeys(bill)  # money and seconds never mix
    for name, (_, label) in OF_A_TASK.items():
        counts = [status[name] for status in each]
        whole[name] = dict(sum(map(Counter, counts), Counter())) if label else sum(counts)
    faults = [
        {"model": model, "fault": fault, "count": n} for (model, fault), n in meters.totals(meters.faults).items()
    ]
    return whole | {
        **{name: each[0][name] for name in ("saving", "drift", "agreement") if len(each) == 1},
        **{name: meters.totals(getattr(meters, name))[()] for name in ("bypassed", "passed_through")},
        "faults": faults,
        "tasks": by_task,
    }

"""`GET /status`: the home's figures, and the counts that only this process has."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from smallfirst.core.messages import Json
from smallfirst.gateway.prometheus import OF_A_TASK, PrometheusMetrics
from smallfirst.gateway.task_serving import ServedTask


def counts_of(tasks: Sequence[ServedTask], meters: PrometheusMetrics) -> Json:
    by_task = {
        task.name: task.monitor.meters.totals() | {"drift": task.monitor.drift(), "audit_share": task.auditor.share}
        for task in tasks
    }
    whole: Json = {}
    for name, (_, label) in OF_A_TASK.items():
        counts: list[Any] = [own[name] for own in by_task.values()]
        whole[name] = dict(sum(map(Counter, counts), Counter())) if label else sum(counts)
    faults = [
        {"model": model, "fault": fault, "count": n} for (model, fault), n in meters.totals(meters.faults).items()
    ]
    others = {name: meters.totals(getattr(meters, name))[()] for name in ("bypassed", "passed_through")}
    return whole | others | {"faults": faults, "tasks": by_task}


def merged(shared: Json, own: Json) -> Json:
    """Agreement and drift belong to one promise, so several tasks have them only under their names."""
    tasks = {}
    for name, task in shared["tasks"].items():
        here = own["tasks"].get(name, {})
        tasks[name] = here | task | {"audit_share": here.get("audit_share", task["audit_share"])}
    sole = next(iter(tasks.values())) if len(tasks) == 1 else {}
    return own | shared | {name: sole[name] for name in ("drift", "agreement") if name in sole} | {"tasks": tasks}

"""`GET /status`: the home's figures, and the counts that only this process has."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from smallfirst.core.messages import Json
from smallfirst.gateway.prometheus import OF_A_TASK, PrometheusMetrics
from smallfirst.gateway.status.alerts import diagnosed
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


def merged(shared: Json, own: Json, database: Json, fallen: Mapping[str, str]) -> Json:
    """`fallen` says why this replica fell back on tasks of which the home does not yet know that.

    Agreement and drift belong to one promise, so several tasks have them only under their names.
    """
    tasks = {}
    for name, task in shared["tasks"].items():
        here = own["tasks"].get(name, {})
        tasks[name] = here | task | {"audit_share": here.get("audit_share", task["audit_share"])}
        if name in fallen:
            tasks[name] |= {"state": "fallen-back", "cascade": None, "fell_back": fallen[name], "command": None}
            tasks[name] |= {"waits_for": "On this replica the last model answers. The others decide for themselves."}
    sole = next(iter(tasks.values())) if len(tasks) == 1 else {}
    of_the_sole = {name: sole[name] for name in ("drift", "agreement") if name in sole}
    return diagnosed(own | shared | of_the_sole | {"tasks": tasks, "database": database})

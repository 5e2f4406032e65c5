"""`GET /status`: each task's figures, and their sums."""

from collections import Counter
from collections.abc import Sequence

from smallfirst.core.messages import Json
from smallfirst.gateway.meters import OF_A_TASK, Meters
from smallfirst.gateway.tasks import Tasks


def status_of(tasks: Tasks, meters: Meters) -> Json:
    """Agreement and drift belong to one promise, so several tasks have them only under their names."""
    by_task = {
        task.name: {
            "state": "serving" if task.cascade else "collecting",
            "cascade": task.cascade,
            **task.monitor.status(),
        }
        for task in tasks.all
    }
    each = list(by_task.values())
    whole: Json = {"saving": _saving([status["saving"] for status in each])}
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


def _saving(savings: Sequence[Json]) -> Json | None:
    """None where some tasks cost money and others seconds."""
    if len({saving["unit"] for saving in savings}) > 1:
        return None
    total = {name: sum(saving[name] for saving in savings) for name in ("spent", "audits", "answers_without_a_cost")}
    alone = [saving["large_alone"] for saving in savings]
    large = None if None in alone else sum(alone)
    share = 1 - (total["spent"] + total["audits"]) / large if large else None
    return {"unit": savings[0]["unit"], **total, "large_alone": large, "share": share}

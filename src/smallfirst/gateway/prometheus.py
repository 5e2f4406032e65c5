"""The gateway's Prometheus counters. No label holds anything that a client chose, but for a home's few tasks."""

import collections
import math
from collections.abc import Callable, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from smallfirst.core.messages import Json
from smallfirst.gateway.ledger import Figures

SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)
OF_A_TASK = {  # each one's meaning, and its label
    "answers": ("Answers, by the model that gave them.", "model"),
    "errors": ("Requests that failed.", None),
    "deferred": ("Answers that were not the first model's.", None),
    "unfitted": ("Requests deferred for settings that the rule was not fitted for.", None),
    "pinned": ("Requests that only the last model could take.", "reason"),
    "unlike": ("Requests deferred since their fixed text, tools, format or turns are not the task's.", None),
    "recorded": ("Examples written to the recording.", None),
    "dropped": ("Audits and records that were given up.", "reason"),
}
GAUGES = {  # by their place in a task's status
    ("saving", "spent"): "The cost of the requests so far.",
    ("saving", "audits"): "The cost of the audits, the trials and the judge so far.",
    ("saving", "large_alone"): "What the large model alone would have cost.",
    ("saving", "share"): "The share of that which was saved, after paying for the audits.",
    ("drift", "distance"): "The Kolmogorov-Smirnov distance between recent scores and those of the fit.",
    ("drift", "drifted"): "1 where that is more than chance explains.",
    ("agreement", "audits"): "Audits that were scored.",
    ("agreement", "mean"): "Audited agreement with the large model.",
    ("agreement", "low"): "The low end of its interval, which is valid at all times.",
    ("agreement", "high"): "The high end of its interval.",
}


class PrometheusMetrics:
    """With `by_task`, a task's figures have its name as a label."""

    def __init__(self, by_task: bool) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.task_label = ("task",) if by_task else ()
        self.requests = self._counter("requests", "Requests, by HTTP status. 499 is a client that left.", "status")
        self.faults = self._counter("faults", "Failures and broken signals.", "model", "fault")
        self.bypassed = self._counter("bypassed", "Requests that opted out.")
        self.passed_through = self._counter("passed_through", "Requests on other routes that were passed on.")
        self.in_flight = Gauge("smallfirst_in_flight", "Requests that are running or waiting.", registry=self.registry)
        self.seconds = Histogram(
            "smallfirst_request_seconds", "Time to answer.", buckets=SECONDS, registry=self.registry
        )
        self.of_tasks = {
            name: self._counter(name, meaning, *self.task_label, *filter(None, [label]))
            for name, (meaning, label) in OF_A_TASK.items()
        }
        self._gauges = {
            place: Gauge(f"smallfirst_{'_'.join(place)}", meaning, self.task_label, registry=self.registry)
            for place, meaning in GAUGES.items()
        }
        self._states = Gauge(
            "smallfirst_task_state", "1 for each task's state.", ["task", "state"], registry=self.registry
        )

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"smallfirst_{name}", meaning, labels, registry=self.registry)

    def exposition(self, status: Json, states: Sequence[str]) -> bytes:
        """The gauges are read from the `status`, so that the two cannot differ."""
        for name, task in status["tasks"].items():
            for (part, key), gauge in self._gauges.items():
                value = task.get(part, {}).get(key)
                (gauge.labels(name) if self.task_label else gauge).set(math.nan if value is None else value)
            for state in states:
                self._states.labels(name, state).set(state == task["state"])
        return generate_latest(self.registry)

    def totals(self, counter: Counter) -> dict[tuple[str, ...], int]:
        """By the values of its labels."""
        samples = (sample for metric in counter.collect() for sample in metric.samples)
        return {
            tuple(sample.labels.values()): int(sample.value) for sample in samples if sample.name.endswith("_total")
        }


class TaskCounters:
    """`counts` has each counter by its label, which is empty where it has none. Figures go to the home's `ledger`."""

    def __init__(self, meters: PrometheusMetrics, task: str, ledger: Callable[[str, Figures], None]) -> None:
        self.task = task
        self._ledger = ledger
        self._meters = meters
        self._task = (task,) if meters.task_label else ()
        self.counts = {name: collections.Counter[str]() for name in OF_A_TASK}
        for name, (_, label) in OF_A_TASK.items():
            if label is None:
                self.count(name, times=0)

    def count(self, name: str, label: str = "", times: int = 1) -> None:
        self.counts[name][label] += times
        labels = (*self._task, label) if label else self._task
        counter = self._meters.of_tasks[name]
        (counter.labels(*labels) if labels else counter).inc(times)

    def totals(self) -> Json:
        return {name: dict(counts) if OF_A_TASK[name][1] else counts.total() for name, counts in self.counts.items()}

    def add(self, **figures: float) -> None:
        self._ledger(self.task, figures)

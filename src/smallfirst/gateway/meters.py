"""The gateway's Prometheus counters. No label holds anything that a client chose, but for a home's few tasks."""

import collections
import threading
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from smallfirst.gateway.figures import Figures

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


class Meters:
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
        self._gauges: dict[str, Gauge] = {}

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"smallfirst_{name}", meaning, labels, registry=self.registry)

    def task_gauge(self, name: str, meaning: str) -> Gauge:
        if name not in self._gauges:
            self._gauges[name] = Gauge(f"smallfirst_{name}", meaning, self.task_label, registry=self.registry)
        return self._gauges[name]

    def totals(self, counter: Counter) -> dict[tuple[str, ...], int]:
        """By the values of its labels."""
        samples = (sample for metric in counter.collect() for sample in metric.samples)
        return {
            tuple(sample.labels.values()): int(sample.value) for sample in samples if sample.name.endswith("_total")
        }


class TaskMeters:
    """`counts` has each counter by its label, which is empty where it has none. `figures` are the sums of `Figures`.

    A home's `ledger` is told those too.
    """

    def __init__(self, meters: Meters, task: str, ledger: Callable[[str, Figures], None] | None = None) -> None:
        self.task = task
        self._figures = collections.defaultdict[str, float](float)
        self._ledger = ledger
        self._adding = threading.Lock()  # a judge reports from other threads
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

    @property
    def figures(self) -> Figures:
        with self._adding:
            return self._figures.copy()

    def add(self, **figures: float) -> None:
        with self._adding:
            for name, value in figures.items():
                self._figures[name] += value
        if self._ledger:
            self._ledger(self.task, figures)

    def gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        gauge = self._meters.task_gauge(name, meaning)
        (gauge.labels(*self._task) if self._task else gauge).set_function(read)

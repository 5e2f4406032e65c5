"""The gateway's Prometheus metrics. No label holds anything that a client chose, but for a home's few tasks."""

import collections
import math
from collections.abc import Sequence
from typing import Protocol

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from smallfirst.core.messages import Json
from smallfirst.core.output import Output
from smallfirst.gateway.ledger import Figures, tokens_of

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
    ("cost",): "What the task's calls have cost, with audits, trials and the judge.",
    ("outage",): "1 while the task's last model fails every call.",
    ("now", "requests"): "Requests in the last 15 minutes, on all replicas.",
    ("now", "errors"): "Those of them that failed.",
    ("now", "saving", "share"): "The share saved in the last 15 minutes.",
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
            "smallfirst_request_seconds", "Time to answer.", ["task"], buckets=SECONDS, registry=self.registry
        )
        self.tokens = self._counter("tokens", "Tokens of all calls, audits too.", "task", "model", "kind")
        self.of_tasks = {
            name: self._counter(name, meaning, *self.task_label, *filter(None, [label]))
            for name, (meaning, label) in OF_A_TASK.items()
        }

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"smallfirst_{name}", meaning, labels, registry=self.registry)

    def exposition(self, status: Json, states: Sequence[str]) -> bytes:
        """The gauges are read from the `status`, so that the two cannot differ."""
        registry = CollectorRegistry()

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"smallfirst_{name}", meaning, labels, registry=registry)

        for place, meaning in GAUGES.items():
            own = gauge("_".join(place), meaning, *self.task_label)
            for name, value in status["tasks"].items():
                for key in place:
                    value = (value or {}).get(key)
                (own.labels(name) if self.task_label else own).set(math.nan if value is None else value)
        by_state = gauge("task_state", "1 for each task's state.", "task", "state")
        by_reason = gauge("now_answered_share", "Of the last 15 minutes' requests, by reason.", "task", "reason")
        for name, task in status["tasks"].items():
            for state in states:
                by_state.labels(name, state).set(state == task["state"])
            for reason, share in task["now"]["answered_by"].items():
                by_reason.labels(name, reason).set(share)
        alerts = gauge("alerts", "What the page says needs attention.", "level")
        for level in ("problem", "warning"):
            alerts.labels(level).set(sum(alert["level"] == level for alert in status["alerts"]))
        for figure in ("requests", "errors", "cost"):
            own = gauge(f"key_{figure}", f"The {figure} of each key's requests so far.", "key")
            for name, key in status["keys"].items():
                own.labels(name).set(math.nan if key[figure] is None else key[figure])
        return generate_latest(self.registry) + generate_latest(registry)

    def forget(self, task: str) -> None:
        """Or every prompt that ever came would stay in memory, and in each scrape."""
        for metric in (self.seconds, self.tokens, *self.of_tasks.values()) if self.task_label else ():
            metric.remove_by_labels({"task": task})

    def totals(self, counter: Counter) -> dict[tuple[str, ...], int]:
        """By the values of its labels."""
        samples = (sample for metric in counter.collect() for sample in metric.samples)
        return {
            tuple(sample.labels.values()): int(sample.value) for sample in samples if sample.name.endswith("_total")
        }


class Ledger(Protocol):
    def add_figures(self, task: str, figures: Figures) -> None: ...

    def mark(self, task: str, name: str) -> None: ...


class TaskCounters:
    """`counts` has each counter by its label, which is empty where it has none. Figures go to the home's `ledger`."""

    def __init__(self, meters: PrometheusMetrics, task: str, ledger: Ledger) -> None:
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
        self._ledger.add_figures(self.task, figures)

    def mark(self, name: str) -> None:
        self._ledger.mark(self.task, name)

    def count_tokens(self, model: str, output: Output) -> None:
        if any((tokens := tokens_of(output)).values()):
            self.add(**tokens)
            for figure, number in tokens.items():
                self._meters.tokens.labels(self.task, model, figure.removesuffix("_tokens")).inc(number)

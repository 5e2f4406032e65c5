"""The gateway's Prometheus counters. No label holds anything that a client chose."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)


class Meters:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = self._counter("requests", "Requests, by HTTP status. 499 is a client that left.", "status")
        self.answers = self._counter("answers", "Answers, by the model that gave them.", "model")
        self.deferred = self._counter("deferred", "Answers that were not the first model's.")
        self.unfitted = self._counter("unfitted", "Requests deferred for settings that the rule was not fitted for.")
        self.faults = self._counter("faults", "Failures and broken signals.", "model", "fault")
        self.recorded = self._counter("recorded", "Examples written to the recording.")
        self.dropped = self._counter("dropped", "Audits and records that were given up.", "reason")
        self.in_flight = self.gauge("in_flight", "Requests that are running or waiting.")
        self.seconds = Histogram(
            "smallfirst_request_seconds", "Time to answer.", buckets=SECONDS, registry=self.registry
        )

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"smallfirst_{name}", meaning, labels, registry=self.registry)

    def gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(f"smallfirst_{name}", meaning, registry=self.registry)

    def totals(self, counter: Counter) -> dict[tuple[str, ...], int]:
        """By the values of its labels."""
        samples = (sample for metric in counter.collect() for sample in metric.samples)
        return {
            tuple(sample.labels.values()): int(sample.value) for sample in samples if sample.name.endswith("_total")
        }

"""Whether a running cascade saves, sees the traffic that it was fitted on, and keeps its promise."""

import math
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from smallfirst.cascade.fitted import Fitted
from smallfirst.cascade.summary import UNLIKE
from smallfirst.core.messages import Json
from smallfirst.core.output import Output
from smallfirst.core.prices import CostUnit, Prices
from smallfirst.core.progress import log
from smallfirst.gateway.figures import agreement_of, costs_of_a_task, paid, paid_to_judge, saving_of
from smallfirst.gateway.meters import OF_A_TASK, TaskMeters
from smallfirst.stats.sequence import ConfidenceSequence

RECENT = 1000  # scores
DRIFT_ALPHA = 0.001
MIN_DRIFT = 0.05  # less may be real, and is too small to matter
MIN_UNLIKE = 10  # requests, which must also be this share of all, before a warning
UNLIKE_SHARE = 0.05
GAUGES = {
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


class Monitor:
    def __init__(self, task: str, fitted: Fitted | None, unit: CostUnit, meters: TaskMeters) -> None:
        self.task = task
        self.summary = summary = fitted.summary if fitted else None
        self.fitted_scores = fitted.first_scores if fitted else np.zeros(0)
        self.unit = unit
        self.meters = meters
        self.metric: str | None = None
        # An audit without a verdict counts as a loss at the low end, and as agreement at the high one.
        self.agreement, self._at_best = (
            ConfidenceSequence((summary and summary.target.confidence) or 0.9) for _ in range(2)
        )
        self.recent: deque[float] = deque(maxlen=RECENT)
        self._spared_cost = summary.spared_cost if summary and summary.expected.cost_unit == unit else None
        self._warned = False
        self._warned_of_unlike = bool(fitted and fitted.task.caution)  # which has been said

    def take_the_gauges(self) -> None:
        for (part, key), meaning in GAUGES.items():
            self.meters.gauge(f"{part}_{key}", meaning, partial(self._gauge, part, key))

    @property
    def requests(self) -> int:
        return round(self.meters.figures["requests"])

    def asked(self) -> None:
        self.meters.add(requests=1)

    def unlike(self) -> None:
        self.meters.count("unlike")
        times = self.meters.counts["unlike"].total()
        if not self._warned_of_unlike and times >= max(MIN_UNLIKE, UNLIKE_SHARE * self.requests):
            self._warned_of_unlike = True
            log.warning(
                f"{times:,} of {self.requests:,} requests to {self.task} {UNLIKE}, so the last model answered them. "
                "If the prompt was edited, fit again."
            )

    def answered(
        self, costs: Sequence[float], large_cost: float | None, first_score: float | None, seconds: float
    ) -> None:
        """`large_cost` is None where the large model was spared. An answer with an unknown cost claims no saving."""
        if first_score is not None:
            self.recent.append(first_score)
        self.spent(costs, large_cost)
        spared = {}
        if large_cost is None and not any(map(math.isnan, costs)):
            fitted = {"spared_unknown": 1.0} if self._spared_cost is None else {"spared_fitted": self._spared_cost}
            spared = {"spared": 1.0, **fitted}
        self.meters.add(answered=1, seconds=seconds, uncosted=any(map(math.isnan, costs)), **spared)

    def spent(self, costs: Sequence[float], large_cost: float | None) -> None:
        """On a request, answered or not. Its call to the large model would have been paid without the gateway too."""
        large = {} if large_cost is None or math.isnan(large_cost) else {"large_cost": large_cost}
        self.meters.add(spent=sum(cost for cost in costs if not math.isnan(cost)), **large)

    def failed(self) -> None:
        self.meters.count("errors")
        self.meters.add(errors=1)

    def paid(self, figure: str, cost: float) -> None:
        self.meters.add(**paid(figure, cost))

    def judged(self, output: Output, prices: Prices | None) -> None:
        self.meters.add(**paid_to_judge(output, prices, self.unit))

    def called_large(self, output: Output) -> None:
        timed = {"large_timed": 1, "large_seconds": output.seconds} if output.seconds and not output.error else {}
        self.meters.add(large_calls=1, **timed)

    def audited_spared(self, large_cost: float) -> None:
        """Where only an audit ran the large model."""
        if not math.isnan(large_cost):
            self.meters.add(spared_audits=1, spared_cost=large_cost)

    def agreed(self, value: float) -> None:
        self.agreement.add(0.0 if math.isnan(value) else value)
        self._at_best.add(1.0 if math.isnan(value) else value)
        self.meters.add(audits=1, agreed=0.0 if math.isnan(value) else value)
        if math.isnan(value):
            self.meters.count("dropped", "no verdict")
        if not self._warned and self._agreement()["promise"] == "broken":
            self._warned = True
            log.warning(f"The audits show that {self.task} no longer keeps its promise. Fit it again on new traffic.")

    def _saving(self) -> Json:
        return saving_of(self.meters.figures, self.unit)

    def _drift(self) -> Json:
        fitted, recent = self.fitted_scores, np.sort(np.array(self.recent, dtype=np.float32))
        if not len(fitted) or not len(recent):
            return {"scores": len(recent), "distance": None, "drifted": None}
        points = np.concatenate([fitted, recent])
        shares = [np.searchsorted(scores, points, side="right") / len(scores) for scores in (fitted, recent)]
        distance = float(np.abs(shares[0] - shares[1]).max())
        by_chance = math.sqrt(-math.log(DRIFT_ALPHA / 2) / 2 * (1 / len(fitted) + 1 / len(recent)))
        return {"scores": len(recent), "distance": distance, "drifted": distance > max(by_chance, MIN_DRIFT)}

    def _agreement(self) -> Json:
        """Audits have no references, so they can judge only a promise about agreement."""
        floor = self.summary.promised_agreement if self.summary else None
        return agreement_of(self.agreement, self._at_best, floor, self.metric)

    def _gauge(self, part: str, key: str) -> float:
        value: Any = getattr(self, f"_{part}")()[key]
        return math.nan if value is None else float(value)

    def status(self) -> Json:
        return {
            "requests": self.requests,
            **{
                name: dict(counts) if OF_A_TASK[name][1] else counts.total()
                for name, counts in self.meters.counts.items()
            },
            **costs_of_a_task(self.meters.figures),
            "saving": self._saving(),
            "drift": self._drift(),
            "agreement": self._agreement(),
        }

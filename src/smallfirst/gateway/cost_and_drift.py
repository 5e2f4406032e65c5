"""Counting what a task's requests cost, and whether they are the traffic that its cascade was fitted on."""

import math
from collections import deque
from collections.abc import Sequence

import numpy as np

from smallfirst.cascade.fit_summary import UNLIKE
from smallfirst.cascade.fitted_cascade import FittedCascade
from smallfirst.core.messages import Json
from smallfirst.core.output import Output
from smallfirst.core.prices import CostUnit, Prices
from smallfirst.core.progress import log
from smallfirst.gateway.ledger import BY, DOWN, paid, paid_to_judge
from smallfirst.gateway.prometheus import TaskCounters
from smallfirst.models.remote.forwarding import blames_client_key

RECENT = 1000  # scores
DRIFT_ALPHA = 0.001
MIN_DRIFT = 0.05  # less may be real, and is too small to matter
MIN_UNLIKE = 10  # requests, which must also be this share of all, before a warning
UNLIKE_SHARE = 0.05
OUTAGE_FAILURES = 5  # in a row
MISFITS = 20  # likewise


class TaskMonitor:
    def __init__(self, task: str, fitted: FittedCascade | None, unit: CostUnit, meters: TaskCounters) -> None:
        self.task = task
        summary = fitted.summary if fitted else None
        self.fitted_scores = fitted.first_scores if fitted else np.zeros(0)
        self.unit = unit
        self.meters = meters
        self.metric: str | None = None
        self.recent: deque[float] = deque(maxlen=RECENT)
        self._spared_cost = summary.spared_cost if summary and summary.expected.cost_unit == unit else None
        self.requests = 0
        self._failures = self._misfits = 0
        self._warned_of_unlike = bool(fitted and fitted.task.caution)  # which has been said

    def asked(self) -> None:
        self.requests += 1
        self.meters.add(requests=1)
        self.meters.mark("latest")

    def unlike(self) -> None:
        self.meters.count("unlike")
        times = self.meters.counts["unlike"].total()
        if not self._warned_of_unlike and times >= max(MIN_UNLIKE, UNLIKE_SHARE * self.requests):
            self._warned_of_unlike = True
            log.warning(
                f"{times:,} of {self.requests:,} requests to {self.task} {UNLIKE}, so the last model answered them. "
                "A cascade takes such requests once it is fitted on them, which --auto does by itself."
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

    def routed(self, reason: str, fits: bool) -> None:
        figure = f"{BY}{reason}"[:40]
        self.meters.add(**{figure: 1})
        self.meters.mark(figure)
        self._misfits = 0 if fits else self._misfits + 1
        if fits or self._misfits >= MISFITS:
            self.meters.mark("fit" if fits else "misfit")

    def stepped(self, when: str, cost: float, begins_conversation: bool) -> None:
        if not math.isnan(cost):
            self.meters.add(**{f"{when}_calls": 1, f"{when}_cost": cost, f"{when}_conversations": begins_conversation})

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
        failure = output.failure
        if not failure:
            if self._failures >= OUTAGE_FAILURES:
                log.info(f"The last model of {self.task} answers again.")
            self._failures = 0
            self.meters.mark("up")
        elif not failure.blames_input and not blames_client_key(failure):
            self._failures += 1
            if self._failures >= OUTAGE_FAILURES:
                self.meters.mark(f"{DOWN}{failure.status or 0}")

    def audited_spared(self, large_cost: float) -> None:
        """Where only an audit ran the large model."""
        if not math.isnan(large_cost):
            self.meters.add(spared_audits=1, spared_cost=large_cost)

    def agreed(self, value: float) -> None:
        self.meters.add(audits=1, agreed=0.0 if math.isnan(value) else value)
        if math.isnan(value):
            self.meters.count("dropped", "no verdict")

    def drift(self) -> Json:
        fitted, recent = self.fitted_scores, np.sort(np.array(self.recent, dtype=np.float32))
        if not len(fitted) or not len(recent):
            return {"scores": len(recent), "distance": None, "drifted": None}
        points = np.concatenate([fitted, recent])
        shares = [np.searchsorted(scores, points, side="right") / len(scores) for scores in (fitted, recent)]
        distance = float(np.abs(shares[0] - shares[1]).max())
        by_chance = math.sqrt(-math.log(DRIFT_ALPHA / 2) / 2 * (1 / len(fitted) + 1 / len(recent)))
        return {"scores": len(recent), "distance": distance, "drifted": distance > max(by_chance, MIN_DRIFT)}

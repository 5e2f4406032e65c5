"""What someone who approves a cascade wants to know, worked out from the rows that tested it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from smallfirst.cascade.answer_cache import CACHE
from smallfirst.cascade.field_metrics import field_table
from smallfirst.cascade.fit_summary import FitSummary, MonthlyCost
from smallfirst.cascade.label_metrics import label_table
from smallfirst.cascade.replay_runner import ReplayRunner
from smallfirst.core.formatting import count, percent, rounded_share, shown
from smallfirst.core.money_formatting import format_cost, format_total
from smallfirst.fitting.fit_cascade import FitResult
from smallfirst.report.report_examples import Worse, worse_answers

Table = tuple[list[str], list[list[str]]]

VOLUME = 1_000_000  # where the user gives none
TIMED_SHARE = 0.9  # of the rows; with fewer times, percentiles could mislead


@dataclass(frozen=True)
class Bar:
    name: str
    cost: float  # as a share of the last model's
    saving: str
    chosen: bool


@dataclass(frozen=True)
class Approval:
    """`with_fewer` is what the same settings find on a part of the rows."""

    fit: FitResult
    with_fewer: FitSummary | None = None

    @property
    def summary(self) -> FitSummary:
        return self.fit.cascade.fitted.summary

    @property
    def pays(self) -> bool:
        return self.summary.verdict in ("cascade", "single-model")

    @property
    def monthly(self) -> MonthlyCost:
        return self.summary.monthly or MonthlyCost.of(self.summary.expected, VOLUME)

    def heading(self) -> str:
        expected = self.summary.expected
        saving = 1 - (expected.relative_cost or 0)
        change = f"saves {rounded_share(saving)}" if saving >= 0 else f"costs {-saving:.0%} more"
        return {
            "cascade": f"A cascade {change}",
            "single-model": f"{expected.stages[0].model} alone is enough, and {change}",
            "does-not-pay": "A cascade does not pay here",
            "too-few-rows": "There are too few rows to promise that a cascade pays",
            "needs-review": "Some rows need your review first",
            "out-of-reach": "The target is out of reach",
        }[self.summary.verdict]

    def promise(self) -> str:
        return self.summary.headline().replace(" was written", " remains")

    def stages(self) -> Table:
        rows = [
            [share.model, f"{share.answers:.1%}", shown(share.cost_share, ".1%")]
            for share in self.summary.expected.stages
        ]
        if (cached := self.summary.expected.cached) is not None:
            rows.insert(-1, [CACHE, f"{cached:.1%}", "0.0%"])
        return ["model", "answers", "share of cost"], rows

    def measured(self) -> Table:
        expected = self.summary.expected
        sides = {
            "the cascade": (expected.quality, self.monthly.cost),
            f"{expected.large_model} alone": (expected.large_quality, self.monthly.large_cost),
        }
        rows = [[who, f"{mean:.3f}", format_total(cost, expected.cost_unit)] for who, (mean, cost) in sides.items()]
        measure = "1 − WER" if self.fit.tested.weighted else self.fit.tested.measure
        return ["", measure, "cost a month"], rows

    def by_keep(self) -> list[Bar]:
        summary = self.summary
        costs = {other.keep: other.relative_cost for other in summary.alternatives}
        chosen = summary.target.value if summary.target.kind == "keep" else None
        if costs and chosen:
            costs[chosen] = summary.expected.relative_cost or 0.0
        large = self.monthly.large_cost
        return [
            Bar(percent(keep), cost, format_total(max(1 - cost, 0) * large, summary.expected.cost_unit), keep == chosen)
            for keep, cost in sorted(costs.items())
        ]

    def more_rows(self) -> str | None:
        summary = self.summary
        now = f"{summary.expected.relative_cost or 0:.0%} with these {summary.rows:,}"
        if summary.rows_needed:
            return f"About {summary.rows_needed:,} rows would show whether something cheaper keeps the promise."
        if more := summary.more_rows:
            return (
                f"With {more.rows:,} rows the cost would be about {more.relative_cost:.0%} of the last model's, "
                f"against {now}. That is a forecast, and no promise."
            )
        if fewer := self.with_fewer:
            cost = fewer.expected.relative_cost or 0
            return (
                f"On {fewer.rows:,} of the rows, the same settings find a cost of {cost:.0%} of the last model's, "
                f"against {now}. A student gains less from each further row, and one fit differs from another by "
                "some points."
            )
        forecast = summary.alternatives and self.pays and not any(s.student for s in self.fit.cascade.fitted.stages)
        return "Four times the rows would lower the cost by under one point." if forecast else None

    def labels(self) -> Table | None:
        labels = self.summary.expected.labels
        if not labels or not self.pays or self.summary.expected.fields:
            return None
        _, rows = label_table(labels, {floor.label for floor in self.summary.target.floors})
        cells = [
            [name, size, f"{was} → {recall}", f"{before} → {precision}"]
            for name, size, recall, was, precision, before in rows
        ]
        return ["label", "rows", "recall", "precision"], cells

    def fields(self) -> Table | None:
        fields = self.summary.expected.fields
        return field_table(fields) if fields and self.pays else None

    def latency(self) -> Table | None:
        """The cascade is replayed with seconds as its cost."""
        tested = self.fit.tested
        seconds = np.stack([outputs.costs("seconds", None) for outputs in tested.outputs])
        ours = ReplayRunner(replace(tested, cost=seconds, unit="seconds")).outcome(self.fit.cascade.fitted.stages)
        sides = {"the cascade": ours.decisions.cost, f"{tested.models[-1].name} alone": seconds[-1]}
        timed = ~np.isnan(ours.decisions.cost + seconds[-1])
        if timed.mean() < TIMED_SHARE:
            return None
        rows = [
            [
                who,
                *(
                    format_cost(value, "seconds")
                    for value in (times[timed].mean(), *np.quantile(times[timed], [0.5, 0.95]))
                ),
            ]
            for who, times in sides.items()
        ]
        return ["", "mean", "median", "95%"], rows

    @cached_property
    def worse(self) -> list[Worse]:
        return worse_answers(self.fit)

    def changes(self) -> str:
        tested = self.fit.tested
        change = self.fit.outcome.quality - tested.quality[-1]
        rows = count(len(tested), "test row")
        if tested.measures_agreement_with_last:
            return (
                f"The cascade's answer differs from the last model's on {(change < 0).sum():,} of the {rows}. There "
                "are no references, so either may be the right one."
            )
        return f"Of the {rows}, the cascade does worse on {(change < 0).sum():,} and better on {(change > 0).sum():,}."

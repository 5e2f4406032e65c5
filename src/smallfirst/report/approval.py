"""What someone who approves a cascade wants to know, worked out from the rows that tested it."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from smallfirst.cascade.answer_cache import CACHE
from smallfirst.cascade.field_metrics import field_table
from smallfirst.cascade.fit_summary import FitSummary, MonthlyCost
from smallfirst.cascade.label_metrics import label_table
from smallfirst.cascade.replay_runner import ReplayRunner
from smallfirst.core.formatting import count, percent, rounded_share, shown
from smallfirst.core.money_formatting import format_cost, format_spent, format_total
from smallfirst.fitting.fit_cascade import FitResult
from smallfirst.report.report_examples import Worse, worse_answers
from smallfirst.students.student_engine import STUDENT

Table = tuple[list[str], list[list[str]]]

PER = 1000  # inputs, where the user gives no volume
WORTH_MORE_ROWS = 0.02  # of the last model's cost
TIMED_SHARE = 0.9  # of the rows; with fewer times, percentiles could mislead


@dataclass(frozen=True)
class Bar:
    name: str
    cost: float  # as a share of the last model's
    saving: str
    chosen: bool


@dataclass(frozen=True)
class Approval:
    """`with_fewer` is what the same settings find on a part of the rows. `fit_flags` make one that was not saved."""

    fit: FitResult
    warnings: Sequence[str]
    with_fewer: FitSummary | None = None
    saved_at: Path | None = None
    fit_flags: Sequence[str] | None = None

    @property
    def summary(self) -> FitSummary:
        return self.fit.cascade.fitted.summary

    @property
    def pays(self) -> bool:
        return self.summary.verdict in ("cascade", "single-model")

    @property
    def totals(self) -> MonthlyCost:
        return self.summary.monthly or MonthlyCost.of(self.summary.expected, PER)

    @property
    def period(self) -> str:
        return "a month" if self.summary.monthly else f"per {PER:,} inputs"

    def _total(self, cost: float) -> str:
        unit = self.summary.expected.cost_unit or "money"
        return format_total(cost, unit) if self.summary.monthly else format_spent(cost, unit)

    def heading(self) -> str:
        expected = self.summary.expected
        saving = 1 - (expected.relative_cost or 0)
        change = f"saves {rounded_share(saving)}" if saving >= 0 else f"costs {-saving:.0%} more"
        keep = f"Keep {expected.large_model}"
        advice = "Recommended"
        if self.warnings or saving <= 0 or not self.summary.target.confidence:
            advice = "Read on before you switch"
        return {
            "cascade": f"{advice}: a cascade {change}",
            "single-model": f"{advice}: {expected.stages[0].model} alone is enough, and {change}",
            "does-not-pay": f"{keep}: a cascade does not pay here",
            "too-few-rows": f"{keep} for now: there are too few rows to promise that a cascade pays",
            "needs-review": f"{keep} for now: some rows need your review first",
            "out-of-reach": f"{keep}: the target is out of reach",
        }[self.summary.verdict]

    def money(self) -> str:
        unit, totals = self.summary.expected.cost_unit, self.totals
        if self.summary.monthly:
            return totals.sentence(unit)
        verb = "take" if unit == "seconds" else "cost"
        cost, large = (self._total(total) for total in (totals.cost, totals.large_cost))
        return f"{PER:,} inputs {verb} {cost} in place of {large}."

    def how_it_works(self) -> str:
        expected = self.summary.expected
        large = expected.large_model
        early = [stage for stage in expected.stages if stage.model != large]
        cached = f" A cache answers the {expected.cached:.0%} that repeat an earlier one." if expected.cached else ""
        if not early:
            return f"{large} still gives every answer.{cached}"
        taught = f"a student, which is a tiny model that learned from the answers of {large},"
        who = " and ".join(taught if stage.model == STUDENT else stage.model for stage in early)
        share = sum(stage.answers for stage in early)
        rest = f", and passes the hard ones on to {large}" if share < 1 - (expected.cached or 0) - 1e-9 else ""
        first = "Something cheap answers first. That is called a cascade. " * (len(expected.stages) > 1)
        verb = "answers" if len(early) == 1 else "answer"
        return f"{first}Here {who} {verb} {rounded_share(share)} of the inputs{rest}.{cached}"

    def promise(self) -> str:
        return self.summary.headline().replace(" was written", " remains")

    def next_step(self) -> tuple[str, str | None]:
        """A sentence, and the command that it leads up to."""
        summary, recording = self.summary, self.fit.tested.path
        if summary.verdict == "too-few-rows":
            return f"Record about {summary.rows_needed:,} rows, and fit again.", None
        if summary.verdict == "needs-review":
            return "Fill in the review, and repeat the command that wrote this report.", None
        if not self.pays:
            saves = [other for other in summary.alternatives if other.relative_cost < 1 - WORTH_MORE_ROWS]
            if best := max(saves, key=lambda other: other.keep, default=None):
                return (
                    f"A lower promise would save {1 - best.relative_cost:.0%}: fit again with --keep {best.keep:g}.",
                    None,
                )
            return "Record a cheaper model that comes closer, or more rows, and fit again.", None
        if self.fit_flags is not None and recording:
            command = [
                "smallfirst",
                "fit",
                str(recording),
                *self.fit_flags,
                "-o",
                f"{recording.resolve().name}.cascade",
            ]
            return "This saves the cascade, so that you can run or serve it:", shlex.join(command)
        if not self.saved_at:
            return "Save the cascade, and then run it on a file, serve it, or call it from Python.", None
        stages = [*self.fit.cascade.fitted.stages, summary.large_stage]
        unplaced = " and ".join(dict.fromkeys(stage.model for stage in stages if not stage.signature))
        flags = ["-c", "models.toml"] if unplaced else []
        placing = f"Say in models.toml where {unplaced} can be reached. " * bool(unplaced)
        sentence = f"{placing}Run this, and point your application's base URL at it. It audits 2% of the answers:"
        return sentence, shlex.join(["smallfirst", "serve", str(self.saved_at), *flags, "--audit", "0.02"])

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
            "the cascade": (expected.quality, self.totals.cost),
            f"{expected.large_model} alone": (expected.large_quality, self.totals.large_cost),
        }
        rows = [[who, f"{mean:.3f}", self._total(cost)] for who, (mean, cost) in sides.items()]
        measure = "1 − WER" if self.fit.tested.weighted else self.fit.tested.measure
        return ["", measure, f"cost {self.period}"], rows

    def by_keep(self) -> list[Bar]:
        summary = self.summary
        costs = {other.keep: other.relative_cost for other in summary.alternatives}
        chosen = summary.target.value if summary.target.kind == "keep" else None
        if costs and chosen:
            costs[chosen] = summary.expected.relative_cost or 0.0
        large = self.totals.large_cost
        return [
            Bar(percent(keep), cost, self._total(max(1 - cost, 0) * large), keep == chosen)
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
            helped = cost - (summary.expected.relative_cost or 0) >= WORTH_MORE_ROWS
            return (
                f"{'Probably, though each further row helps less' if helped else 'Probably little'}. A fit on "
                f"{fewer.rows:,} of the rows costs {cost:.0%} of the last model's, against {now}. One fit differs "
                "from another by some points."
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
        worse, better = int((change < 0).sum()), int((change > 0).sum())
        if not worse + better:
            return f"No answer got worse on the {rows}, though a few may on other inputs."
        if not tested.measures_agreement_with_last:
            return f"Of the {rows}, the cascade does worse on {worse:,} and better on {better:,}."
        if tested.measure != "agreement":
            return f"By {tested.measure}, the answer is worse than the last model's on {worse:,} of the {rows}."
        return (
            f"{worse / len(tested):.1%} of the answers change: the cascade's answer differs from the last model's "
            f"on {worse:,} of the {rows}. Either may be the right one."
        )

"""What `fit` found, as JSON and in plain words."""

import math
import textwrap
from collections.abc import Sequence
from typing import Literal

from smallfirst.cascade.answer_cache import CACHE
from smallfirst.cascade.field_metrics import BlockingFields
from smallfirst.cascade.measurement import Measurement
from smallfirst.cascade.stage import Stage
from smallfirst.cascade.target import Target
from smallfirst.core.files import Stored
from smallfirst.core.formatting import count, percent, rounded_share, shown, table
from smallfirst.core.model_signature import Signature
from smallfirst.core.money_formatting import format_total
from smallfirst.core.prices import CostUnit, Prices
from smallfirst.recording.unusable_rows import LeftOut
from smallfirst.rules.agreement import SecondOpinion
from smallfirst.rules.proxy_router import RouteOnly
from smallfirst.task.answer_fields import rules_in_words
from smallfirst.task.answer_types import measure_name

Verdict = Literal["cascade", "single-model", "does-not-pay", "too-few-rows", "needs-review", "out-of-reach"]
Safeguard = Literal["rare-labels", "burst"]
EACH_STEP = (
    "The promise is about each step, given the steps before it. That is not success at the whole task: after one "
    "different step, a conversation may take longer or end otherwise."
)
UNLIKE = "differ from the recorded ones in their fixed text, tools, response format or turns"


class Alternative(Stored):
    """What another `--keep` would cost, as a share of the last model's cost."""

    keep: float
    relative_cost: float
    models: tuple[str, ...]


class Forecast(Stored):
    """About what `fit` would find with more rows of the same traffic. It is no promise."""

    rows: int
    relative_cost: float


class Review(Stored):
    """The test rows on which the answers differ. `drop` is the cascade's loss of accuracy, once all are judged."""

    file: str
    rows: int
    unfilled: int
    drop: float | None = None


class Repeatability(Stored):
    """How often a second answer of the last model's to one request was the same as its first."""

    rows: int
    agreement: float


class Inheritance(Stored):
    """Of the `offered` earlier rows, the student learned from `used`. It defers the `unconfirmed` labels."""

    offered: int
    used: int
    unconfirmed: int = 0

    def __str__(self) -> str:
        if not self.used:
            return f"The {count(self.offered, 'earlier row')} did not help, so the student learned from none of them."
        text = f"The student also learned from {self.used:,} of the {count(self.offered, 'earlier row')}."
        return text + f" It defers {count(self.unconfirmed, 'label')} that the new rows do not confirm." * bool(
            self.unconfirmed
        )


class MonthlyCost(Stored):
    """The costs of `volume` inputs a month, in the cascade's unit."""

    volume: int
    cost: float
    large_cost: float
    saving: float

    @classmethod
    def of(cls, expected: Measurement, volume: int) -> "MonthlyCost":
        cost = volume * (expected.cost or 0.0)
        large_cost = volume * (expected.large_cost or 0.0)
        return cls(volume=volume, cost=cost, large_cost=large_cost, saving=large_cost - cost)

    def sentence(self, unit: CostUnit | None) -> str:
        cost, large, change = (format_total(total, unit) for total in (self.cost, self.large_cost, abs(self.saving)))
        if not self.saving:
            return f"{count(self.volume, 'input')} a month cost {cost}, as they do now."
        way = "less" if self.saving > 0 else "more"
        return f"{count(self.volume, 'input')} a month cost {cost} in place of {large}: {change} {way}."


class FitSummary(Stored):
    verdict: Verdict
    target: Target
    expected: Measurement
    rows: int
    learning_rows: int
    rows_needed: int | None = None
    large_signature: Signature | None = None
    large_prices: Prices | None = None
    spared_cost: float | None = None  # the large model's mean on the rows that never reached it
    labels: tuple[str, ...] = ()  # of the metric choice
    alternatives: tuple[Alternative, ...] = ()
    repeated_share: float = 0.0  # of the test rows: those whose input is also a learning row's
    tested_inputs: int | None = None  # the distinct ones among the test rows
    left_out: LeftOut = LeftOut()
    unfit_rows: int = 0  # that were left out, since their prompts do not fit the task
    held_back_by: Safeguard | None = None  # why a cheaper chain that kept the promise was not taken
    blocking_fields: BlockingFields | None = None
    repeatability: Repeatability | None = None
    always_defer: tuple[str, ...] = ()
    keeps_conversations: bool = False
    calls_tools: bool = False  # in conversations of several steps
    learned_from: Inheritance | None = None
    more_rows: Forecast | None = None
    review: Review | None = None
    monthly: MonthlyCost | None = None

    @property
    def promised_agreement(self) -> float | None:
        """With the large model. Only such a promise can be audited without references."""
        if not self.target.confidence or self.review or self.expected.agreement_with != self.expected.large_model:
            return None
        return self.target.factor - self.target.allowance

    @property
    def large_stage(self) -> Stage:
        return Stage(self.expected.large_model, self.large_signature, self.large_prices)

    def headline(self) -> str:
        expected, target = self.expected, self.target
        large, first = expected.large_model, expected.stages[0].model
        relative = expected.relative_cost or 0.0
        price = f"saves {rounded_share(1 - relative)} of" if relative <= 1 else f"adds {relative - 1:.0%} to"
        who = "The cascade" if self.verdict == "cascade" else f"{first} alone"
        if target.confidence is None:
            limit = f"{percent(target.value)} " + ("deferred" if target.kind == "defer" else f"of the cost of {large}")
            if self.verdict == "does-not-pay":
                return f"Nothing within {limit} is as good as {large} alone, so that is what was written."
            return f"{who} is the best found within {limit}. It {price} the cost of {large}. This is no promise."
        agreement_with = None if self.review else expected.agreement_with
        promise, sure = target.promise(large, agreement_with, expected.metric), percent(target.confidence)
        if expected.cached is not None and first == large:
            return (
                f"A cache {price} the cost of {large}, since {expected.cached:.0%} of the requests repeat an earlier "
                "one. It gives the answer that the model gave then. Nothing else found here saves more."
            )
        if self.verdict == "needs-review" and (review := self.review):
            return (
                f"The answers differ on {review.rows:,} of the {count(expected.rows, 'test row')}, and only those need "
                f"you: {review.unfilled:,} are open. In {review.file}, fill in `reference` with the right answer, "
                f"or with first, second, both or neither. Then repeat this command. {large} alone was written."
            )
        if self.verdict == "out-of-reach":
            return f"Nothing found here keeps {promise}: {large} itself falls short of that. It alone was written."
        if self.verdict == "does-not-pay":
            if self.held_back_by:
                return f"A cheaper cascade keeps {promise}, but {self.harm}. {large} alone was written."
            return f"No cascade found here keeps {promise} and costs less. {large} alone was written.{self._scarce()}"
        if self.verdict == "too-few-rows":
            return (
                f"{count(self.rows, 'row')} cannot show, with {sure} confidence, that "
                f"anything cheaper keeps {promise}. About {self.rows_needed:,} would do. {large} alone was written."
            )
        learned = f" It was trained on {count(self.learning_rows, 'other row')}." if self.learning_rows else ""
        measure = measure_name(expected.metric, agreement_with)
        ruled = f" Here {words}." if (words := rules_in_words(expected.field_rules)) else ""
        spare = f" It does without {large}." if self.verdict == "cascade" and expected.stages[-1].model != large else ""
        return (
            f"{who} keeps {promise}, and {price} its cost. That {measure} is promised with {sure} confidence, "
            f"on traffic like its test set of {count(expected.rows, 'row')}.{learned}{self._outside()}{spare}{ruled}"
        )

    def remarks(self) -> list[str]:
        """What limits the saving."""
        large = self.expected.large_model
        said = [str(self.blocking_fields)] if self.blocking_fields else []
        if (own := self.repeatability) and own.agreement < (self.promised_agreement or 0):
            reachable = math.floor(own.agreement * 20) / 20
            said.append(
                f"{large} repeats its own answer on only {own.agreement:.0%} of {count(own.rows, 'row')} that it was "
                f"asked again, so it would itself miss {percent(self.promised_agreement or 0)} on a second call. A "
                f"cascade can keep that only by leaving it the inputs on which it wavers. --keep {reachable:g} asks "
                "for about as much as it gives itself."
            )
        if self.always_defer:
            said.append(f"Only {large} may answer {', '.join(self.always_defer)}.")
        if self.keeps_conversations:
            said.append(
                f"A conversation that reaches {large} stays with it, since its prompt cache makes that cheaper."
            )
        if self.calls_tools and self.expected.stages[0].model != large:
            said.append(EACH_STEP)
        return said + [str(self.learned_from)] * bool(self.learned_from)

    @property
    def harm(self) -> str:
        """What the chain that was held back would do."""
        if self.held_back_by == "burst":
            return "only because some periods of the traffic were much easier than the others"
        return f"the labels' mean recall would fall below {percent(self.target.mean_recall)} of the last model's"

    def _scarce(self) -> str:
        labels = self.expected.labels or {}
        rows = {floor.label: labels[floor.label].rows for floor in self.target.floors if floor.label in labels}
        if not rows:
            return ""
        label = min(rows, key=rows.__getitem__)
        return f" Only {count(rows[label], 'test row')} can show that for {label!r}, so more rows may help."

    def _outside(self) -> str:
        if not self.left_out.total:
            return ""
        return f" The promise does not cover inputs like the {self.left_out.describe(self.expected.large_model)}."

    def _repeats(self) -> str | None:
        tested = self.expected.rows
        if self.repeated_share:
            share = f"{self.repeated_share:.0%}" if self.repeated_share >= 0.01 else "Under 1%"
            fact = f"{share} of the test rows repeat a learned input."
        elif self.tested_inputs and self.tested_inputs < tested:
            fact = f"The {tested:,} test rows hold {count(self.tested_inputs, 'distinct input')}."
        else:
            return None
        return f"{fact} That is right for traffic. If the repeats are mere copies, fit with --distinct."

    def text(self, stages: Sequence[Stage]) -> str:
        rows = []
        for stage, share in zip(stages, self.expected.stages, strict=True):
            if stage.skip and (proxy := self.expected.proxy):
                rule = [f"proxy: {stage.skip.router.target}", f"{stage.skip.threshold.score:.4g}"]
                rows.append(
                    [f"(skips {proxy.skips:.1%})", *rule, f"{proxy.sees:.1%}", "", shown(proxy.cost_share, ".1%")]
                )
            if (cached := self.expected.cached) is not None and stage is stages[-1]:
                rows.append([CACHE, "the same request", "", f"{share.sees + cached:.1%}", f"{cached:.1%}", "0.0%"])
            rule = ["", ""]
            if stage.rule and stage.threshold and not isinstance(stage.rule, RouteOnly):
                rule = [
                    stage.rule_in_words,
                    "" if isinstance(stage.rule, SecondOpinion) else f"{stage.threshold.score:.4g}",
                ]
            rows.append(
                [stage.model, *rule, f"{share.sees:.1%}", f"{share.answers:.1%}", shown(share.cost_share, ".1%")]
            )
        parts = [
            f"Verdict: {self.verdict}\n" + textwrap.fill(self.headline(), 100, break_on_hyphens=False),
            table(["model", "rule", "defers below", "sees", "answers", "share of cost"], rows, left=2),
            self.expected.text(self.target.floors),
            *(textwrap.fill(remark, 100, break_on_hyphens=False) for remark in self.remarks()),
            *([self.monthly.sentence(self.expected.cost_unit)] if self.monthly else []),
        ]
        for stage in stages:
            for label, threshold in stage.to_dict().get("thresholds", {}).items():
                parts.append(f"Where {stage.model} answers {label!r}, it defers below {threshold:.4g} instead.")
            if stage.student:
                price = stage.prices.per_hour if stage.prices and self.expected.cost_unit == "money" else None
                parts.append(textwrap.fill(stage.student.described(price), 100, break_on_hyphens=False))
        if self.review and self.review.drop is not None:
            parts.append(f"By your review of {self.review.rows:,} rows, accuracy changes by {-self.review.drop:+.3f}.")
        if more := self.more_rows:
            parts.append(
                f"More rows would save more: a cost ratio of about {more.relative_cost:.0%} with {more.rows:,} rows."
            )
        if self.held_back_by and self.verdict != "does-not-pay":
            parts.append(textwrap.fill(f"A cheaper cascade keeps the promise too, but {self.harm}.", 100))
        if self.unfit_rows:
            unfit = f"These figures leave out {count(self.unfit_rows, 'row')} that {UNLIKE}."
            parts.append(textwrap.fill(f"{unfit} Such requests go to {self.expected.large_model}.", 100))
        if repeats := self._repeats():
            parts.append(textwrap.fill(repeats, 100, break_on_hyphens=False))
        if self.alternatives:
            rows = [
                [f"--keep {other.keep:g}", " > ".join(other.models), f"{other.relative_cost:.1%}"]
                for other in self.alternatives
            ]
            parts.append(table(["other targets", "models", "cost ratio"], rows, left=2))
        return "\n\n".join(parts)

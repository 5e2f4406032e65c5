"""A cascade's quality and cost on some rows, as `fit` and `check` give them."""

from collections.abc import Sequence

import numpy as np

from smallfirst.cascade.answer_cache import repeats_of
from smallfirst.cascade.field_metrics import FieldComparison, FieldFigures, field_text
from smallfirst.cascade.label_metrics import LabelFigures, by_label, given_labels, label_text
from smallfirst.cascade.replay_runner import Outcome
from smallfirst.cascade.stage import Stage
from smallfirst.cascade.target import Floor
from smallfirst.core.files import Stored
from smallfirst.core.formatting import count, shown, table
from smallfirst.core.money_formatting import format_cost
from smallfirst.core.prices import CostUnit
from smallfirst.core.tabular import Tables
from smallfirst.metrics.label_answers import labelled
from smallfirst.recording.replay import Replay
from smallfirst.students.student_engine import STUDENT
from smallfirst.task.answer_types import measure_name


class StageShare(Stored):
    model: str
    sees: float
    answers: float
    cost_share: float | None


class ProxyShare(Stored):
    """`seconds` is for each input that it scores. Where costs are money and it has no price, they hold none of it."""

    sees: float
    skips: float
    seconds: float
    cost_share: float | None


class Measurement(Stored):
    """Means for each example. "large" is the last model that the cascade was fitted on, alone.

    Under WER a quality is 1 minus the WER of the whole corpus.
    """

    rows: int
    quality: float
    cost: float | None
    deferral_rate: float
    large_model: str
    large_quality: float
    large_cost: float | None
    cost_unit: CostUnit | None
    metric: str | None
    agreement_with: str | None
    missing_signals: int
    stages: tuple[StageShare, ...]
    proxy: ProxyShare | None = None
    labels: dict[str, LabelFigures] | None = None
    fields: dict[str, FieldFigures] | None = None
    field_rules: dict[str, str] = {}
    cached: float | None = None  # the share of the rows that the cache answers, where there is one
    unfit: int = 0  # rows that do not fit the task, and went straight to the large model

    @property
    def measure(self) -> str:
        return measure_name(self.metric, self.agreement_with)

    @classmethod
    def of(
        cls, stages: Sequence[Stage], outcome: Outcome, replay: Replay, floors: bool = False, caches: bool = False
    ) -> "Measurement":
        """The replay's last model is the large one. With `floors`, even rare answers are taken as labels."""
        labels = labelled(replay, required=floors)
        by_field = FieldComparison.of(replay)
        answer_type = replay.manifest.scoring.answer_type
        decisions = outcome.decisions
        by_last = np.array([model == replay.models[-1].name for model in decisions.models])
        cached = repeats_of(replay) & by_last[decisions.stage] & caches
        costs = np.where(by_last[:, None] & cached, 0.0, decisions.costs)
        cost = float((costs.sum(axis=0) + decisions.routing).mean()) if replay.unit else None
        shares = [
            StageShare(
                model=stage.model,
                sees=float((decisions.seen[index] - cached.sum() * by_last[index]) / len(replay)),
                answers=float(np.mean((decisions.stage == index) & ~cached)),
                cost_share=float(costs[index].mean()) / cost if cost else None,
            )
            for index, stage in enumerate(stages)
        ]
        proxy = None
        for index, stage in enumerate(stages):
            if stage.skip:
                counted = cost and (replay.unit == "seconds" or stage.skip.router.price is not None)
                proxy = ProxyShare(
                    sees=float(np.mean(decisions.stage >= index)),
                    skips=float(((decisions.stage >= index).sum() - decisions.seen[index]) / len(replay)),
                    seconds=float(replay.proxy_seconds.mean()),
                    cost_share=float(decisions.routing.mean() / cost) if cost and counted else None,
                )
        return cls(
            rows=len(replay),
            quality=float(replay.credit_for(outcome.quality, outcome.value).mean()),
            cost=cost,
            deferral_rate=float(np.mean(decisions.stage > 0)),
            large_model=replay.models[-1].name,
            large_quality=float(replay.credit[-1].mean()),
            large_cost=float(replay.cost[-1].mean()) if replay.unit else None,
            cost_unit=replay.unit,
            metric=replay.manifest.scoring.metric,
            agreement_with=replay.manifest.scoring.agreement_with,
            missing_signals=decisions.missing,
            unfit=decisions.bypassed,
            cached=float(cached.mean()) if caches else None,
            stages=tuple(shares),
            proxy=proxy,
            labels=by_label(labels, given_labels(labels, stages, outcome, replay)) if labels else None,
            fields=by_field.figures(outcome) if by_field else None,
            field_rules=answer_type.fields if answer_type else {},
        )

    @property
    def relative_cost(self) -> float | None:
        return self.cost / self.large_cost if self.cost is not None and self.large_cost else None

    def tables(self) -> Tables:
        measure = self.measure
        means = [
            {"who": "this cascade", measure: self.quality, "cost": self.cost, "deferred": self.deferral_rate},
            {
                "who": f"{self.large_model} alone",
                measure: self.large_quality,
                "cost": self.large_cost,
                "deferred": None,
            },
        ]
        labels = [{"label": name, **figures.model_dump()} for name, figures in (self.labels or {}).items()]
        fields = [{"field": name, **figures.model_dump()} for name, figures in (self.fields or {}).items()]
        return {"means": means.copy, "labels": labels.copy} | ({"fields": fields.copy} if fields else {})

    def __str__(self) -> str:
        return self.text()

    def text(self, floors: Sequence[Floor] = ()) -> str:
        measure = self.measure
        if self.metric and not self.agreement_with:
            measure += f" ({self.metric})".replace("(wer", "(1 - wer")
        kept = self.quality / self.large_quality if self.large_quality else None
        ours, large = (
            "-" if cost is None or not self.cost_unit else format_cost(cost, self.cost_unit)
            for cost in (self.cost, self.large_cost)
        )
        rows = [
            ["this cascade", f"{self.quality:.3f}", ours, f"{self.deferral_rate:.1%}"],
            [f"{self.large_model} alone", f"{self.large_quality:.3f}", large, ""],
            ["ratio", shown(kept, ".1%"), shown(self.relative_cost, ".1%"), ""],
        ]
        text = table([f"on {count(self.rows, 'row')}", measure, "cost", "deferred"], rows)
        if self.missing_signals:
            taught = any(stage.model == STUDENT for stage in self.stages)
            why = "as unfamiliar, too rare to learn, or without a signal" if taught else "for want of a signal"
            text += f"\n{count(self.missing_signals, 'output')} deferred {why}."
        if self.unfit:
            text += f"\n{count(self.unfit, 'row')} did not fit the task, and went straight to {self.large_model}."
        if self.proxy and self.proxy.cost_share is None:
            seconds = format_cost(self.proxy.seconds, "seconds")
            text += f"\nBeside that cost, the proxy takes {seconds} for each input. Price it with `fit --proxy-cost`."
        if self.fields and self.stages[0].model != self.large_model:
            text += "\n\n" + field_text(self.fields)
        elif self.labels:
            text += "\n\n" + label_text(self.labels, {floor.label for floor in floors})
        return text

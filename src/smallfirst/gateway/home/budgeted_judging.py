"""Under --max-spend, the controller judges the audits, so that the replicas cannot pass the budget between them."""

import math
from collections.abc import Sequence
from dataclasses import replace

from smallfirst.cascade import cascade_file
from smallfirst.core.spending import Spending
from smallfirst.gateway.home.daily_budget import DailyBudget
from smallfirst.gateway.home.home_store import HomeStore
from smallfirst.gateway.home.task_state import TaskState
from smallfirst.gateway.traffic_recorder import TrafficRow
from smallfirst.jobs.record.quality_scoring import MetricContext
from smallfirst.metrics.metric import Metric
from smallfirst.metrics.metric_registry import make_metric
from smallfirst.metrics.structured import measure
from smallfirst.models.hosted_models import with_own_judge
from smallfirst.task.answer_types import answer_of


class BudgetedJudging:
    def __init__(self, home: HomeStore, means: MetricContext, budget: DailyBudget) -> None:
        self._home = home
        self._means = means
        self._budget = budget
        self._judges: dict[str, tuple[str, Metric, Spending]] = {}  # by task, each with its cascade

    def judged(self, task: str, state: TaskState, rows: Sequence[TrafficRow]) -> list[TrafficRow]:
        """A batch that the budget does not cover stays unjudged as a whole, or the free verdicts would stand for it."""
        serving = state.serving
        name = serving and (self._home.about.settings(task).metric or serving.metric)
        if not serving or not name or not self._home.about.is_budgeted(name):
            return list(rows)
        audits = [
            row for row in rows if row.random and row.fits and row.served_by == serving.cascade and not row.large.error
        ]
        if not audits or not (left := self._budget.left("judge_cost")):
            return list(rows)
        metric, spending = self._judge(task, name, serving.cascade, state.model)
        spending.limit, spending.total, spending.unaffordable = left, 0.0, 0.0
        asked, answers = [row.request for row in audits], [row.answer or "" for row in audits]
        values = metric.quality(measure(metric, asked, answers, [[answer_of(row.large) or ""] for row in audits]))
        if spending.stopped:
            return list(rows)
        verdicts = {
            row.id: 0.0 if math.isnan(value) else float(value) for row, value in zip(audits, values, strict=True)
        }
        self._budget.add(task, {"audits": len(verdicts), "agreed": sum(verdicts.values())})
        return [
            replace(row, agreement=verdicts[row.id], measured_by=name) if row.id in verdicts else row for row in rows
        ]

    def _judge(self, task: str, name: str, cascade: str, key: str | None) -> tuple[Metric, Spending]:
        if task not in self._judges or self._judges[task][0] != cascade:
            fitted = cascade_file.load(self._home.cascade(task, cascade), (), unloaded_rules=True)
            last = self._home.about.last_model(key)
            config = with_own_judge(self._means.config or {}, name, fitted.task.model, last.signature, last.prices)
            spending = Spending(math.inf, on_spend=lambda cost: self._budget.add(task, {"judge_cost": cost}))
            metric = make_metric(name, (), self._means.device, config, spending, fitted.task.answer_type)
            self._judges[task] = cascade, metric, spending
        return self._judges[task][1:]

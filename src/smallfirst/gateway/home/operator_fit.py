"""`gateway fit`: an attempt that the operator asks for, in the operator's own process."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.formatting import count
from smallfirst.core.money_formatting import format_money
from smallfirst.core.spending import Spending
from smallfirst.gateway.home.auto_training import make_attempt, trial_means
from smallfirst.gateway.home.daily_budget import DailyBudget
from smallfirst.gateway.home.home_store import HomeStore, is_other
from smallfirst.gateway.home.operator_commands import changing
from smallfirst.models.engine import Hardware
from smallfirst.models.model_config import Config
from smallfirst.task.answer_fields import FieldRules

MIN_ROWS = 100


@dataclass(frozen=True)
class OperatorFit:
    models: Sequence[str] = ()
    max_spend: float | None = None
    config: Config = field(default_factory=dict)
    student: str = "auto"
    fields: FieldRules = field(default_factory=dict)


def fit_task(home: HomeStore, task: str, options: OperatorFit) -> tuple[bool, str]:
    """Whether a new cascade serves, and what was found. The attempt takes its share of the task's risk."""
    calls_models = bool(options.models) or options.max_spend is not None
    if calls_models and home.about.redacts:
        raise SmallfirstError("Cheaper models would be tested on redacted texts, and then sent whole ones.")
    budget = DailyBudget(home)
    spending = Spending(options.max_spend, on_spend=lambda cost: budget.add(name, {"trial_cost": cost}))
    with changing(home, task) as (_, name, state):
        if is_other(name) or state.rows < MIN_ROWS:
            raise SmallfirstError(f"{name} has {count(state.rows, 'recent row')}, and a fit needs {MIN_ROWS} or more.")
        goal = home.about.goal_of(name)
        attempt = state.model_copy().begin_attempt(goal)
        # The controller's attempt takes its number when it ends, and must not have the same.
        attempt = attempt.model_copy(update={"number": state.attempts + state.training})
        attempt = attempt.model_copy(update={"risk": goal.risk(attempt.number)})
        state.attempts += 1
    if options.fields:
        own = home.about.settings(name)
        ruled = own.model_copy(update={"fields": {**own.fields, **options.fields}})
        home.about = home.about.model_copy(update={"tasks": {**home.about.tasks, name: ruled}})
    means = trial_means(home, name, attempt, options.config, spending, Hardware())
    means = replace(means, named=[*dict.fromkeys([*means.named, *options.models])])
    found = make_attempt(home, name, attempt, options.student, means if calls_models else None)
    with changing(home, name) as (transaction, _, state):
        is_current = (state.since, state.tests_since) == (attempt.since, attempt.tests_since)
        switched = is_current and state.adopt(found, goal)
        verdict = "It now serves." if switched else "Nothing is switched on."
        if not is_current:
            verdict = "The task changed meanwhile, so that no longer counts."
        spent = f" Finding that out cost {format_money(spending.total)}." * bool(spending.total)
        said = f"{found.detail} {verdict}{spent}"
        cascade = found.serving.cascade if found.serving and switched else None
        transaction.note(name, "switched" if switched else "tried", f"The operator asked for a fit. {said}", cascade)
    if found.serving and found.serving.cascade not in state.cascades:
        shutil.rmtree(home.cascade(name, found.serving.cascade), ignore_errors=True)
    return switched, said

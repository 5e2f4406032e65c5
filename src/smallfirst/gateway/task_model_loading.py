"""Loading one task's models, and the parts that count and audit its requests."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from smallfirst.cascade.fitted_cascade import FittedCascade
from smallfirst.cascade.output_policy import Policy
from smallfirst.cascade.runtime.loaded_model import LoadedModel, ServingConfig
from smallfirst.cascade.runtime.model_resolution import cost_unit, resolved, warn_of_lacking_signals
from smallfirst.cascade.runtime.runner import Runner
from smallfirst.cascade.stage import Stage
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.model_signature import Decoding
from smallfirst.core.prices import CostUnit
from smallfirst.core.spending import Spending
from smallfirst.data.template import Template
from smallfirst.gateway.audits import Auditor, PendingAudits
from smallfirst.gateway.cost_and_drift import TaskMonitor
from smallfirst.gateway.prometheus import TaskCounters
from smallfirst.gateway.task_serving import ServedTask
from smallfirst.metrics.metric_registry import is_custom, make_metric
from smallfirst.models import engine_registry
from smallfirst.models.engine import Hardware
from smallfirst.models.hosted_models import with_own_judge
from smallfirst.models.model_config import Config
from smallfirst.task.answer_types import SAME
from smallfirst.task.prompt import Prompt
from smallfirst.task.task import Task


@dataclass(frozen=True)
class TaskConfig:
    """One task, before anything is loaded. Of bare stages, the last answers and the others are only audited.

    Audits of a cascade also run the models `beside` it.
    """

    served: FittedCascade | Sequence[Stage]
    audit: float = 0
    record_to: Path | None = None
    metric: str | None = None
    config: Config = field(default_factory=dict)
    hardware: Hardware = field(default_factory=Hardware)
    beside: Sequence[Stage] = ()
    # What bare stages keep of a cascade that served before:
    template: Template = field(default_factory=Template)
    prompt: Prompt | None = None
    unit: CostUnit | None = None
    always_defer: tuple[str, ...] = ()
    measures: bool = True  # the agreement of its audits, unless the home's controller does


def load_task(
    plan: TaskConfig, meters: TaskCounters, serving: ServingConfig, pending: PendingAudits, called: str
) -> ServedTask:
    """Tasks share their loaded models. Messages speak of it as `called`."""
    fitted = plan.served if isinstance(plan.served, FittedCascade) else None
    summary = fitted.summary if fitted else None
    if isinstance(plan.served, FittedCascade):
        stages = [resolved(stage, plan.config, plan.hardware) for stage in plan.served.stages]
        everyone = _with_others(stages, plan.served.summary.large_stage, plan)
        warn_of_lacking_signals(stages)
    else:
        stages = list(plan.served[-1:])
        everyone = list(plan.served if plan.audit else stages)
    unit = cost_unit(everyone, summary.expected.cost_unit if summary else plan.unit)
    monitor = TaskMonitor(called, fitted, unit, meters)
    task = fitted.task if fitted else Task(model=stages[-1].model)
    metric = None
    if plan.measures and (named := plan.metric or (_own_metric(fitted) if fitted and plan.audit else None)):
        # Without a cascade nothing is known of the answers, and a judge then sees all that differ.
        labels, answer_type = (summary.labels, task.answer_type) if summary else ((), None)
        spending = Spending(on_verdict=monitor.judged)
        last = everyone[-1]
        assert last.signature
        config = with_own_judge(plan.config, named, last.model, last.signature, last.prices)
        metric = make_metric(named, labels, plan.hardware.device, config, spending, answer_type)
        monitor.metric = named
    serving = replace(serving, count_estimate=lambda cost: meters.add(estimated=cost), count_tokens=meters.count_tokens)
    models = {stage.model: LoadedModel(stage, unit, plan.hardware, serving) for stage in everyone}
    policy = fitted.policy if fitted else Policy()
    policy = policy.model_copy(update={"always_defer": (*policy.always_defer, *plan.always_defer)})
    runner = Runner(stages, policy, task, models, plan.hardware)
    auditor = Auditor(plan.audit, list(models.values()), metric if fitted else None, monitor, pending)
    prompt = plan.prompt or (task.prompt if fitted else None)
    return ServedTask(meters.task, prompt, runner, fitted.template if fitted else plan.template, auditor, monitor)


def for_any_request(last: Stage) -> Stage:
    """A task's last model, without the system prompt, the choices and the settings of that task."""
    signature = last.signature
    assert signature
    changes: dict[str, object] = {"system": None}
    if signature.server:
        changes["decoding"] = Decoding(max_new_tokens=0, temperature=None)
    elif not engine_registry.engine_class(signature.engine).classifies:
        changes["decoding"] = signature.decoding.model_copy(update={"choices": Decoding().choices})
    return Stage(last.model, signature.model_copy(update=changes), last.prices)


def _with_others(stages: list[Stage], large: Stage, plan: TaskConfig) -> list[Stage]:
    """The stages, the models that only audits run, and last the large one, which takes whatever does not fit."""
    others = {stage.model: stage for stage in plan.beside}
    others[large.model] = large
    staged = [stage.model for stage in stages]
    added = [resolved(stage, plan.config, plan.hardware) for name, stage in others.items() if name not in staged]
    return sorted([*stages, *added], key=lambda stage: stage.model == large.model)


def _own_metric(fitted: FittedCascade) -> str:
    """A cascade's file may name a metric, but only the user can ask for their own code to run."""
    metric = (not fitted.task.caution and fitted.summary.expected.metric) or SAME
    if is_custom(metric):
        raise SmallfirstError(f"Audits would run the metric {metric}. If you trust it, say so with --metric {metric}.")
    return metric

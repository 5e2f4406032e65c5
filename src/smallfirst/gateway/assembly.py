"""Putting a gateway's tasks together."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path

from smallfirst.batch.scoring import Means
from smallfirst.cascade.fitted import Fitted
from smallfirst.cascade.model import Model, Serving
from smallfirst.cascade.placing import cost_unit, placed, warn_of_lacking_signals
from smallfirst.cascade.policy import Policy
from smallfirst.cascade.runner import Runner
from smallfirst.cascade.stage import Stage
from smallfirst.cascade.storage import identity
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.progress import log
from smallfirst.core.signature import Decoding
from smallfirst.core.spending import Spending
from smallfirst.data.template import Template
from smallfirst.engines import registry
from smallfirst.engines.base import Hardware
from smallfirst.engines.spec import Config
from smallfirst.gateway.audits import Auditor, Pending
from smallfirst.gateway.capture import Capture
from smallfirst.gateway.meters import Meters, TaskMeters
from smallfirst.gateway.monitor import Monitor
from smallfirst.gateway.recorder import Recorder, prepare
from smallfirst.gateway.serving import Served
from smallfirst.gateway.tasks import OTHER, Tasks
from smallfirst.metrics.registry import is_custom, make_metric
from smallfirst.recording.writer import Writer, writing
from smallfirst.task.answers import SAME
from smallfirst.task.task import Task


@dataclass(frozen=True)
class Plan:
    """One task, before anything is loaded. Of bare stages, the last answers and the others are only audited.

    Audits of a cascade also run the models `beside` it, and those of its recording.
    """

    served: Fitted | Sequence[Stage]
    audit: float = 0
    record_to: Path | None = None
    metric: str | None = None
    config: Config = field(default_factory=dict)
    hardware: Hardware = field(default_factory=Hardware)
    beside: Sequence[Stage] = ()
    template: Template = field(default_factory=Template)  # of bare stages


class Assembly:
    """Tasks share their models and meters. Recordings stay open as long as `stack`."""

    def __init__(self, meters: Meters, timeout: float, stack: ExitStack) -> None:
        self.meters = meters
        self.stack = stack
        self.pending = Pending()
        self.serving = Serving(timeout, lambda model, fault: meters.faults.labels(model, fault).inc())

    def tasks(self, named: Mapping[str, Plan], other: Plan | None) -> Tasks:
        """Without a plan for other requests, each last model of the named tasks takes them."""
        if other and not named:
            return Tasks([], [self._task("default", other, alone=True)])
        tasks = [self._task(name, plan) for name, plan in named.items()]
        _warn_of_unrecognisable(tasks)
        if other:
            return Tasks(tasks, [self._task(OTHER, other)])
        lasts = {task.last.name: (task.last.stage, named[task.name].hardware) for task in tasks}
        names = [OTHER, *(f"{OTHER}:{model}" for model in list(lasts)[1:])]
        plans = [Plan([for_any_request(stage)], hardware=hardware) for stage, hardware in lasts.values()]
        return Tasks(tasks, [self._task(name, plan) for name, plan in zip(names, plans, strict=True)])

    def _task(self, name: str, plan: Plan, alone: bool = False) -> Served:
        task = self.loaded(plan, TaskMeters(self.meters, name), alone)
        task.monitor.take_the_gauges()
        return task

    def loaded(self, plan: Plan, meters: TaskMeters, alone: bool = False) -> Served:
        fitted = plan.served if isinstance(plan.served, Fitted) else None
        summary = fitted.summary if fitted else None
        template = fitted.template if fitted else plan.template
        writer = self.stack.enter_context(writing(plan.record_to)) if plan.record_to else None
        if isinstance(plan.served, Fitted):
            stages = [placed(stage, plan.config, plan.hardware) for stage in plan.served.stages]
            everyone = _with_others(stages, plan.served.summary.large_stage, writer, plan)
            warn_of_lacking_signals(stages)
        else:
            stages = list(plan.served[-1:])
            everyone = list(plan.served if plan.audit else stages)
        unit = cost_unit(everyone, summary.expected.cost_unit if summary else None)
        monitor = Monitor("the cascade" if alone else f"the task {meters.task}", fitted, unit, meters)
        means = Means(device=plan.hardware.device, config=plan.config, spending=Spending(on_verdict=monitor.judged))
        task = fitted.task if fitted else Task(model=stages[-1].model)
        named = monitor.metric = plan.metric or (_own_metric(fitted) if fitted and plan.audit else None)
        labels = summary.labels if summary else ()
        # Without a cascade nothing is known of the answers, and a judge then sees all that differ.
        answer_type = task.answer_type if fitted else None
        metric = make_metric(named, labels, means.device, means.config, means.spending, answer_type) if named else None
        capture = None
        if writer:
            # A student belongs to its cascade. Fitting on this traffic trains a new one.
            prepare(writer, [stage for stage in everyone if not stage.student], template)
            # A metric that was picked for references must not pass for agreement.
            is_chosen = template.audio or (
                summary and summary.expected.agreement_with and named not in (SAME, "choice")
            )
            scored_by = plan.metric or (named if is_chosen else None)
            capture = Capture(Recorder(writer, scored_by, means, metric if scored_by == named else None), meters)
            self.stack.callback(capture.close)
        serving = replace(self.serving, count_estimate=lambda cost: meters.add(estimated=cost))
        models = {stage.model: Model(stage, unit, plan.hardware, serving) for stage in everyone}
        runner = Runner(stages, fitted.policy if fitted else Policy(), task, models, plan.hardware)
        auditor = Auditor(plan.audit, list(models.values()), metric if fitted else None, monitor, self.pending)
        auditor.sink = capture
        auditor.cascade = identity(fitted) if fitted else None
        return Served(meters.task, task.prompt if fitted else None, runner, template, auditor, monitor)


def for_any_request(last: Stage) -> Stage:
    """A task's last model, without the system prompt, the choices and the settings of that task."""
    signature = last.signature
    assert signature
    changes: dict[str, object] = {"system": None}
    if signature.server:
        changes["decoding"] = Decoding(max_new_tokens=0, temperature=None)
    elif not registry.engine_class(signature.engine).classifies:
        changes["decoding"] = signature.decoding.model_copy(update={"choices": Decoding().choices})
    return Stage(last.model, signature.model_copy(update=changes), last.prices)


def _warn_of_unrecognisable(tasks: Sequence[Served]) -> None:
    by_name = "by x-smallfirst-task, or as their model"
    for task in tasks:
        if not task.prompt or not task.prompt.variants:
            log.warning(f"The cascade of {task.name} does not know its requests. Fit it again, or name them {by_name}.")
    texts = {task.name: {one.fixed_text for one in task.prompt.variants or ()} for task in tasks if task.prompt}
    for one, other in combinations(texts, 2):
        if texts[one] & texts[other]:
            log.warning(f"Requests of {one} and {other} look alike. Name them {by_name}.")


def _with_others(stages: list[Stage], large: Stage, writer: Writer | None, plan: Plan) -> list[Stage]:
    """The stages, the models that only audits run, and last the large one, which takes whatever does not fit."""
    # A recording's row counts only where each of its models has an output.
    recorded = writer.manifest.models if writer and writer.manifest.traffic is not None else ()
    others = {model.name: Stage(model.name, model.signature, model.prices) for model in recorded}
    others |= {stage.model: stage for stage in plan.beside}
    others[large.model] = large
    staged = [stage.model for stage in stages]
    added = [placed(stage, plan.config, plan.hardware) for name, stage in others.items() if name not in staged]
    return sorted([*stages, *added], key=lambda stage: stage.model == large.model)


def _own_metric(fitted: Fitted) -> str:
    """A cascade's file may name a metric, but only the user can ask for their own code to run."""
    metric = (not fitted.task.caution and fitted.summary.expected.metric) or SAME
    if is_custom(metric):
        raise SmallfirstError(f"Audits would run the metric {metric}. If you trust it, say so with --metric {metric}.")
    return metric

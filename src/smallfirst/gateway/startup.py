"""Starting a gateway as a replica of its home: the one that --home names, or a temporary one."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations
from pathlib import Path

from smallfirst.cascade import cascade_file
from smallfirst.cascade.fitted_cascade import FittedCascade
from smallfirst.cascade.runtime.model_resolution import cost_unit, resolved
from smallfirst.cascade.stage import Stage
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.prices import CostUnit
from smallfirst.core.progress import log
from smallfirst.core.spending import Spending
from smallfirst.data.template import Template
from smallfirst.gateway.home.controller import Controller, ControllerConfig
from smallfirst.gateway.home.controller_process import ControllerProcess, ControllerThread
from smallfirst.gateway.home.home_config import MAX_SIZE, HomeConfig, HomeModel
from smallfirst.gateway.home.home_store import OTHER, HomeStore, TaskInfo, is_other, other_task, serving_of
from smallfirst.gateway.home.operator_commands import promote
from smallfirst.gateway.home.task_recordings import GivenRecording
from smallfirst.gateway.home.task_state import AutoConfig, TaskState
from smallfirst.gateway.large_models import other_models, with_last_model
from smallfirst.gateway.loaded_tasks import LoadedTasks
from smallfirst.gateway.prometheus import PrometheusMetrics
from smallfirst.gateway.redaction import Redaction
from smallfirst.gateway.replica import Replica
from smallfirst.gateway.task_model_loading import TaskConfig, for_any_request
from smallfirst.gateway.task_serving import ServedTask
from smallfirst.gateway.tracing import Tracing
from smallfirst.gateway.traffic_recorder import Recorder, prepare
from smallfirst.jobs.record.quality_scoring import MetricContext
from smallfirst.models.engine_registry import public_name
from smallfirst.models.model_config import TaskSettings
from smallfirst.recording.writer import existing_manifest, writing
from smallfirst.task.answer_types import SAME


@dataclass(frozen=True)
class HomeSettings:
    path: Path | None = None
    url: str | None = None
    goal: AutoConfig = field(default_factory=AutoConfig)
    retain: float | None = None
    redact: Callable[[str], str] | None = None
    webhook: str | None = None
    student: str = "auto"
    rules: Collection[str] = ()
    fields: Mapping[str, str] = field(default_factory=dict)
    by_task: Mapping[str, TaskSettings] = field(default_factory=dict)
    cache: bool = True
    max_size: float = MAX_SIZE
    config_file: Path | None = None
    planned_models: Sequence[HomeModel] = ()  # of a plan, which knows each task's model by its name


@dataclass(frozen=True)
class Startup:
    """`other` takes the requests of no named task. Without it, the named cascades' last models do."""

    named: Mapping[str, TaskConfig]
    other: TaskConfig | None
    settings: HomeSettings
    timeout: float
    tracing: Tracing | None

    @property
    def first(self) -> TaskConfig:
        return self.other or next(iter(self.named.values()))

    def replica(self, stack: ExitStack) -> Replica:
        first, settings = self.first, self.settings
        orders = ControllerConfig(
            config=first.config, device=first.hardware.device, student=settings.student, webhook=settings.webhook
        )
        meters = PrometheusMetrics(by_task=bool(self.named or settings.path))
        replica = (self._in_a_folder if settings.path else self._in_memory)(orders, meters, stack)
        stack.callback(replica.close)
        return replica

    def _in_a_folder(self, orders: ControllerConfig, meters: PrometheusMetrics, stack: ExitStack) -> Replica:
        settings = self.settings
        home, base = _lasting_home(self.first, settings, stack)
        for name, plan in self.named.items():
            assert isinstance(plan.served, FittedCascade)
            rows = plan.served.summary.rows if settings.planned_models else 0
            promote(home, name, plan.served, unless_known=True, rows=rows)
        redaction = Redaction(settings.redact) if settings.redact else None
        planner = partial(_stored_plan, home, base, settings.rules)
        tasks = LoadedTasks(home, planner, [OTHER], meters, self.timeout, self.tracing, redaction)
        tasks.follow(OTHER, TaskState())
        tasks.load(OTHER, base)  # so that a cheaper model which cannot load says so now
        return Replica(home, tasks, ControllerProcess(home, orders))

    def _in_memory(self, orders: ControllerConfig, meters: PrometheusMetrics, stack: ExitStack) -> Replica:
        named, other, first, settings = self.named, self.other, self.first, self.settings
        by_key = _by_key(settings.planned_models)
        others = {
            other_task(key): replace(first, served=[_stage(one)], audit=0, record_to=None)
            for key, one in by_key.items()
        }
        others = others or ({OTHER if named else "default": other} if other else _plans_of_last_models(named))
        home = HomeStore(None, _config([*by_key.values()][:1], [*by_key.values()][1:], "seconds", first, settings))
        plans = {
            name: _with_recorded_models(_with_settings(home, name, plan)) for name, plan in {**named, **others}.items()
        }
        tasks = LoadedTasks(home, partial(_given_plan, plans), list(others), meters, self.timeout, self.tracing)
        _add_given_tasks(home, tasks, plans)
        recordings = {
            task.name: _open(task, plans[task.name], stack) for task in tasks.all if plans[task.name].record_to
        }
        return Replica(home, tasks, ControllerThread(Controller(home, orders, stack, log.warning, recordings)))


def _lasting_home(plan: TaskConfig, settings: HomeSettings, stack: ExitStack) -> tuple[HomeStore, TaskConfig]:
    """With the plan of a task that has no cascade."""
    assert settings.path
    stages = [_last_model_of(plan)] if isinstance(plan.served, FittedCascade) else plan.served
    *earlier, last = [HomeModel(name=s.model, signature=s.signature, prices=s.prices) for s in stages if s.signature]
    last = next((one for one in settings.planned_models if one.name == last.name), last)
    models = [*(one for one in earlier if one.is_cheaper_than(last) is not False), last]
    unit = cost_unit(stages, None)
    others = other_models([*earlier, *settings.planned_models], last, plan.config, plan.hardware)
    others = [one for one in others if one.prices or unit != "money"]
    if settings.goal.max_spend and (unit != "money" or not last.signature.server):
        raise SmallfirstError("--max-spend counts money at a model's server. Give each model's prices with -c.")
    home = HomeStore.start(settings.path, _config(models, others, unit, plan, settings), settings.url)
    stack.callback(home.close)
    return home, replace(plan, served=[*map(_stage, home.about.models)], audit=1)


def _config(
    models: Sequence[HomeModel], others: Sequence[HomeModel], unit: CostUnit, plan: TaskConfig, settings: HomeSettings
) -> HomeConfig:
    return HomeConfig(
        models=tuple(models),
        others=tuple(others),
        unit=unit,
        goal=settings.goal,
        metric=plan.metric,
        fields=dict(settings.fields),
        tasks=dict(settings.by_task),
        retain=settings.retain,
        cache=settings.cache,
        redacts=bool(settings.redact),
        max_size=settings.max_size,
        config_file=str(settings.config_file.resolve()) if settings.config_file else None,
    )


def _by_key(models: Sequence[HomeModel]) -> dict[str | None, HomeModel]:
    return {model.name if place else None: model for place, model in enumerate(models)}


def _stage(model: HomeModel) -> Stage:
    return Stage(model.name, model.signature, model.prices)


def _with_settings(home: HomeStore, name: str, plan: TaskConfig) -> TaskConfig:
    settings = home.about.settings(name)
    own = plan.served.summary.expected.metric if isinstance(plan.served, FittedCascade) else None
    measures = not home.about.is_budgeted(settings.metric or own)
    metric = settings.metric if own or plan.metric or name in home.about.tasks else None
    return replace(plan, metric=metric, always_defer=settings.always_defer, measures=measures)


def _last_model_of(plan: TaskConfig) -> Stage:
    assert isinstance(plan.served, FittedCascade)
    return for_any_request(resolved(plan.served.summary.large_stage, plan.config, plan.hardware))


def _stored_plan(
    home: HomeStore, base: TaskConfig, rules: Collection[str], name: str, state: TaskState, _: ServedTask | None
) -> TaskConfig:
    """Whatever serves after a promoted cascade knows its requests by that one's prompt, and asks as that did."""
    *cheaper, last = map(_stage, home.about.models_of(state.model))
    own = {model.name: _stage(model) for model in home.about.models}
    stored = {key: cascade_file.load(home.cascade(name, key), rules) for key in {state.cascade, state.promoted} if key}
    template, prompt = Template(), None
    if state.promoted:
        framing = stored[state.promoted]
        template, prompt = framing.template, framing.task.prompt
        # One that was fitted on imported logs takes the model from the home.
        if (large := framing.summary.large_stage).signature:
            last = _at_the_server_of(last, replace(resolved(large, base.config, base.hardware), model=last.model))
    if not state.cascade:
        bare = [last] if is_other(name) else [*cheaper, last]
        return _with_settings(home, name, replace(base, served=bare, template=template, prompt=prompt))
    fitted = stored[state.cascade]
    stages = tuple(_at_the_server_of(own.get(stage.model), stage) for stage in fitted.stages)
    served = with_last_model(replace(fitted, stages=stages, template=template), last)
    return _with_settings(home, name, replace(base, served=served, beside=cheaper, prompt=prompt))


def _at_the_server_of(own: Stage | None, stage: Stage) -> Stage:
    """A cascade stores where its models were when it was fitted, and the home knows where they are now."""
    if not (own and own.signature and stage.signature) or own.signature.engine != stage.signature.engine:
        return stage
    return replace(stage, signature=stage.signature.model_copy(update={"server": own.signature.server}))


def _plans_of_last_models(named: Mapping[str, TaskConfig]) -> dict[str, TaskConfig]:
    lasts = {
        plan.served.summary.large_stage.model: plan for plan in named.values() if isinstance(plan.served, FittedCascade)
    }
    return {
        f"{OTHER}:{public_name(model)}" if number else OTHER: TaskConfig([_last_model_of(plan)], hardware=plan.hardware)
        for number, (model, plan) in enumerate(lasts.items())
    }


def _with_recorded_models(plan: TaskConfig) -> TaskConfig:
    """A recording's row counts only where each of its models has an output."""
    manifest = existing_manifest(plan.record_to) if plan.record_to else None
    models = manifest.models if manifest and manifest.traffic is not None else ()
    return replace(plan, beside=[Stage(model.name, model.signature, model.prices) for model in models])


def _given_plan(plans: Mapping[str, TaskConfig], name: str, _: TaskState, before: ServedTask | None) -> TaskConfig:
    """The only change that a temporary home makes to a task is to fall back."""
    plan = plans[name]
    if not before:
        return plan
    plan = replace(plan, served=before.recorded, audit=plan.audit if plan.record_to else 0)
    return replace(plan, template=before.template, prompt=before.prompt, unit=before.runner.unit)


def _add_given_tasks(home: HomeStore, tasks: LoadedTasks, plans: Mapping[str, TaskConfig]) -> None:
    for name, plan in plans.items():
        state = TaskState()
        if isinstance(plan.served, FittedCascade):
            state.serving = serving_of(plan.served, by_operator=True)
        if home.about.models:
            model = plan.served.task.model if isinstance(plan.served, FittedCascade) else plan.served[-1].model
            state.model = home.about.key_of(model)
        tasks.follow(name, state)
        with home.database.transaction() as transaction:
            transaction.create(name, state)
    home.given_tasks = {
        task.name: TaskInfo(task.last.name, task.runner.unit, plans[task.name].record_to) for task in tasks.all
    }
    _warn_of_unrecognisable(list(tasks.named.values()), bool(home.about.models))


def _open(task: ServedTask, plan: TaskConfig, stack: ExitStack) -> GivenRecording:
    assert plan.record_to
    writer = stack.enter_context(writing(plan.record_to))
    prepare(writer, task.recorded, task.template)
    audited_by = task.monitor.metric
    # A metric that was picked for references must not pass for agreement.
    is_of_agreement = isinstance(plan.served, FittedCascade) and plan.served.summary.expected.agreement_with
    is_chosen = plan.metric or task.template.audio or (is_of_agreement and audited_by not in (SAME, "choice"))
    means = MetricContext(
        device=plan.hardware.device, config=plan.config, spending=Spending(on_verdict=task.monitor.judged)
    )
    recorder = Recorder(writer, audited_by, means, task.auditor.metric) if is_chosen else Recorder(writer, None, means)
    return GivenRecording(recorder, task.monitor.meters)


def _warn_of_unrecognisable(tasks: Sequence[ServedTask], by_model: bool) -> None:
    by_name = "by x-smallfirst-task, or as their model"
    for task in tasks:
        if not task.prompt or not task.prompt.variants:
            log.warning(f"The cascade of {task.name} does not know its requests. Fit it again, or name them {by_name}.")
    texts = {task.name: {one.fixed_text for one in task.prompt.variants or ()} for task in tasks if task.prompt}
    models = {task.name: task.last.name for task in tasks}
    for one, other in combinations(texts, 2):
        if texts[one] & texts[other] and (models[one] == models[other] or not by_model):
            log.warning(f"Requests of {one} and {other} look alike. Name them {by_name}.")

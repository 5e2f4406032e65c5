"""A gateway's loaded tasks, which follow their states in the home, and which of them a call belongs to."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from smallfirst.cascade.runtime.loaded_model import ServingConfig
from smallfirst.core.request import Request
from smallfirst.gateway.audits import PendingAudits
from smallfirst.gateway.client_errors import ClientError
from smallfirst.gateway.home.home_store import MAX_TASKS, OTHER, HomeStore, task_name
from smallfirst.gateway.home.known_task_matching import Pattern, best_match
from smallfirst.gateway.home.outbox import Outbox, TaskSink
from smallfirst.gateway.home.task_state import TaskState
from smallfirst.gateway.prometheus import PrometheusMetrics, TaskCounters
from smallfirst.gateway.redaction import Redaction
from smallfirst.gateway.request_parsing import ClientCall
from smallfirst.gateway.task_model_loading import TaskConfig, load_task
from smallfirst.gateway.task_serving import ServedTask

# What a task in this state is to run, given what it runs now.
Planner = Callable[[str, TaskState, ServedTask | None], TaskConfig]


class LoadedTasks:
    """The `others` take what belongs to no `named` task. Requests under way keep a task as they found it."""

    def __init__(
        self,
        home: HomeStore,
        planner: Planner,
        others: Sequence[str],
        meters: PrometheusMetrics,
        timeout: float,
        redaction: Redaction | None = None,
    ) -> None:
        self.named: dict[str, ServedTask] = {}
        self.meters = meters
        self.outbox = Outbox()
        self.pending = PendingAudits()
        self._home = home
        self._planner = planner
        self._other_names = others
        self._others: dict[str, ServedTask] = {}
        self._serving = ServingConfig(timeout, lambda model, fault: meters.faults.labels(model, fault).inc())
        self._redaction = redaction
        self._promoted: dict[str, str | None] = {}
        self._patterns: dict[str, tuple[Pattern, ...]] = {}
        self._task_meters: dict[str, TaskCounters] = {}

    @property
    def all(self) -> list[ServedTask]:
        return [*self.named.values(), *self._others.values()]

    def of(self, call: ClientCall) -> ServedTask:
        if call.task is None:
            return self._called(call.model or "") or self._recognised(call.request) or self.other(call.model)
        if not self._home.is_temporary:  # under --home, a new name makes a task, while there is room
            name = task_name(call.task)
            if not name and call.task.strip().lower() != OTHER:
                raise ClientError(
                    400, "x-smallfirst-task cannot name a task. Use up to 64 letters, digits, dots, _ and -."
                )
            if name and name not in self.named and len(self.named) < MAX_TASKS and not call.bypass:
                self.named.setdefault(name, self.load(name, self._planner(name, TaskState(), None)))
        return self._called(call.task) or self.other(call.model)

    def _called(self, name: str) -> ServedTask | None:
        return self.named.get(name) or self.named.get(task_name(name) or "")

    def other(self, model: str | None = None) -> ServedTask:
        """The one whose last model has that name, or else the first."""
        others = self._others.values()
        return next(
            (task for task in others if model in (task.last.name, task.last.signature.model)), next(iter(others))
        )

    def is_for_another_model(self, model: object) -> bool:
        """Whether a request that names it passes through. A gateway without --home takes any name."""
        if self._home.is_temporary or not isinstance(model, str) or self._called(model):
            return False
        last = self.other().last
        ours = ("", "smallfirst", last.name, last.stage.model, last.signature.model)
        return bool(last.signature.server) and model not in ours

    def _recognised(self, request: Request) -> ServedTask | None:
        """A found task keeps the requests of an edited prompt, to learn them. Its cascade takes only those that fit."""
        if not self.named:
            return None
        request = (self._redaction and self._redaction.of_request(request)) or request
        fitting = [
            (len(match.variant.fixed_text), task)
            for task in [*self.named.values()]
            if task.prompt and task.prompt.variants and (match := task.prompt.match(request))
        ]
        most = max((size for size, _ in fitting), default=0)
        best = [task for size, task in fitting if size == most]
        fits = best[0] if len(best) == 1 else None  # where two tie, it may be the other's traffic
        if fits and most:
            return fits
        return self.named.get(best_match(request, dict(self._patterns)) or "") or fits

    def follow(self, name: str, state: TaskState) -> None:
        """Where its cascade cannot load, this raises and the task stays as it was."""
        goal = self._home.about.goal
        tasks = self._others if name in self._other_names else self.named
        task = tasks.get(name)
        if task is None or (task.cascade, self._promoted.get(name)) != (state.cascade, state.promoted):
            task = self.load(name, self._planner(name, state, task))
            self._promoted[name] = state.promoted
            task.auditor.cascade = state.cascade
        if state.cascade or not self._home.is_temporary:  # else it collects as much as the operator said
            task.auditor.share = state.audit_share(goal)
        task.auditor.keeps_deferred = bool(state.cascade) and state.learns(goal)
        tasks[name] = task
        self._patterns[name] = state.patterns
        if not self._home.is_temporary:
            self.other().auditor.share = float(len(self.named) < MAX_TASKS)

    def load(self, name: str, plan: TaskConfig) -> ServedTask:
        if name not in self._task_meters:
            self._task_meters[name] = TaskCounters(self.meters, name, self.outbox.add_figures)
        meters = self._task_meters[name]
        called = f"the task {name}" if self.meters.task_label else "the cascade"
        task = load_task(plan, meters, self._serving, self.pending, called)
        lasts = not self._home.is_temporary
        models = [model.name for model in self._home.about.models] if lasts else [one.model for one in task.recorded]
        task.auditor.sink = TaskSink(self.outbox, meters, tuple(models), self._redaction, plan.record_to, lasts).add
        return replace(task, redaction=self._redaction)

"""A gateway's loaded tasks, which follow their states in the home, and which of them a call belongs to."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeGuard

from smallfirst.cascade.runtime.live_cache import AnswerCache
from smallfirst.cascade.runtime.loaded_model import ServingConfig
from smallfirst.core.request import Request
from smallfirst.gateway.audits import PendingAudits
from smallfirst.gateway.client_errors import ClientError
from smallfirst.gateway.home.home_config import host_of
from smallfirst.gateway.home.home_store import MAX_TASKS, OTHER, HomeStore, is_other, other_task, task_name
from smallfirst.gateway.home.known_task_matching import best_match
from smallfirst.gateway.home.outbox import Outbox, TaskSink
from smallfirst.gateway.home.task_state import TaskState
from smallfirst.gateway.prometheus import PrometheusMetrics, TaskCounters
from smallfirst.gateway.redaction import Redaction
from smallfirst.gateway.request_parsing import ClientCall
from smallfirst.gateway.task_model_loading import TaskConfig, load_task
from smallfirst.gateway.task_serving import ServedTask
from smallfirst.gateway.tracing import Tracing

# What a task in this state is to run, given what it runs now.
Planner = Callable[[str, TaskState, ServedTask | None], TaskConfig]

MAX_MODELS = 32
ANY_MODEL = ("", "smallfirst")


class LoadedTasks:
    """Each model has a task for what belongs to no `named` one. Requests under way keep a task as they found it."""

    def __init__(
        self,
        home: HomeStore,
        planner: Planner,
        others: Sequence[str],
        meters: PrometheusMetrics,
        timeout: float,
        tracing: Tracing | None,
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
        if tracing:
            self._serving = replace(self._serving, trace=tracing.call)
        self._redaction = redaction
        self._states: dict[str, TaskState] = {}
        self._task_meters: dict[str, TaskCounters] = {}
        self._cache = AnswerCache(home.about.retain)

    @property
    def all(self) -> list[ServedTask]:
        return [*self.named.values(), *self._others.values()]

    def state_of(self, name: str) -> TaskState | None:
        return self._states.get(name)

    def of(self, call: ClientCall) -> ServedTask:
        other = self.other(call.model)
        # The keys of the models whose tasks may take it, where it names one.
        keys = [self._states[other.name].model] if self._names_a_model(call.model) else None
        if call.task is None:
            return self._called(call.model or "") or self._recognised(call.request, keys) or other
        if not self._home.is_temporary and call.task.strip().lower() != OTHER:
            if not (name := task_name(call.task)):
                raise ClientError(
                    400, "x-smallfirst-task cannot name a task. Use up to 64 letters, digits, dots, _ and -."
                )
            if name not in self.named and len(self.named) >= MAX_TASKS:
                return self._recognised(call.request, keys) or other
            if name not in self.named and not call.bypass:
                self.follow(name, TaskState(model=self._states[other.name].model))
        task = self._called(call.task)
        state = task and self._states.get(task.name)
        return task if task and state and (keys is None or state.model in keys) else other

    def _called(self, name: str) -> ServedTask | None:
        return self.named.get(name) or self.named.get(task_name(name) or "")

    def _names_a_model(self, model: object) -> TypeGuard[str]:
        """A gateway with neither --home nor a plan takes any name, and so does one without a server."""
        about = self._home.about
        if not about.models or not isinstance(model, str) or model in ANY_MODEL or self._called(model):
            return False
        return bool(about.models[-1].signature.server) or any(one.is_called(model) for one in about.others)

    def other(self, model: str | None = None) -> ServedTask:
        """The one whose last model has that name, or else the first."""
        if self._names_a_model(model) and (own := self._other_of(model)):
            return own
        others = [*self._others.values()]
        return next((task for task in others if model in (task.last.name, task.last.signature.model)), others[0])

    def _other_of(self, model: str) -> ServedTask | None:
        """A home takes up a model when a client first names it."""
        if not (known := self._home.about.model_called(model)):
            return None
        key = self._home.about.key_of(known.name)
        name = other_task(key)
        if name not in self._others and not self._home.is_temporary and len(self._others) < MAX_MODELS:
            self.follow(name, TaskState(model=key))
        return self._others.get(name)

    def is_for_another_model(self, model: object) -> bool:
        """Whether a request that names it passes through."""
        return self._names_a_model(model) and not self._other_of(model)

    def host_of(self, model: object) -> ServedTask:
        """The task whose server is sent a request that passes through."""
        about = self._home.about
        host = about.models and host_of(model if isinstance(model, str) else "", (about.models[-1], *about.others))
        return self.other(host.name if host else None)

    def _recognised(self, request: Request, keys: Sequence[str | None] | None) -> ServedTask | None:
        """A found task keeps the requests of an edited prompt, to learn them. Its cascade takes only those that fit."""
        states = dict(self._states)
        named = {
            name: task
            for name, task in [*self.named.items()]
            if name in states and (not keys or states[name].model in keys)
        }
        if not named:
            return None
        request = (self._redaction and self._redaction.of_request(request)) or request
        fitting = [
            (len(match.variant.fixed_text), task)
            for task in named.values()
            if task.prompt and task.prompt.variants and (match := task.prompt.match(request))
        ]
        most = max((size for size, _ in fitting), default=0)
        best = [task for size, task in fitting if size == most]
        fits = best[0] if len(best) == 1 else None  # where two tie, it may be the other's traffic
        if fits and most:
            return fits
        return named.get(best_match(request, {name: states[name].patterns for name in named}) or "") or fits

    def follow(self, name: str, state: TaskState) -> None:
        """Where its cascade cannot load, this raises and the task stays as it was."""
        about = self._home.about
        goal = about.goal_of(name)
        tasks = self._others if name in self._other_names or is_other(name) else self.named
        task, before = tasks.get(name), self._states.get(name, state)
        if task is None or (task.cascade, before.promoted, before.model) != (
            state.cascade,
            state.promoted,
            state.model,
        ):
            task = self.load(name, self._planner(name, state, task), state.model)
            task.auditor.cascade = state.cascade
        if state.cascade or not self._home.is_temporary:  # else it collects as much as the operator said
            task.auditor.share = state.audit_share(goal)
        task.auditor.keeps_deferred = bool(state.cascade) and state.learns(goal)
        caches = about.cache and not state.paused and (goal.auto or task.runner.policy.caches)
        task.runner.cache = self._cache if caches else None
        if state.fallen and not before.fallen:  # the last model may have changed without saying so
            self._cache.clear()
        self._states[name] = state
        tasks[name] = task

    def forget(self, name: str) -> None:
        self.named.pop(name, None)
        self._states.pop(name, None)
        self._task_meters.pop(name, None)
        self.meters.forget(name)
        self._cache.clear()

    def load(self, name: str, plan: TaskConfig, key: str | None = None) -> ServedTask:
        if name not in self._task_meters:
            self._task_meters[name] = TaskCounters(self.meters, name, self.outbox)
        meters = self._task_meters[name]
        called = f"the task {name}" if self.meters.task_label else "the cascade"
        task = load_task(plan, meters, self._serving, self.pending, called)
        lasts = not self._home.is_temporary
        models = (
            [one.name for one in self._home.about.models_of(key)] if lasts else [one.model for one in task.recorded]
        )
        task.auditor.sink = TaskSink(self.outbox, meters, tuple(models), self._redaction, plan.record_to, lasts).add
        return replace(task, redaction=self._redaction)

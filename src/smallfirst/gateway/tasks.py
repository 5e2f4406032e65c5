"""A gateway's loaded tasks, which follow their states in the home, and which of them a call belongs to."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from smallfirst.cascade.model import Serving
from smallfirst.core.request import Request
from smallfirst.gateway.assembly import Plan, load_task
from smallfirst.gateway.audits import Pending
from smallfirst.gateway.calls import Call
from smallfirst.gateway.errors import Refusal
from smallfirst.gateway.home.folder import MAX_TASKS, OTHER, Home, task_name
from smallfirst.gateway.home.life import Life
from smallfirst.gateway.home.outbox import Outbox, TaskSink
from smallfirst.gateway.home.patterns import Pattern, best_match
from smallfirst.gateway.meters import Meters, TaskMeters
from smallfirst.gateway.redaction import Redaction
from smallfirst.gateway.serving import Served

# What a task in this state is to run, given what it runs now.
Planner = Callable[[str, Life, Served | None], Plan]


class TaskTable:
    """The `others` take what belongs to no `named` task. Requests under way keep a task as they found it."""

    def __init__(
        self,
        home: Home,
        planner: Planner,
        others: Sequence[str],
        meters: Meters,
        timeout: float,
        redaction: Redaction | None = None,
    ) -> None:
        self.named: dict[str, Served] = {}
        self.meters = meters
        self.outbox = Outbox()
        self.pending = Pending()
        self._home = home
        self._planner = planner
        self._other_names = others
        self._others: dict[str, Served] = {}
        self._serving = Serving(timeout, lambda model, fault: meters.faults.labels(model, fault).inc())
        self._redaction = redaction
        self._promoted: dict[str, str | None] = {}
        self._patterns: dict[str, tuple[Pattern, ...]] = {}
        self._task_meters: dict[str, TaskMeters] = {}

    @property
    def all(self) -> list[Served]:
        return [*self.named.values(), *self._others.values()]

    def of(self, call: Call) -> Served:
        if call.task is None:
            return self._called(call.model or "") or self._recognised(call.request) or self.other(call.model)
        if not self._home.is_temporary:  # there a name that is new makes a task, while there is room
            name = task_name(call.task)
            if not name and call.task.strip().lower() != OTHER:
                raise Refusal(400, "x-smallfirst-task cannot name a task. Use up to 64 letters, digits, dots, _ and -.")
            if name and name not in self.named and len(self.named) < MAX_TASKS and not call.bypass:
                self.named.setdefault(name, self.load(name, self._planner(name, Life(), None)))
        return self._called(call.task) or self.other(call.model)

    def _called(self, name: str) -> Served | None:
        return self.named.get(name) or self.named.get(task_name(name) or "")

    def other(self, model: str | None = None) -> Served:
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
        return bool(last.signature.server) and model not in (
            "",
            "smallfirst",
            last.name,
            last.stage.model,
            last.signature.model,
        )

    def _recognised(self, request: Request) -> Served | None:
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

    def follow(self, name: str, life: Life) -> None:
        """Where its cascade cannot load, this raises and the task stays as it was."""
        goal = self._home.about.goal
        tasks = self._others if name in self._other_names else self.named
        task = tasks.get(name)
        if task is None or (task.cascade, self._promoted.get(name)) != (life.cascade, life.promoted):
            task = self.load(name, self._planner(name, life, task))
            self._promoted[name] = life.promoted
            task.auditor.cascade = life.cascade
        if life.cascade or not self._home.is_temporary:  # else it collects as much as the operator said
            task.auditor.share = life.audit_share(goal)
        task.auditor.keeps_deferred = bool(life.cascade) and life.learns(goal)
        tasks[name] = task
        self._patterns[name] = life.patterns
        if not self._home.is_temporary:
            self.other().auditor.share = float(len(self.named) < MAX_TASKS)

    def load(self, name: str, plan: Plan) -> Served:
        if name not in self._task_meters:
            self._task_meters[name] = TaskMeters(self.meters, name, self.outbox.add_figures)
        meters = self._task_meters[name]
        called = f"the task {name}" if self.meters.task_label else "the cascade"
        task = load_task(plan, meters, self._serving, self.pending, called)
        lasts = not self._home.is_temporary
        models = [model.name for model in self._home.about.models] if lasts else [one.model for one in task.recorded]
        task.auditor.sink = TaskSink(self.outbox, meters, tuple(models), self._redaction, plan.record_to, lasts).add
        return replace(task, redaction=self._redaction)

"""A replica's tasks, which follow the home's."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import get_args

from prometheus_client import Gauge

from smallfirst.cascade import storage
from smallfirst.cascade.fitted import Fitted
from smallfirst.cascade.placing import placed
from smallfirst.cascade.stage import Stage
from smallfirst.core.request import Request
from smallfirst.data.template import Template
from smallfirst.gateway.assembly import Assembly, Plan
from smallfirst.gateway.calls import Call
from smallfirst.gateway.errors import Refusal
from smallfirst.gateway.home.folder import MAX_TASKS, Home, task_name
from smallfirst.gateway.home.life import Life, State
from smallfirst.gateway.home.outbox import Outbox, TaskSink
from smallfirst.gateway.home.patterns import Pattern, best_match
from smallfirst.gateway.meters import TaskMeters
from smallfirst.gateway.redaction import Redaction
from smallfirst.gateway.serving import Served
from smallfirst.gateway.tasks import OTHER, Tasks
from smallfirst.task.prompt import Prompt


class HomeTasks(Tasks):
    """`plan` holds the home's models. Requests under way keep the task as they found it."""

    def __init__(
        self,
        home: Home,
        assembly: Assembly,
        plan: Plan,
        outbox: Outbox,
        redaction: Redaction | None,
        rules: Collection[str],
    ) -> None:
        assert not isinstance(plan.served, Fitted)
        self._home = home
        self._assembly = assembly
        self._plan = plan
        self._stages: Sequence[Stage] = plan.served
        self._outbox = outbox
        self._redaction = redaction
        self._rules = rules
        self._promoted: dict[str, str | None] = {}
        self._patterns: dict[str, tuple[Pattern, ...]] = {}
        self._meters: dict[str, TaskMeters] = {}
        registry = assembly.meters.registry
        self._states = Gauge("smallfirst_task_state", "1 for each task's state.", ["task", "state"], registry=registry)
        super().__init__([], [self._loaded(OTHER, replace(plan, served=self._stages[-1:]))])
        self.other().monitor.take_the_gauges()
        assembly.loaded(plan, self._meters[OTHER])  # so that a cheaper model which cannot load says so now
        last = self.other().last
        self._our_names = {"", "smallfirst", last.name, last.stage.model, last.signature.model}

    def of(self, call: Call) -> Served:
        """A name that is new makes a task, while there is room."""
        if call.task is None:
            return self.named.get(task_name(call.model or "") or "") or super().of(call)
        name = task_name(call.task)
        if not name and call.task.strip().lower() != OTHER:
            raise Refusal(400, "x-smallfirst-task cannot name a task. Use up to 64 letters, digits, dots, _ and -.")
        if name and name not in self.named and len(self.named) < MAX_TASKS and not call.bypass:
            self.named.setdefault(name, self._loaded(name, self._plan))
        return self.named.get(name or "") or self.other()

    def _recognised_as_stored(self, request: Request) -> Served | None:
        """A found task keeps the requests of an edited prompt, to learn them. Its cascade takes only those that fit."""
        found = best_match(request, dict(self._patterns))
        return self._fitting(request, least_text=1) or self.named.get(found or "") or self._fitting(request, 0)

    def is_for_another_model(self, model: object) -> bool:
        is_ours = not isinstance(model, str) or model in self._our_names or task_name(model) in self.named
        return not is_ours and bool(self.other().last.signature.server)

    def follow(self, name: str, life: Life) -> None:
        """Where its cascade cannot load, this raises and the task stays as it was."""
        goal = self._home.about.goal
        wanted = life.serving.cascade if life.serving and not life.paused else None
        task = self.named.get(name)
        if task is None or (task.cascade, self._promoted.get(name)) != (wanted, life.promoted):
            plan, prompt = self._plan_of(name, wanted, life.promoted)
            task = replace(self._loaded(name, plan), prompt=prompt)
            self._promoted[name] = life.promoted
            task.auditor.cascade = wanted
        task.monitor.take_the_gauges()
        task.auditor.share = life.audit_share(goal)
        task.auditor.keeps_deferred = bool(wanted) and life.learns(goal)
        self.named[name] = task
        self._patterns[name] = life.patterns
        self.other().auditor.share = float(len(self.named) < MAX_TASKS)
        for state in get_args(State):
            self._states.labels(name, state).set(state == life.state(goal))

    def _plan_of(self, name: str, wanted: str | None, promoted: str | None) -> tuple[Plan, Prompt | None]:
        """Whatever serves after a promoted cascade knows its requests by that one's prompt, and asks as that did."""
        stored = {key: storage.load(self._home.cascade(name, key), self._rules) for key in {wanted, promoted} if key}
        template = Template()
        prompt = stored[promoted].task.prompt if promoted else None
        last = self._stages[-1]
        if promoted:
            framing = stored[promoted]
            template = framing.template
            # One that was fitted on imported logs takes the model from the home.
            if (large := framing.summary.large_stage).signature:
                large = placed(large, self._plan.config, self._plan.hardware)
                last = _at_the_server_of(last, replace(large, model=last.model))
        if not wanted:
            return replace(self._plan, served=[*self._stages[:-1], last], template=template), prompt
        fitted = stored[wanted]
        summary = fitted.summary.model_copy(update={"large_signature": last.signature, "large_prices": last.prices})
        own = {stage.model: stage for stage in self._stages}
        stages = tuple(
            replace(stage, signature=last.signature, prices=last.prices)
            if stage.model == summary.expected.large_model
            else _at_the_server_of(own.get(stage.model), stage)
            for stage in fitted.stages
        )
        served = replace(fitted, stages=stages, summary=summary, template=template)
        return replace(self._plan, served=served, beside=self._stages[:-1]), prompt

    def _loaded(self, name: str, plan: Plan) -> Served:
        meters = self._meters.setdefault(name, TaskMeters(self._assembly.meters, name, self._outbox.add_figures))
        task = self._assembly.loaded(plan, meters)
        task.auditor.sink = TaskSink(
            self._outbox, meters, tuple(stage.model for stage in self._stages), self._redaction
        )
        return replace(task, redaction=self._redaction)


def _at_the_server_of(own: Stage | None, stage: Stage) -> Stage:
    """A cascade stores where its models were when it was fitted, and the home knows where they are now."""
    if not (own and own.signature and stage.signature) or own.signature.engine != stage.signature.engine:
        return stage
    return replace(stage, signature=stage.signature.model_copy(update={"server": own.signature.server}))

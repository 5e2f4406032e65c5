"""Starting a gateway as one of a home's replicas."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from smallfirst.cascade.fitted import Fitted
from smallfirst.cascade.placing import cost_unit, placed
from smallfirst.gateway.assembly import Assembly, Plan, for_any_request
from smallfirst.gateway.home.control import promote
from smallfirst.gateway.home.folder import About, Home, HomeModel
from smallfirst.gateway.home.following import HomeTasks
from smallfirst.gateway.home.keeper import Orders
from smallfirst.gateway.home.life import Goal
from smallfirst.gateway.home.outbox import Outbox
from smallfirst.gateway.home.replica import Replica
from smallfirst.gateway.redaction import Redaction


@dataclass(frozen=True)
class HomeSettings:
    path: Path
    url: str | None
    goal: Goal
    retain: float | None
    redact: Callable[[str], str] | None
    webhook: str | None
    student: str
    rules: Collection[str]


def join(settings: HomeSettings, assembly: Assembly, named: Mapping[str, Plan], models: Plan | None) -> Replica:
    """The `named` cascades are promoted. Without `models`, the first one's last model is the home's."""
    cascades = {task: plan.served for task, plan in named.items() if isinstance(plan.served, Fitted)}
    plan = models or next(iter(named.values()))
    given = plan.served
    stages = (
        [for_any_request(placed(given.summary.large_stage, plan.config, plan.hardware))]
        if isinstance(given, Fitted)
        else given
    )
    about = About(
        models=tuple(HomeModel(name=s.model, signature=s.signature, prices=s.prices) for s in stages if s.signature),
        unit=cost_unit(stages, None),
        goal=settings.goal,
        metric=plan.metric,
        retain=settings.retain,
    )
    home = Home.start(settings.path, about, settings.url)
    assembly.stack.callback(home.close)
    stages = [replace(stage, model=model.name) for stage, model in zip(stages, home.about.models, strict=True)]
    for task, fitted in cascades.items():
        promote(home, task, fitted, unless_known=True)
    outbox = Outbox()
    redaction = Redaction(settings.redact) if settings.redact else None
    tasks = HomeTasks(home, assembly, replace(plan, served=stages, audit=1), outbox, redaction, settings.rules)
    orders = Orders(
        home=home.path.resolve(),
        url=home.url,
        config=plan.config,
        device=plan.hardware.device,
        student=settings.student,
        webhook=settings.webhook,
    )
    replica = Replica(home, tasks, outbox, orders)
    assembly.stack.callback(replica.close)
    return replica

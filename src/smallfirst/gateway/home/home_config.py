"""What a home is for: its models, its goal and each task's settings."""

import re
from collections.abc import Sequence
from pathlib import Path

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.files import Stored
from smallfirst.core.model_signature import Signature
from smallfirst.core.prices import CostUnit, Prices
from smallfirst.core.progress import silenced
from smallfirst.gateway.home.task_state import AutoConfig
from smallfirst.models.engine_registry import public_name
from smallfirst.models.hosted_models import ANTHROPIC, at_server_of, engine_for
from smallfirst.models.list_prices import list_prices
from smallfirst.models.model_config import TaskSettings

MAX_SIZE = 20.0  # GB
CHEAPER = 0.5  # of a model's price, below which another is tried in its place
_MODEL = re.compile(r"[\w./:@+-]{1,70}")


class HomeModel(Stored):
    name: str
    signature: Signature
    prices: Prices | None = None
    alias: str | None = None  # by which clients ask for this snapshot

    def is_called(self, name: str) -> bool:
        """Every request asks this, so the engines are looked up only where the name could be the public one."""
        if name in (self.name, self.signature.model, self.alias):
            return True
        return f":{name}" in self.name and name == public_name(self.name)

    def is_cheaper_than(self, other: "HomeModel") -> bool | None:
        """None where their prices cannot be compared."""
        own, theirs = (
            one.prices and one.prices.per_million_input_tokens + one.prices.per_million_output_tokens
            for one in (self, other)
        )
        return own < CHEAPER * theirs if own and theirs else None


class HomeConfig(Stored):
    """As the latest `serve` had it. The last of `models` takes the requests that name none, and the rest are cheaper.

    Clients may also name the `others`, and any model with a list price at the server of one of these. A task knows its
    model by a key: the model's name, or None for the last of `models`.
    """

    format_version: int = 2
    models: tuple[HomeModel, ...]
    others: tuple[HomeModel, ...] = ()
    unit: CostUnit
    goal: AutoConfig
    database: str | None = None  # without its password
    metric: str | None = None
    fields: dict[str, str] = {}
    tasks: dict[str, TaskSettings] = {}
    retain: float | None = None  # seconds
    cache: bool = True
    redacts: bool = False
    max_size: float = MAX_SIZE
    config_file: str | None = None

    def settings(self, task: str) -> TaskSettings:
        return TaskSettings(metric=self.metric, fields=self.fields).for_task(task, self.tasks)

    def goal_of(self, task: str) -> AutoConfig:
        keep = self.tasks and self.settings(task).keep
        return self.goal.model_copy(update={"keep": keep}) if keep else self.goal

    def is_budgeted(self, metric: str | None) -> bool:
        """Whether it is a judge that only the controller may ask, since that keeps the budget."""
        return bool(self.goal.max_spend and metric and metric.startswith("judge:"))

    def model_called(self, name: str) -> HomeModel | None:
        known = (self.models[-1], *self.others)
        if found := next((model for model in known if model.is_called(name)), None):
            return found
        if self.unit != "money" or not _MODEL.fullmatch(name) or not (host := host_of(name, known)):
            return None
        with silenced():
            prices = list_prices(signature := at_server_of(host.signature, name))
        return HomeModel(name=name, signature=signature, prices=prices) if prices else None

    def key_of(self, name: str) -> str | None:
        return None if name == self.models[-1].name else name

    def last_model(self, key: str | None) -> HomeModel:
        if not (model := self.model_called(key) if key else self.models[-1]):
            raise SmallfirstError(f"The home no longer knows {key}. Name it with -m, or give its prices with -c.")
        return model.model_copy(update={"name": key}) if key else model

    def models_of(self, key: str | None) -> list[HomeModel]:
        """Those that an audit runs. Under a budget, cheaper models are tried on a sample instead."""
        last = self.last_model(key)
        cheaper = (model for model in self.models[:-1] if key is None or model.is_cheaper_than(last))
        return [last] if self.goal.max_spend else [*cheaper, last]

    def continuing(self, before: "HomeConfig", path: Path) -> "HomeConfig":
        """With the models that its tasks may still have, under the names that their recordings know."""
        now = self
        was_last = before.models[-1]
        if was_last.name != now.models[-1].name and (same := [one for one in now.others if one.name == was_last.name]):
            others = (now.models[-1], *(one for one in now.others if one not in same))
            now = now.model_copy(update={"models": (*now.models[:-1], same[0]), "others": others})
        now = _under_known_names(now, before)
        _require_same_models(path, before, now)
        given = {model.name for model in (*now.models[-1:], *now.others)}
        return now.model_copy(update={"others": (*now.others, *(o for o in before.others if o.name not in given))})


def host_of(name: str, known: Sequence[HomeModel]) -> HomeModel | None:
    """The first of these whose server is of the kind that has such a model."""
    is_claude = engine_for(name) == ANTHROPIC
    return next(
        (one for one in known if one.signature.server and (one.signature.engine == ANTHROPIC) == is_claude), None
    )


def _under_known_names(now: HomeConfig, before: HomeConfig) -> HomeConfig:
    """A name may hold an address. Recordings and cascades know a model by its first, so it keeps that when it moves."""
    given = {model.name for model in now.models}
    gone = {public_name(model.name): model.name for model in before.models if model.name not in given}
    known = {model.name for model in before.models}
    names = [
        model.name if model.name in known else gone.pop(public_name(model.name), model.name)
        for model in reversed(now.models)
    ]
    models = (model.model_copy(update={"name": name}) for model, name in zip(now.models, reversed(names), strict=True))
    return now.model_copy(update={"models": tuple(models)})


def _require_same_models(path: Path, before: HomeConfig, now: HomeConfig) -> None:
    """Recordings, promises and the ledger are all about those."""
    problems = []
    if before.models[-1].name != now.models[-1].name:
        problems.append(f"its last model is {before.models[-1].name}")
    if before.unit != now.unit:
        problems.append(f"its costs are in {before.unit}")
    known = {model.name: model.signature for model in (*before.others, *before.models)}
    for model in {model.name: model for model in (*now.others, *now.models) if model.name in known}.values():
        problems += [f"for {model.name}, {change}" for change in known[model.name].differences(model.signature)]
    if problems:
        cure = f"Start it as before, with -m {before.models[-1].name} and any -c, or choose another --home."
        raise SmallfirstError(f"{path} was made for other models: {'; '.join(problems)}. {cure}")

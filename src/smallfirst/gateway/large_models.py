"""The models that a gateway's clients may name, from -m, from models.toml and from a plan."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from smallfirst.cascade import cascade_file
from smallfirst.cascade.fitted_cascade import FittedCascade
from smallfirst.cascade.stage import Stage
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.progress import silenced
from smallfirst.gateway.home.home_config import HomeModel, host_of
from smallfirst.jobs.plan.plan_file import read_plan, task_folder
from smallfirst.logs.logged_models import undated
from smallfirst.models import engine_registry
from smallfirst.models.engine import Hardware
from smallfirst.models.hosted_models import AS_IT_CAME, at_server_of, locate
from smallfirst.models.list_prices import list_prices
from smallfirst.models.model_config import Config, ModelSpec


def _at_its_server(name: str, spec: ModelSpec, hardware: Hardware) -> HomeModel:
    spec = spec.model_copy(update={"completions": spec.completions is not False})
    signature = engine_registry.sign(spec, AS_IT_CAME, hardware)
    return HomeModel(name=name, signature=signature, prices=spec.prices or list_prices(signature))


def other_models(given: Sequence[HomeModel], last: HomeModel, config: Config, hardware: Hardware) -> list[HomeModel]:
    """All that run at a server, but for the `last`. Each gets a request as it came."""
    models = {}
    for one in (one for one in given if one.signature.server and not last.is_called(one.name)):
        name = one.name if one.name in config or one.alias else one.signature.model
        signature = one.signature.model_copy(update={"decoding": AS_IT_CAME})
        models[name] = one.model_copy(update={"name": name, "signature": signature})
    with silenced():
        for one in _configured(config, [last, *models.values()], hardware):
            if not any(known.is_called(one.name) for known in (last, *models.values())):
                models[one.name] = one
    return list(models.values())


def _configured(config: Config, known: Sequence[HomeModel], hardware: Hardware) -> Iterator[HomeModel]:
    """A table with nothing but prices is for a model at a known server."""
    for name in config:
        with suppress(SmallfirstError):  # it may be meant for another command, whose key is not set here
            spec = engine_registry.find_spec(name, config)
            if spec.engine in engine_registry.SERVERS:
                yield _at_its_server(name, spec, hardware)
            elif not spec.engine and spec.model == name and spec.prices and (host := host_of(name, known)):
                yield HomeModel(name=name, signature=at_server_of(host.signature, name), prices=spec.prices)


def with_last_model(fitted: FittedCascade, last: Stage) -> FittedCascade:
    """A cascade that was fitted on a log does not know where that runs."""
    summary = fitted.summary.model_copy(update={"large_signature": last.signature, "large_prices": last.prices})
    stages = tuple(
        replace(stage, signature=last.signature, prices=last.prices)
        if stage.model == summary.expected.large_model
        else stage
        for stage in fitted.stages
    )
    return replace(fitted, stages=stages, summary=summary)


def open_plan(folder: Path, config: Config, hardware: Hardware) -> tuple[dict[str, FittedCascade], list[HomeModel]]:
    """Its cascades by task, and its models, the dearest first."""
    plan = read_plan(folder)
    if not plan.is_finished:
        raise SmallfirstError(f"{folder} is unfinished. Repeat `smallfirst plan`, which pays for nothing twice.")
    served = {name: task.model for name, task in plan.tasks.items() if task.has_cascade}
    models = {}
    for name, planned in plan.models.items():
        # A server that the user named, then or now, comes before the one that the name suggests.
        is_named = any(undated(name) in (undated(own), undated(spec.model)) for own, spec in config.items())
        spec = (locate(name, config) or planned) if is_named else (planned or locate(name, config))
        try:
            if not spec:
                raise SmallfirstError(
                    f'The plan does not know where {name} runs. Add [models."{name}"] to a file for -c.'
                )
            models[name] = _at_its_server(name, spec, hardware).model_copy(update={"alias": undated(name)})
        except SmallfirstError:
            if name in served.values() or not served:
                raise
    cascades = {}
    for name, model in served.items():
        last = models[model or ""]
        fitted = cascade_file.load(task_folder(folder, name, "cascade"), ())
        cascades[name] = with_last_model(fitted, Stage(last.name, last.signature, last.prices))
    return cascades, list(models.values())

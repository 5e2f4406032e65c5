"""`serve`."""

import math
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from smallfirst.api.home import DATABASE
from smallfirst.cascade.cascade import Cascade
from smallfirst.cascade.stage import Stage
from smallfirst.core.errors import SmallfirstError, require_positive
from smallfirst.core.files import StrPath
from smallfirst.core.lazy_imports import import_named, is_import_path, require_extra
from smallfirst.core.model_signature import Decoding
from smallfirst.core.progress import log
from smallfirst.core.spending import Spending
from smallfirst.core.timestamps import seconds_in
from smallfirst.data.audio import MAX_NEW_TOKENS
from smallfirst.jobs.plan.plan_file import is_plan
from smallfirst.metrics.metric_registry import metric_for_fields
from smallfirst.models import engine_registry, model_arguments
from smallfirst.models.engine import Hardware
from smallfirst.models.list_prices import list_prices
from smallfirst.models.model_config import Config, read_config, read_task_settings
from smallfirst.models.person import is_person
from smallfirst.task.answer_fields import GivenFieldRules, field_rules

MAX_TASKS = 256
CASCADE_AUDITS = 0.02
HIGHEST_KEEP = 0.999
WEBHOOK = "SMALLFIRST_WEBHOOK"
TASK_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")


def serve(
    cascade: Cascade | StrPath | Mapping[str, Cascade | StrPath] | None = None,
    *,
    models: Sequence[str] | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    audit: float | None = None,
    record_to: StrPath | None = None,
    metric: str | None = None,
    timeout: float = 30,
    max_requests: int = 512,
    max_new_tokens: int | None = None,
    config: StrPath | None = None,
    device: str | None = None,
    batch_size: int | None = None,
    rules: Collection[str] = (),
    allow: model_arguments.Models = (),
    pass_through: Sequence[str] = (),
    home: StrPath | None = None,
    database: str | None = None,
    auto: bool = False,
    keep: float | None = None,
    confidence: float | None = None,
    max_spend: float | None = None,
    fields: GivenFieldRules = None,
    cache: bool = True,
    student: str | None = None,
    retain: str | None = None,
    redact: str | Callable[[str], str] | None = None,
    webhook: str | None = None,
    max_size: float | None = None,
    keys: StrPath | None = None,
    forward_keys: bool = False,
    drain: int | None = None,
) -> None:
    """Answer OpenAI's and Anthropic's APIs, until the process is told to stop.

    Args:
        cascade: One that takes every request, a dict of them by task, or a plan.
        models: The last answers what no cascade takes. Cheaper ones are tried in its place.
        host: Any but loopback needs a key, in SMALLFIRST_API_KEY or in `keys`.
        port: Where it listens.
        audit: The share of requests on which every model runs.
        record_to: A recording for the audits.
        metric: A metric or a judge to audit by. By default only the same answer counts.
        timeout: Seconds after which an early stage defers.
        max_requests: How many may run or wait at once.
        max_new_tokens: The longest output of `models`.
        config: A `models.toml`, with models' names, addresses and prices.
        device: "cpu", "cuda", "cuda:N" or "mps". By default an NVIDIA GPU, if there is one.
        batch_size: The most inputs in one batch.
        rules: Your own rules that a cascade may import, as "package.module:Class".
        allow: Your own functions or estimators that it may run, or their "python:" names.
        pass_through: Further routes that go on to the last model's server, such as "GET /v1/batches".
        home: A folder for the tasks, recordings and figures, which otherwise end with the process.
        database: A PostgreSQL address, where several replicas share the home.
        auto: Train, test and switch on a cascade for each task.
        keep: The agreement that `auto` promises, by default 0.95.
        confidence: The chance that its promise is true, by default 0.9.
        max_spend: What `auto` may spend a day on trying cheaper models, and on judges.
        fields: For `auto`, when a field of a structured answer is the same: {"reason": "ignore"}.
        cache: Whether `auto`, and a cascade with a cache, answer a repeated request from memory.
        student: "auto", "none", "ngrams" or an encoder.
        retain: Delete requests and answers of more than this age, such as "30d".
        redact: Rewrites each text before it is stored: a function, or "package.module:function".
        webhook: An address that is told of each change of a task's state.
        max_size: The gigabytes at which a home stops recording, by default 20.
        keys: A TOML file of named keys for clients. Changes to it take effect within a second.
        forward_keys: Call the provider with each client's own key and project.
        drain: Seconds for which the port stays open after SIGTERM. By default 15, behind a load balancer.
    """
    require_extra("serve", "The gateway")
    from smallfirst.gateway import auth, server, task_model_loading
    from smallfirst.gateway.home.home_config import HomeModel
    from smallfirst.gateway.home.home_store import OTHER
    from smallfirst.gateway.home.task_state import AutoConfig
    from smallfirst.gateway.large_models import open_plan
    from smallfirst.gateway.startup import HomeSettings

    require_positive(max_requests=max_requests, max_new_tokens=max_new_tokens, batch_size=batch_size)
    if home and record_to:
        raise SmallfirstError("A home keeps each task's recording itself. Drop --record-to.")
    named, hardware = read_config(config), Hardware(device, batch_size)
    planned_models: list[HomeModel] = []
    if isinstance(cascade, str | os.PathLike) and is_plan(Path(cascade)):
        if models:
            raise SmallfirstError("A plan knows its models. Drop -m, and name any others in a file for -c.")
        fitted, planned_models = open_plan(Path(cascade), named, hardware)
        cascade = {task: Cascade(own) for task, own in fitted.items()}
    if home and cascade is not None and not isinstance(cascade, Mapping):
        cascade = {"default" if isinstance(cascade, Cascade) else Path(cascade).stem: cascade}
    if (cascade in (None, {}) and not models and not planned_models) or (
        models and cascade is not None and not isinstance(cascade, Mapping)
    ):
        raise SmallfirstError("Give either a cascade, or models to collect traffic from: -m SMALL -m LARGE.")
    if audit is not None and not 0 <= audit <= 1:
        raise SmallfirstError(f"--audit is {audit:g}. Give a share between 0 and 1, such as 0.02.")
    if not timeout > 0:
        raise SmallfirstError(f"--timeout is {timeout:g}. Give a number of seconds above 0.")
    if not models and max_new_tokens:
        raise SmallfirstError("A cascade keeps the limit on tokens that it was fitted with. Drop --max-new-tokens.")
    if record_to and audit == 0:
        raise SmallfirstError("Only audits are recorded, and --audit is 0. Raise it, or drop --record-to.")
    by_task = cascade if isinstance(cascade, Mapping) else {}
    _check_names(list(by_task), OTHER)
    of_a_home = {"database": database, "auto": auto or None, "retain": retain, "redact": redact, "webhook": webhook}
    _refuse_without("--home DIR", bool(home), of_a_home | {"max-size": max_size})
    if max_size is not None and not 0 < max_size < math.inf:
        raise SmallfirstError(f"--max-size is {max_size:g}. Give a number of gigabytes above 0.")
    if drain is not None and drain < 0:
        raise SmallfirstError(f"--drain is {drain}. Give a number of seconds, or 0.")
    of_auto = {
        "keep": keep,
        "confidence": confidence,
        "student": student,
        "max-spend": max_spend,
        "field": fields or None,
    }
    _refuse_without("--home DIR --auto", auto, of_auto)
    if Spending(max_spend).limit and redact:
        raise SmallfirstError(
            "Cheaper models would be tested on redacted texts, and then sent whole ones. Drop --max-spend."
        )
    metric_for_fields(metric, rules_of_fields := field_rules(fields))
    share = (CASCADE_AUDITS if record_to else 0) if audit is None else audit
    stated = {name: value for name, value in {"keep": keep, "confidence": confidence}.items() if value is not None}
    goal = AutoConfig.model_validate(
        {"auto": auto, "audit": audit if home else share, "max_spend": max_spend, **stated}
    )
    if not 0 < goal.keep <= HIGHEST_KEEP or not 0 < goal.confidence < 1:
        raise SmallfirstError(
            f"Give --keep above 0 and up to {HIGHEST_KEEP}, such as 0.95, and --confidence below 1, such as 0.9."
        )
    if home and audit == 0:
        raise SmallfirstError("A home watches its promises through audits, and --audit is 0. Raise it, or drop it.")
    at_home = HomeSettings(goal=goal)
    if home:
        url = database or os.environ.get(DATABASE)
        at_home = HomeSettings(
            Path(home), url, goal, _age(retain), _function(redact), _address(webhook), student or "auto", rules
        )
    known_keys = auth.Keys(host, Path(keys) if keys else None)
    model_arguments.allow(allow)
    at_home = replace(
        at_home, fields=rules_of_fields, by_task=read_task_settings(config), cache=cache, planned_models=planned_models
    )
    at_home = replace(at_home, max_size=max_size or at_home.max_size, config_file=Path(config) if config else None)

    def folder(task: str) -> Path | None:
        return (Path(record_to, task) if by_task else Path(record_to)) if record_to else None

    def planned(task: str, given: Cascade | StrPath) -> task_model_loading.TaskConfig:
        loaded = given if isinstance(given, Cascade) else Cascade.load(given, rules=rules)
        _refuse_a_person(loaded.fitted.stages)
        on = hardware if device or batch_size else loaded.loader.hardware
        return task_model_loading.TaskConfig(
            loaded.fitted, share, folder(task), metric, named or loaded.loader.config, on
        )

    other = None
    if models:
        names = model_arguments.model_names(models)
        stages = [_stage(name, name == names[-1], max_new_tokens, named, hardware) for name in names]
        _refuse_a_person(stages)
        if not record_to and not home and (len(names) > 1 or not by_task):
            log.warning("Without --record-to, only the last model runs.")
        other = task_model_loading.TaskConfig(
            stages, (audit or 1) if record_to else 0, folder(OTHER), metric, named, hardware
        )
    elif planned_models:
        first = planned_models[0]
        last = Stage(first.name, first.signature, first.prices)
        other = task_model_loading.TaskConfig([last], 0, None, metric, named, hardware)
    elif cascade is not None and not isinstance(cascade, Mapping):
        other = planned(OTHER, cascade)
    routes = [pass_through] if isinstance(pass_through, str) else pass_through
    plans = {task: planned(task, given) for task, given in by_task.items()}
    server.serve(
        plans,
        other,
        server.ServerConfig(host, port, timeout, max_requests, routes, known_keys, forward_keys, drain, at_home),
    )


def _refuse_without(needed: str, has_it: bool, flags: Mapping[str, object]) -> None:
    if not has_it and (given := [name for name, value in flags.items() if value is not None]):
        raise SmallfirstError(f"--{given[0]} needs {needed}.")


def _age(retain: str | None) -> float | None:
    seconds = None if retain is None else seconds_in(retain)
    if retain is not None and not seconds:
        raise SmallfirstError(f"Cannot read --retain {retain}. Give an age such as 36h, 30d or 8w.")
    return seconds


def _function(redact: str | Callable[[str], str] | None) -> Callable[[str], str] | None:
    if isinstance(redact, str) and not is_import_path(redact):
        raise SmallfirstError(f"--redact is {redact}. Name a function as package.module:function.")
    function = import_named(redact) if isinstance(redact, str) else redact
    if function is not None and not callable(function):
        raise SmallfirstError("--redact must be a function that takes a text and gives a text.")
    return function


def _address(webhook: str | None) -> str | None:
    webhook = webhook or os.environ.get(WEBHOOK)
    if webhook and not re.fullmatch(r"https?://[^\s/]+\S*", webhook):
        raise SmallfirstError("--webhook must be an address that starts with https:// or http://.")
    return webhook


def _check_names(tasks: Sequence[str], reserved: str) -> None:
    """A name is also a folder's, and some file systems ignore case."""
    if len(tasks) > MAX_TASKS:
        raise SmallfirstError(f"There are {len(tasks)} tasks, and a gateway serves {MAX_TASKS}. Start a second one.")
    folded = [reserved, *(str(task).casefold() for task in tasks)]
    for task in tasks:
        if not isinstance(task, str) or not TASK_NAME.fullmatch(task):
            raise SmallfirstError(f"{task!r} cannot name a task. Use up to 64 letters, digits, dots, _ and -.")
        if folded.count(task.casefold()) > 1:
            taken = "stands for requests of no known task" if task.casefold() == reserved else "is given twice"
            raise SmallfirstError(f"The name {task} {taken}. Choose another.")


def _refuse_a_person(stages: Sequence[Stage]) -> None:
    if any(is_person(stage.signature) for stage in stages):
        raise SmallfirstError("No request can wait for a person. Use `run`, which leaves such rows to be answered.")


def _stage(name: str, last: bool, max_new_tokens: int | None, config: Config, hardware: Hardware) -> Stage:
    """A server gets each request as it came, but a smaller model is greedy unless the client says otherwise."""
    spec = engine_registry.find_spec(name, config)
    decoding = Decoding(max_new_tokens=max_new_tokens or MAX_NEW_TOKENS)
    if spec.engine in engine_registry.SERVERS:
        decoding = Decoding(max_new_tokens=0 if last else max_new_tokens or 0, temperature=None if last else 0)
        spec = spec.model_copy(update={"completions": spec.completions is not False})
    signature = engine_registry.sign(spec, decoding, hardware)
    return Stage(name, signature, spec.prices or list_prices(signature))

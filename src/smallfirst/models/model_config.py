"""A model as a user names it: on the command line, or in models.toml."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, JsonValue, ValidationError, field_validator

from smallfirst.core.errors import SmallfirstError, first_problem
from smallfirst.core.files import Stored, StrPath
from smallfirst.core.model_signature import Server
from smallfirst.core.prices import Prices
from smallfirst.task.answer_fields import field_rules


class Pool(Stored):
    """A model's workers under --ray, and what each of them has."""

    workers: Annotated[int, Field(ge=1)] | None = None
    cpus: Annotated[float, Field(gt=0, le=1024)] | None = None
    gpus: Annotated[float, Field(ge=0, le=1)] | None = None


class ModelSpec(Server):
    """What is left as None is chosen by the engine, and then pinned by the signature."""

    model: str
    engine: str | None = None
    revision: str | None = None
    precision: str | None = None
    system: str | None = None
    prices: Prices | None = None
    ray: Pool = Pool()
    extra: dict[str, JsonValue] = {}
    thinking_tokens: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    api: Literal["chat", "responses"] | None = None
    completions: bool | None = None
    labels: dict[str, str | int | bool] = {}  # from a classifier's own to those of the references
    logprobs: bool | None = None  # whether to ask a server for them; by default all but the last model are asked


def _rules(given: Any) -> dict[str, str]:
    try:
        return field_rules(given)
    except (SmallfirstError, TypeError, AttributeError):
        raise ValueError('give each field exact, within:X, judge or ignore, as in { reason = "ignore" }') from None


def _several(given: Any) -> Any:
    return (given,) if isinstance(given, str) else given


class TaskSettings(Stored):
    """`[tasks.NAME]`. What is left out is as the command line has it."""

    keep: Annotated[float, Field(gt=0, le=0.999)] | None = None
    metric: str | None = None
    fields: Annotated[dict[str, str], BeforeValidator(_rules)] = {}
    always_defer: Annotated[tuple[str, ...], BeforeValidator(_several)] = ()

    def for_task(self, task: str, by_name: Mapping[str, "TaskSettings"]) -> "TaskSettings":
        fitting = (name for name in by_name if names_task(name, task))
        own = by_name.get(max(fitting, key=len, default=""), TaskSettings())
        return TaskSettings(
            keep=own.keep or self.keep,
            metric=own.metric or self.metric,
            fields=self.fields | own.fields,
            always_defer=(*self.always_defer, *own.always_defer),
        )


def names_task(given: str, task: str) -> bool:
    """A name that was found ends in a hash, which may be left out."""
    return f"{task}-".casefold().startswith(f"{given}-".casefold())


class _Config(Stored):
    models: dict[str, ModelSpec] = {}
    tasks: dict[str, TaskSettings] = {}

    @field_validator("models", mode="before")
    @classmethod
    def _named_after_their_tables(cls, models: Any) -> Any:
        """Where a table only adds prices or labels to a model, its name is the model's."""
        if not isinstance(models, dict):
            return models
        return {name: {"model": name} | spec if isinstance(spec, dict) else spec for name, spec in models.items()}


Config = Mapping[str, ModelSpec]


def read_config(path: StrPath | None) -> Config:
    return _read(path).models


def read_task_settings(path: StrPath | None) -> dict[str, TaskSettings]:
    return _read(path).tasks


def _read(path: StrPath | None) -> _Config:
    if path is None:
        return _Config()
    cure = 'Write each model as a table: [models.NAME] with model = "..." under it.'
    try:
        return _Config(**tomllib.loads(Path(path).read_text(encoding="utf-8-sig")))
    except FileNotFoundError:
        raise SmallfirstError(f"{path} does not exist. Give -c the path of a models.toml.") from None
    except ValidationError as error:
        raise SmallfirstError(
            f"{path}: {first_problem(error)}. {'' if 'tasks' in error.errors()[0]['loc'][:1] else cure}".rstrip()
        ) from None
    except ValueError as error:
        raise SmallfirstError(f"{path} is not valid UTF-8 TOML: {error}. {cure}") from None

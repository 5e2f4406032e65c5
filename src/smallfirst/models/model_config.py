"""A model as a user names it: on the command line, or in models.toml."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, ValidationError, field_validator

from smallfirst.core.errors import SmallfirstError, first_problem
from smallfirst.core.files import Stored, StrPath
from smallfirst.core.model_signature import Server
from smallfirst.core.prices import Prices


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


class _Config(Stored):
    models: dict[str, ModelSpec]

    @field_validator("models", mode="before")
    @classmethod
    def _named_after_their_tables(cls, models: Any) -> Any:
        """Where a table only adds prices or labels to a model, its name is the model's."""
        if not isinstance(models, dict):
            return models
        return {name: {"model": name} | spec if isinstance(spec, dict) else spec for name, spec in models.items()}


Config = Mapping[str, ModelSpec]


def read_config(path: StrPath | None) -> Config:
    if path is None:
        return {}
    cure = 'Write each model as a table: [models.NAME] with model = "..." under it.'
    try:
        return _Config(**tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))).models
    except FileNotFoundError:
        raise SmallfirstError(f"{path} does not exist. Give -c the path of a models.toml.") from None
    except ValidationError as error:
        raise SmallfirstError(f"{path}: {first_problem(error)}. {cure}") from None
    except ValueError as error:
        raise SmallfirstError(f"{path} is not valid UTF-8 TOML: {error}. {cure}") from None

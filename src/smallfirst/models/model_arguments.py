"""From the models as a user gives them to their names."""

import os
from collections.abc import Sequence
from typing import Any

from smallfirst.core.errors import SmallfirstError
from smallfirst.models import python_functions

Models = Sequence[Any] | Any  # names, folders, functions or estimators; or one of those


def listed(models: Models) -> list[Any]:
    """A scikit-learn pipeline looks like a list of its steps."""
    is_one = isinstance(models, str | os.PathLike) or callable(models) or hasattr(models, "predict_proba")
    return [models] if is_one else [] if models is None else list(models)


def model_names(models: Models) -> list[str]:
    names: list[str] = []
    for model in listed(models):
        names.append(os.fspath(model) if isinstance(model, str | os.PathLike) else python_functions.give(model, names))
    if not names or len(set(names)) < len(names):
        raise SmallfirstError("Name each model once, cheapest first: -m SMALL -m LARGE.")
    return names


def allow(models: Models) -> None:
    """Let a cascade run these functions and estimators, or import those that are named."""
    for name in model_names(models) if listed(models) else ():
        if name.startswith(f"{python_functions.PYTHON}:"):
            python_functions.allow(name.partition(":")[2])

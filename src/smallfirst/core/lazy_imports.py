"""Code that is loaded on first use: the extras, and what a user names."""

import importlib
import importlib.util
import re
import sys
from pathlib import Path
from typing import Any

from smallfirst.core.errors import SmallfirstError, first_line

EXTRAS = {
    "local": ("torch", "transformers", "ctranslate2", "av", "silero_vad"),
    "serve": ("starlette", "uvicorn", "prometheus_client", "python_multipart", "cachetools", "sqlalchemy", "alembic"),
    "postgres": ("psycopg",),
    "ray": ("ray", "pandas"),
    "anthropic": ("anthropic",),
    "hub": ("datasets",),
}


def require_extra(extra: str, purpose: str) -> None:
    """Name the install command where an extra is missing."""
    for module in EXTRAS[extra]:
        if importlib.util.find_spec(module) is None:
            raise SmallfirstError(
                f"{purpose} needs {module}, which comes with smallfirst[{extra}]. "
                f'In a clone of smallfirst, run: pip install ".[{extra}]"'
            )


def is_import_path(name: str) -> bool:
    return re.fullmatch(r"[A-Za-z_][\w.]*:[A-Za-z_]\w*", name) is not None


def import_named(path: str) -> Any:
    """The object at `package.module:name`. As with `python -m`, the current folder is searched too."""
    module, _, name = path.partition(":")
    here = str(Path.cwd())
    sys.path.append(here)
    try:
        return getattr(importlib.import_module(module), name)
    except Exception as error:
        raise SmallfirstError(
            f"Cannot import {path}: {first_line(error)}. Mend the module, and put it in this folder or on PYTHONPATH."
        ) from error
    finally:
        sys.path.remove(here)

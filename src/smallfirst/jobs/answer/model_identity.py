"""What decides a model's answers and is not in its signature: an address, or the values that a function reads."""

import ast
import dataclasses
import inspect
import os
import re
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from pydantic import BaseModel

from smallfirst.core.hashing import digest
from smallfirst.core.model_signature import Signature
from smallfirst.models import python_functions

DEPTH = 8
CHANGING_METHODS = ("append", "appendleft", "add", "extend", "insert", "update", "setdefault", "pop", "clear")
SECRET = re.compile(r"(?i)(?:^|_)(?:api_?key|token|secret|password)$")  # which may be renewed between two runs


def origin_of(signature: Signature) -> str | None:
    """A hash, or None where the signature says all."""
    if signature.server:
        address = signature.server.base_url or os.environ.get(f"{signature.engine.upper()}_BASE_URL", "")
        return digest(address.rstrip("/"))[:16]
    if signature.engine != python_functions.PYTHON:
        return None
    model = python_functions.given(signature)
    if hasattr(model, "predict_proba"):
        return None
    state = _State(model).of(model, DEPTH)
    is_all_source = inspect.isfunction(model) and model.__name__ != "<lambda>" and signature.revision and not state[1]
    return None if is_all_source else digest(state)[:16]


class _State:
    """Follows the user's own code and objects. Of a library's object, such as a client, only its type counts."""

    def __init__(self, model: Any) -> None:
        while isinstance(model, partial):
            model = model.func
        self._root = getattr(model, "__self__", model)
        self._package = _package_of(inspect.unwrap(model) if callable(model) else model)
        self._seen: dict[int, Any] = {}

    def of(self, value: Any, depth: int) -> Any:
        if value is None or isinstance(value, str | bytes | int | float | Enum | os.PathLike | re.Pattern | np.generic):
            return repr(value)
        if not depth or id(value) in self._seen:
            return None
        self._seen[id(value)] = value  # which keeps its id from being used again
        return self._parts(value, depth - 1)

    def _parts(self, value: Any, depth: int) -> Any:
        if isinstance(value, dict):
            return [[self.of(key, depth), self.of(item, depth)] for key, item in value.items()]
        if isinstance(value, list | tuple):
            return [self.of(item, depth) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(digest(self.of(item, depth)) for item in value)
        if isinstance(value, partial):
            names = value.func.__code__.co_varnames if inspect.isfunction(value.func) else ()
            places = (*names, *map(str, range(len(value.args))))
            given = dict(zip(places, value.args, strict=False)) | value.keywords
            return [self.of(value.func, depth), self._named(given, value.func, depth)]
        if isinstance(value, ModuleType | type):
            return value.__name__
        if inspect.isfunction(value):
            return self._function(value, depth)
        if inspect.isroutine(value) and hasattr(value, "__self__"):
            return [value.__name__, self.of(value.__self__, depth)]
        return self._object(value, depth)

    def _function(self, function: FunctionType, depth: int) -> Any:
        code = function.__code__
        if function.__globals__.get("__name__", "").partition(".")[0] != self._package:
            return [function.__qualname__, self.of(getattr(function, "__wrapped__", None), depth)]
        names = sorted({name for part in _codes(code) for name in part.co_names} & function.__globals__.keys())
        # A library's globals hold clients and counters, which differ from run to run.
        used = {} if "site-packages" in code.co_filename else {name: function.__globals__[name] for name in names}
        values = {name: value for name, value in used.items() if not isinstance(value, ModuleType)}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has no value yet
                values[name] = cell.cell_contents
        defaults = zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
        values |= dict(defaults) | (function.__kwdefaults__ or {})
        # Its source may be missing, as at a prompt, or be shared, as by two lambdas on one line.
        compiled = [
            [part.co_code.hex(), part.co_names, [self.of(constant, 2) for constant in part.co_consts]]
            for part in _codes(code)
        ]
        return [compiled, self._named(values, function, depth)]

    def _object(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if hasattr(value, "predict_proba") and hasattr(value, "get_params"):
            return re.sub(r"0x[0-9a-f]+", "", repr(value))
        is_own = _package_of(kind) == self._package and kind.__module__ != "builtins"
        is_record = dataclasses.is_dataclass(value) or isinstance(value, BaseModel | SimpleNamespace)
        if not (is_own or is_record or value is self._root):
            return [kind.__name__, self.of(vars(value).get("__wrapped__"), depth) if hasattr(value, "__dict__") else 0]
        classes = [own for own in kind.__mro__[::-1] if is_own and _package_of(own) == self._package]
        members = {name: item for own in classes for name, item in vars(own).items() if name[:2] != "__"}
        members |= {name: getattr(value, name, None) for name in getattr(kind, "__slots__", ()) if name[0] != "_"}
        members |= {name: item for name, item in getattr(value, "__dict__", {}).items() if is_own or name[0] != "_"}
        call = inspect.getattr_static(kind, "__call__", None)
        return [kind.__name__, self.of(call, depth), self._named(members, kind, depth)]

    def _named(self, values: Mapping[str, Any], code: Any, depth: int) -> list[Any]:
        idle = _idle_names(code)
        kept = sorted(name for name in values if name not in idle and not SECRET.search(name))
        return [[name, self.of(values[name], depth)] for name in kept]


def _package_of(value: Any) -> str:
    return str(getattr(value, "__module__", None) or "").partition(".")[0]


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _idle_names(code: Any) -> set[str]:
    """Counters, logs and caches, which the code only adds to, and limits, which only make it raise."""
    try:
        methods = (
            [item for item in vars(code).values() if inspect.isfunction(item)] if inspect.isclass(code) else [code]
        )
        sources = [inspect.getsource(method) for method in methods if method.__name__ not in ("__init__", "__repr__")]
        trees = [ast.parse(textwrap.dedent(source)) for source in sources]
    except (OSError, TypeError, SyntaxError, AttributeError):
        return set()
    nodes = [node for tree in trees for node in ast.walk(tree)]
    changed: list[ast.AST] = [node.target for node in nodes if isinstance(node, ast.AugAssign)]
    changed += [node.value for node in nodes if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)]
    changed += [node.value for node in nodes if isinstance(node, ast.Attribute) and node.attr in CHANGING_METHODS]
    guards = (node for node in nodes if isinstance(node, ast.If) and not node.orelse)
    guarding = {part for guard in guards if isinstance(guard.body[0], ast.Raise) for part in ast.walk(guard)}
    only_guarding = set(map(_name, guarding)) - {_name(node) for node in nodes if node not in guarding}
    # `prompt += text` changes a local copy, and leaves the value that was given as it is.
    shared = {name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
    local = {_name(node) for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)} - shared
    return (set(map(_name, changed)) - local) | only_guarding


def _name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""

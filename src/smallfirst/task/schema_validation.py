"""Whether an answer is one that its request allows: by its response format, its tools and its choice of tool."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from smallfirst.core.messages import ResponseFormat, Tool, parsed_arguments
from smallfirst.core.output import valid_json
from smallfirst.core.request import Request


class _Constraint(NamedTuple):
    wants_json: bool
    text: Any  # a validator, or None
    tools: dict[str | None, Any]
    choice: Any


def constraint_of(request: Request) -> str | None:
    """As JSON, so that the many requests which share one are compiled once. None allows any answer."""
    if not request.tools and not request.wants_json:
        return None
    response_format = request.response_format and request.response_format.stored()
    tools = [tool.stored() for tool in request.tools or ()]
    return json.dumps([tools, response_format, request.settings.get("tool_choice")])


def allows(constraint: str | None, text: str | None, calls: Sequence[Any] | None) -> bool:
    """A schema that cannot be checked allows nothing, so the last model answers."""
    if constraint is None:
        return not calls or valid_json(text, calls)
    try:
        return _allows(_compiled(constraint), text, calls)
    except Exception:  # jsonschema has no one class for a faulty schema
        return False


def _allows(constraint: _Constraint, text: str | None, calls: Sequence[Any] | None) -> bool:
    choice = constraint.choice
    if not calls:
        if constraint.tools and (choice == "required" or _named(choice)):
            return False
        if not constraint.wants_json:
            return True
        return valid_json(text, None) and (not constraint.text or constraint.text.is_valid(json.loads(text or "")))
    if choice == "none" or not valid_json(text, calls):
        return False
    for function in (call["function"] for call in calls if "function" in call):
        name = function["name"]
        if name not in constraint.tools or _named(choice) not in (None, name):
            return False
        validator = constraint.tools[name]
        if validator and not validator.is_valid(parsed_arguments(function.get("arguments"))):
            return False
    return True


def _named(choice: Any) -> str | None:
    return choice.get("function", {}).get("name") if isinstance(choice, dict) else None


@lru_cache(maxsize=256)
def _compiled(constraint: str) -> _Constraint:
    tools, stored_format, choice = json.loads(constraint)
    response_format = ResponseFormat.from_stored(stored_format or {})
    validators = {tool.name: _validator(tool.parameters) for tool in map(Tool.from_stored, tools or ())}
    return _Constraint(response_format.kind != "other", _validator(response_format.schema), validators, choice)


def _validator(schema: Any) -> Any:
    if not schema:
        return None
    from jsonschema import Draft202012Validator, validators
    from referencing import Registry

    # With a registry of its own, it fetches no `$ref` from the network.
    return validators.validator_for(schema, Draft202012Validator)(schema, registry=Registry())

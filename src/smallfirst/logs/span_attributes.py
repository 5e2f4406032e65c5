"""A span's attributes, whose dotted names stand for nested lists and objects."""

from typing import Any

from smallfirst.core.messages import Json
from smallfirst.data.row import is_blank

# Their values are objects in their own right.
WHOLE = ("gen_ai.input.messages", "gen_ai.output.messages", "gen_ai.system_instructions", "gen_ai.tool.definitions")
WHOLE_ENDINGS = ("invocation_parameters", "json_schema", "arguments", ".value")


def flattened(nested: Any, name: str = "") -> Json:
    """Some exports nest the attributes again. This undoes that, and drops the empty ones."""
    if not name.endswith((*WHOLE, *WHOLE_ENDINGS)):
        if isinstance(nested, list) and any(isinstance(item, dict) for item in nested):
            nested = dict(enumerate(nested))
        if isinstance(nested, dict):
            pairs = (flattened(value, f"{name}.{key}" if name else key).items() for key, value in nested.items())
            return {key: value for items in pairs for key, value in items}
    return {} if is_blank(nested) else {name: nested}


def numbered(attributes: Json, prefix: str) -> list[Json]:
    """For each N in `prefix.N.…`, in the order of the numbers, the attributes below it."""
    items: dict[int, Json] = {}
    for name, value in attributes.items():
        number, _, rest = name.removeprefix(f"{prefix}.").partition(".")
        if name.startswith(f"{prefix}.") and number.isdecimal():
            items.setdefault(int(number), {})[rest] = value
    return [items[number] for number in sorted(items)]

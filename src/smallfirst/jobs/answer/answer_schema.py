"""`--schema`: what is asked of each answer, and its fields as columns."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from smallfirst.core.errors import SmallfirstError, first_line
from smallfirst.core.files import StrPath
from smallfirst.core.messages import Json, ResponseFormat

GivenSchema = StrPath | Mapping[str, Any] | type[BaseModel]

MAX_BYTES = 2**20
MAX_COLUMNS = 1000


def response_format_of(given: GivenSchema) -> ResponseFormat:
    """From a JSON schema, bare or as OpenAI's `response_format` wraps it."""
    from jsonschema import Draft202012Validator, SchemaError, validators

    where = str(given) if isinstance(given, str | os.PathLike) else "The schema"
    try:
        schema = _read(given)
        for wrapper in ("json_schema", "schema"):
            schema = schema[wrapper] if isinstance(schema, dict) and isinstance(schema.get(wrapper), dict) else schema
        if not isinstance(schema, dict) or not schema.keys() & {"type", "properties", "$ref", "anyOf", "enum"}:
            raise ValueError("it has neither a type nor properties")
        validators.validator_for(schema, Draft202012Validator).check_schema(schema)
    except (OSError, ValueError, TypeError, RecursionError, SchemaError) as error:
        raise SmallfirstError(
            f"{where} is no JSON schema: {first_line(error)}. Write one such as "
            '{"type": "object", "properties": {"total": {"type": "number"}}}.'
        ) from None
    named: Json = {"name": "answer", **({"strict": True} if _is_strict(schema) else {})}
    return ResponseFormat.from_stored({"type": "json_schema", "json_schema": named | {"schema": schema}})


def _read(given: GivenSchema) -> Any:
    if isinstance(given, type) and issubclass(given, BaseModel):
        return given.model_json_schema()
    if isinstance(given, Mapping):
        return json.loads(json.dumps(dict(given)))
    if Path(given).stat().st_size > MAX_BYTES:
        raise ValueError("it is over 1 MiB")
    return json.loads(Path(given).read_bytes())


def _is_strict(schema: Any) -> bool:
    """OpenAI enforces a schema only where each object requires all of its keys and allows no others."""
    if isinstance(schema, list):
        return all(map(_is_strict, schema))
    if not isinstance(schema, dict):
        return True
    if schema.keys() & {"uniqueItems", "allOf", "oneOf", "not", "if", "patternProperties"}:
        return False
    if "object" in schema.get("type", ()):
        is_closed = schema.get("additionalProperties") is False
        if not is_closed or set(schema.get("required", ())) != set(schema.get("properties", ())):
            return False
    inner = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
    return _is_strict([*inner, schema.get("items"), schema.get("anyOf")])


def field_columns(schema: Json, answers: Sequence[str | None]) -> dict[str, list[Any]]:
    """In the schema's order. A nested object has a column for each of its fields, and a list is JSON."""
    flat = {answer: _flat(json.loads(answer), "") for answer in set(answers) if answer}
    given = dict.fromkeys(name for answer in answers if answer for name in flat[answer] if name)
    tops = dict.fromkeys([*schema.get("properties", ()), *(name.partition(".")[0] for name in given)])
    names = []
    for top in tops:
        inner = [name for name in given if name.startswith(f"{top}.")]
        names += inner or [top]
    rows = [flat[answer] if answer else {} for answer in answers]
    return {name: [row.get(name) for row in rows] for name in names[:MAX_COLUMNS]}


def _flat(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {name: json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value}
    inner = (_flat(item, f"{name}.{key}" if name else key) for key, item in value.items())
    return {key: item for own in inner for key, item in own.items()}

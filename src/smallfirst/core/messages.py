"""The turns of a chat, its tools and its response format, in no provider's format.

Each reads and writes its stored form, which is that of the exchange format and of chat templates. What it has no
name for stays in `other`, so nothing is lost on the way, and an input keeps its hash.
"""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

Json = dict[str, Any]


def parsed_arguments(arguments: Any) -> Any:
    """A tool call's arguments as a value. Empty ones are an empty object, and what is no JSON stays as it is."""
    with suppress(ValueError, TypeError, RecursionError):
        return json.loads(arguments or "{}")
    return arguments


def _take(fields: Json, name: str, kind: type) -> Any:
    """Remove and give a field, where it is of that kind."""
    return fields.pop(name) if isinstance(fields.get(name), kind) else None


def _given(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _function(stored: Any) -> Json | None:
    is_function = isinstance(stored, dict) and stored.get("type") == "function"
    function = stored.get("function") if is_function else None
    return dict(function) if isinstance(function, dict) and isinstance(function.get("name"), str) else None


@dataclass(frozen=True, slots=True)
class ContentPart:
    """A piece of a message: a text, or else an attachment such as an image."""

    text: str | None = None
    other: Json = field(default_factory=dict)

    @classmethod
    def from_stored(cls, stored: Json) -> "ContentPart":
        other = dict(stored)
        return cls(_take(other, "text", str), other)

    def stored(self) -> Json:
        return (self.other or ({} if self.text is None else {"type": "text"})) | _given(text=self.text)


@dataclass(frozen=True, slots=True)
class ToolCall:
    """`arguments` is JSON text, as the model wrote it."""

    name: str
    arguments: str
    id: str | None = None
    other: Json = field(default_factory=dict)

    @classmethod
    def from_stored(cls, stored: Any) -> "ToolCall | None":
        """None for anything but a plain call of a function."""
        function = _function(stored)
        if not function or function.keys() != {"name", "arguments"} or not isinstance(function["arguments"], str):
            return None
        other = {name: value for name, value in stored.items() if name not in ("type", "function")}
        return cls(function["name"], function["arguments"], _take(other, "id", str), other)

    def stored(self) -> Json:
        function = {"name": self.name, "arguments": self.arguments}
        return _given(id=self.id, type="function", function=function) | self.other


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: str | tuple[ContentPart, ...] | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None  # of the call whose result this is
    other: Json = field(default_factory=dict)

    @classmethod
    def from_stored(cls, stored: Json) -> "Message":
        other = dict(stored)
        content = _take(other, "content", str)
        parts = other.get("content")
        if isinstance(parts, list) and all(isinstance(part, dict) and part.keys() - {"text"} for part in parts):
            content = tuple(map(ContentPart.from_stored, other.pop("content")))
        listed = other.get("tool_calls")
        calls = tuple(filter(None, map(ToolCall.from_stored, listed))) if isinstance(listed, list) else ()
        if not calls or len(calls) < len(other["tool_calls"]):
            calls = ()
        else:
            del other["tool_calls"]
        return cls(other.pop("role"), content, calls, _take(other, "tool_call_id", str), other)

    def stored(self) -> Json:
        content = [part.stored() for part in self.content] if isinstance(self.content, tuple) else self.content
        calls = [call.stored() for call in self.tool_calls] or None
        return _given(role=self.role, content=content, tool_calls=calls, tool_call_id=self.tool_call_id) | self.other

    @property
    def text(self) -> str | None:
        """None where it holds anything but text."""
        if isinstance(self.content, tuple):
            texts = [part.text for part in self.content if part.text is not None]
            return "\n".join(texts) if len(texts) == len(self.content) else None
        return None if self.other.get("content") else self.content or ""

    @property
    def is_instruction(self) -> bool:
        return self.role in ("system", "developer")


@dataclass(frozen=True, slots=True)
class Tool:
    """A function that the model may call. Any other tool has no name, and is all in `other`."""

    name: str | None
    description: str | None = None
    parameters: Json | None = None  # a JSON schema
    other: Any = field(default_factory=dict)

    @classmethod
    def from_stored(cls, stored: Any) -> "Tool":
        function = _function(stored)
        if not function or len(stored) > 2:
            return cls(None, other=stored)
        return cls(
            function.pop("name"), _take(function, "description", str), _take(function, "parameters", dict), function
        )

    def stored(self) -> Any:
        if self.name is None:
            return self.other
        function = _given(name=self.name, description=self.description, parameters=self.parameters)
        return {"type": "function", "function": function | self.other}


@dataclass(frozen=True, slots=True)
class ResponseFormat:
    """Any JSON object, one that fits `schema`, or some other format."""

    kind: Literal["json", "schema", "other"]
    schema: Json | None = None
    other: Json = field(default_factory=dict)

    @classmethod
    def from_stored(cls, stored: Json) -> "ResponseFormat":
        other = dict(stored)
        if stored.get("type") == "json_schema":
            named = dict(_take(other, "json_schema", dict) or {})
            schema = _take(named, "schema", dict)
            return cls("schema", schema, other | {"json_schema": named} if schema is not None else stored)
        return cls("json" if stored.get("type") == "json_object" else "other", None, other)

    def stored(self) -> Json:
        kind = {"json": {"type": "json_object"}, "schema": {"type": "json_schema"}, "other": {}}[self.kind]
        if self.schema is None:
            return kind | self.other
        named = self.other.get("json_schema", {"name": "answer"})
        return kind | self.other | {"json_schema": named | {"schema": self.schema}}

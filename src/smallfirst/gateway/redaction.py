"""An operator's function that rewrites each text before anything stores it."""

import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from smallfirst.core.output import Output
from smallfirst.core.request import Request, read_input

STRUCTURE = ("role", "type", "id", "tool_call_id")


class Redaction:
    """Its methods raise whatever the function does."""

    def __init__(self, function: Callable[[str], str]) -> None:
        self._function = function

    def of_text(self, text: str) -> str:
        if not isinstance(redacted := self._function(text), str):
            raise TypeError("it gave no text")
        return redacted

    def of_request(self, request: Request) -> Request | None:
        """None where the function fails, and so nothing of the request may be stored."""
        try:
            return Request(**read_input(self._within(request.stored_input())), settings=self._within(request.settings))
        except Exception:
            return None

    def of_output(self, output: Output) -> Output:
        """An answer that was changed becomes like no other, or a student would learn to give the placeholder."""
        texts = {name: getattr(output, name) for name in ("text", "tool_calls", "samples", "error")}
        redacted = self._within(texts)
        if redacted == texts:
            return output
        text = None if output.error else f"{redacted['text'] or ''} [redacted {uuid.uuid4().hex[:12]}]"
        return replace(output, text=text, error=redacted["error"], tool_calls=None, samples=None, tokens=None)

    def _within(self, value: Any) -> Any:
        if isinstance(value, dict):
            is_kept = {name: name in STRUCTURE and isinstance(inner, str) for name, inner in value.items()}
            return {name: inner if is_kept[name] else self._within(inner) for name, inner in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(self._within, value))
        return self.of_text(value) if isinstance(value, str) else value

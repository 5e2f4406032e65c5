"""One input, with its references."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from smallfirst.core.hashing import digest, file_hash

Message = dict[str, Any]


@dataclass(frozen=True)
class Example:
    """A rendered input: a prompt, chat messages, or the path of an audio file."""

    id: str
    prompt: str | None = None
    messages: list[Message] | None = None
    audio: str | None = None
    tools: list[dict[str, Any]] | None = None
    response_format: dict[str, Any] | None = None
    references: tuple[str, ...] = ()
    split: str | None = None
    group: str | None = None
    columns: dict[str, str] | None = None  # a hash of each other value in its row, for a later --group

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None and name != "input_hash"}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Example":
        return cls(**{**fields, "references": tuple(fields["references"])})

    def as_text(self) -> str:
        """The input as one text, with a line for each turn of a chat."""
        turns = (f"{message['role']}: {message.get('content') or ''}" for message in self.messages or ())
        return self.prompt or self.audio or "\n".join(turns)

    def chat(self, system: str | None) -> list[Message]:
        """The input as messages, after `system` unless it brings its own."""
        messages = self.messages or [{"role": "user", "content": self.prompt}]
        opened = not system or messages[0]["role"] in ("system", "developer")
        return messages if opened else [{"role": "system", "content": system}, *messages]

    @property
    def lone_text(self) -> str | None:
        """The prompt, or the text of a chat that is one message from a user."""
        [first, *others] = self.messages or [{}]
        lone = not others and first.keys() == {"role", "content"} and first["role"] == "user"
        return first["content"] if lone and isinstance(first["content"], str) else self.prompt

    @property
    def wants_json(self) -> bool:
        return (self.response_format or {}).get("type") in ("json_object", "json_schema")

    @cached_property
    def input_hash(self) -> str:
        """Equal for equal inputs. An example imported without its input is known by its id."""
        if self.audio:
            return digest({"audio": _content_hash(self.audio)})
        parts = {name: getattr(self, name) for name in ("prompt", "messages", "tools", "response_format")}
        parts |= {"prompt": self.lone_text, "messages": None} if self.lone_text else {}
        given = {name: value for name, value in parts.items() if value is not None}
        return digest(given or {"id": self.id})


def _content_hash(path: str) -> str:
    """A file may move and keep its outputs. One that cannot be read becomes that row's error later."""
    try:
        return file_hash(Path(path)) if Path(path).is_file() else path
    except OSError:
        return path

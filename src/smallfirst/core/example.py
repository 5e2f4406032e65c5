"""One input, with its references."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from smallfirst.core.hashing import digest

Message = dict[str, Any]


@dataclass(frozen=True)
class Example:
    """A rendered input: a prompt, or chat messages."""

    id: str
    prompt: str | None = None
    messages: list[Message] | None = None
    tools: list[dict[str, Any]] | None = None
    response_format: dict[str, Any] | None = None
    references: tuple[str, ...] = ()
    split: str | None = None
    group: str | None = None
    columns: dict[str, str] | None = None  # a hash of each other value in its row, for a later --group

    @cached_property
    def input_hash(self) -> str:
        """Equal for equal inputs. An example imported without its input is known by its id."""
        parts = {name: getattr(self, name) for name in ("prompt", "messages", "tools", "response_format")}
        given = {name: value for name, value in parts.items() if value is not None}
        return digest(given or {"id": self.id})

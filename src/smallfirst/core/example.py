"""One request of a file or a recording, with what is known about it."""

from dataclasses import dataclass, field, fields
from typing import Any

from smallfirst.core.messages import Json
from smallfirst.core.request import INPUT_KEYS, Request, read_input


@dataclass(frozen=True, kw_only=True)
class Example(Request):
    id: str
    references: tuple[str, ...] = ()
    split: str | None = None
    group: str | None = None
    columns: dict[str, str] | None = None  # a hash of each other value in its row, for a later --group
    time: float | None = None  # when it was asked, in seconds since 1970
    served_by: str | None = None  # the cascade that answered it
    random: bool | None = None  # False where it was picked for a reason, and so may teach but never test
    draw_key: str | None = field(default=None, compare=False)  # where it has outputs of its own in a recording

    @classmethod
    def of(cls, request: Request, **known: Any) -> "Example":
        return cls(**{name: getattr(request, name) for name in (*INPUT_KEYS, "settings")}, **known)

    @classmethod
    def adopting(cls, fields: Json) -> "Example":
        """As `Example(**fields)`, where a frozen class would set every field through a call. It keeps the dict."""
        example = object.__new__(cls)
        if "settings" not in fields:
            fields["settings"] = {}
        object.__setattr__(example, "__dict__", fields)
        return example

    @property
    def key(self) -> str:
        return self.draw_key or (super().key if self.settings else self.input_hash)

    def _without_input(self) -> Json:
        return {"id": self.id}

    def to_dict(self) -> Json:
        plain = {name: value for name, value in vars(self).items() if name in _PLAIN and value is not None}
        return plain | ({"prompt": self.prompt} if self.is_bare else self.stored_input())

    @classmethod
    def from_dict(cls, stored: Json) -> "Example":
        given = stored if stored.keys().isdisjoint(STRUCTURED) else stored | read_input(stored)
        return cls.adopting(given | {"references": tuple(stored.get("references") or ())})


_PLAIN = {entry.name for entry in fields(Example) if entry.name not in (*INPUT_KEYS, "original")}
STRUCTURED = ("messages", "tools", "response_format")

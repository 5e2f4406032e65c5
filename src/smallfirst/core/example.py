"""One request of a file or a recording, with what is known about it."""

from dataclasses import dataclass, field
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

    @property
    def key(self) -> str:
        return self.draw_key or (super().key if self.settings else self.input_hash)

    def _without_input(self) -> Json:
        return {"id": self.id}

    @classmethod
    def from_dict(cls, stored: Json) -> "Example":
        given = stored if stored.keys().isdisjoint(STRUCTURED) else stored | read_input(stored)
        known: Json = given | {"references": tuple(stored.get("references") or ())}
        return cls(**known)


STRUCTURED = ("messages", "tools", "response_format")

"""What a task's answers are made of: a tree of fields, each chosen or copied. It holds no request's own value."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from smallfirst.core.files import Stored
from smallfirst.students.fields.document import Document, PieceRange
from smallfirst.students.fields.rewriting import Conventions, Rewriting
from smallfirst.task.slots import value_hash

# What a field can be beside a constant, which is JSON.
ABSENT = "absent"
COPIED = "copied"
OBJECT = "object"
LIST = "list"
CALLS = "calls "  # and then their names
ITEM = "[]"  # the key of a list's item that is no object


class Missing:
    """The value of a key that an object lacks."""


MISSING = Missing()


class ToolArguments(dict[str, Any]):
    """Each call's arguments under its number and name, so that a second call is just more fields."""

    @classmethod
    def of(cls, calls: Sequence[Any]) -> "ToolArguments":
        return cls({f"{number} {call['name']}": call["arguments"] for number, call in enumerate(calls)})

    def calls(self) -> list[Any]:
        return [{"name": key.partition(" ")[2], "arguments": arguments} for key, arguments in self.items()]


def constant(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return ABSENT if value is MISSING else json.dumps(value, ensure_ascii=False)


def alias_of(written: str) -> str:
    return value_hash(written.casefold())


class Copying(Stored):
    """`aliases` are words that stand for a constant, as € does for EUR."""

    role: int
    days_role: int | None = None
    rewritings: tuple[Rewriting, ...]
    aliases: dict[str, str] = {}

    @property
    def roles(self) -> list[int]:
        return [self.role] if self.days_role is None else [self.role, self.days_role]

    def value(
        self, document: Document, span: PieceRange, role: int, conventions: Conventions, siblings: Mapping[str, Any]
    ) -> Any:
        """None where no rewriting applies."""
        if role == self.role and self.aliases and (known := self.aliases.get(alias_of(document.written(span)))):
            return json.loads(known)
        fitting = (one for one in self.rewritings if (one.reads == "days") == (role == self.days_role))
        values = (rewriting.value(document, span, conventions, siblings) for rewriting in fitting)
        return next((value for value in values if value is not None), None)


class ItemShape(Stored):
    """A kind of item in a list. The tagger marks its first value with `role`, which tells its constants too."""

    role: int
    first: str
    parts: dict[str, str]  # a constant or COPIED


class Field(Stored):
    """From `column` on, the head scores the options, the members and the usual sets. Each kind has an "other" too."""

    options: tuple[str, ...]
    column: int
    copying: Copying | None = None
    children: dict[str, "Field"] = {}
    members: tuple[str, ...] = ()  # a list's items that are constants
    usual_sets: tuple[tuple[int, ...], ...] = ()  # of members that often come together
    shapes: tuple[ItemShape, ...] = ()
    item_copying: dict[str, Copying] = {}
    is_call: bool = False  # the arguments of a tool call

    @property
    def member_column(self) -> int:
        return self.column + len(self.options) + 1

    def keys_of(self, option: str) -> list[str]:
        if option.startswith(CALLS):
            return list(json.loads(option.removeprefix(CALLS)))
        return [key for key in self.children if not self.children[key].is_call] if option == OBJECT else []

    def constants(self) -> Iterator[str]:
        """The texts and the tools that are chosen here or below."""
        for option in (*self.options, *self.members):
            if option.startswith(CALLS):
                yield from (key.partition(" ")[2] for key in self.keys_of(option))
            elif option.startswith('"') and option != '""':
                yield json.loads(option)
        for child in self.children.values():
            yield from child.constants()

    def roles(self, option: str | None = None) -> Iterator[int]:
        """Those that the tagger may give, under one option or under any."""
        for copying in filter(None, [self.copying, *self.item_copying.values()]):
            yield from copying.roles
        yield from (shape.role for shape in self.shapes)
        for key in self.children if option is None else self.keys_of(option):
            yield from self.children[key].roles()


class AnswerLayout(Stored):
    root: Field
    columns: int
    role_count: int
    conventions: dict[str, int] = {}
    fence: str | None = None  # the line that opens a block of code, where the last model puts its JSON in one

    def label(self, value: Any) -> str:
        """As `label_encoding` has them."""
        if isinstance(value, ToolArguments):
            return json.dumps(value.calls(), ensure_ascii=False)
        if isinstance(value, str):
            return json.dumps(value)
        text = json.dumps(value, ensure_ascii=False)
        return json.dumps(f"{self.fence}\n{text}\n```" if self.fence else text)

"""A task's fixed text and its slots. A request fits or it does not, and nothing here guesses."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Self

from pydantic import model_validator

from smallfirst.core.files import Stored
from smallfirst.core.hashing import digest
from smallfirst.core.request import Request
from smallfirst.task.alignment import values_in
from smallfirst.task.slots import Slot, SlotValue
from smallfirst.task.tokens import splits_a_word
from smallfirst.task.turns import USER, Turn, asking_turn, turns_of

WORDING = "wording"  # the slot that says which of several prompts a request has


class TurnTemplate(Stored):
    """There is a slot between each two fixed parts."""

    role: str
    fixed: tuple[str, ...] = ("", "")
    slots: tuple[Slot, ...] = (Slot(),)

    @model_validator(mode="after")
    def _alternates(self) -> Self:
        if len(self.fixed) != len(self.slots) + 1:
            raise ValueError("a slot must stand between each two fixed parts")
        return self

    def values(self, text: str) -> list[str] | None:
        values = values_in(text, self.fixed)
        for slot, value, before, after in zip(self.slots, values or (), self.fixed, self.fixed[1:], strict=False):
            # Or else a fixed "up to 100" would take "up to 1000".
            runs_on = slot.kind == "text" and value[:1].isdigit() and before[-1:].isdigit()
            if runs_on or not slot.takes(value) or (slot.kind == "value" and splits_a_word(value, after)):
                return None
        return values


class Variant(Stored):
    """One shape of conversation, under one wording. `wording` names that where a task has several."""

    turns: tuple[TurnTemplate, ...]
    wording: str | None = None

    @cached_property
    def fixed_text(self) -> str:
        return "\n".join(part for turn in self.turns for part in turn.fixed if part)

    @cached_property
    def roles(self) -> list[str]:
        return [turn.role for turn in self.turns]

    @cached_property
    def _names(self) -> list[list[str]]:
        """Equal across variants that open alike."""
        return [
            [digest(turn.role, place, index, before)[:8] for index, before in enumerate(turn.fixed[:-1])]
            for place, turn in enumerate(self.turns)
        ]

    def slots(self, turns: Sequence[Turn]) -> list[SlotValue] | None:
        if [turn.role for turn in turns] != self.roles:
            return None
        asking = asking_turn(self.roles)
        filled = [SlotValue(WORDING, Slot(kind="choice"), self.wording, False)] if self.wording else []
        for place, (template, turn, names) in enumerate(zip(self.turns, turns, self._names, strict=True)):
            if (values := template.values(turn.text)) is None:
                return None
            filled += (
                SlotValue(*slot, place == asking, turn.role) for slot in zip(names, template.slots, values, strict=True)
            )
        return filled


ANY_TEXT = Variant(turns=(TurnTemplate(role=USER),))


class Match(NamedTuple):
    """The variant that a request fits, and its slots."""

    variant: Variant
    slots: list[SlotValue]


class Prompt(Stored):
    """With `variants` None, the recording had no inputs, and so nothing is known that a request could differ from."""

    variants: tuple[Variant, ...] | None = None  # the one with most fixed text first
    implied_system: str | None = None  # which the model's own settings add, and an application may send itself

    @cached_property
    def takes_any_text(self) -> bool:
        return self.variants is None or any(variant.turns == ANY_TEXT.turns for variant in self.variants)

    def match(self, request: Request) -> Match | None:
        if self.variants is None:
            return Match(ANY_TEXT, [SlotValue("", Slot(), request.lone_text or request.as_text(), True, USER)])
        turns = turns_of(request, self.implied_system)
        for variant in self.variants:
            if (filled := variant.slots(turns)) is not None:
                return Match(variant, filled)
        return None

    def slots(self, request: Request) -> list[SlotValue] | None:
        return match.slots if (match := self.match(request)) else None

    def fits(self, request: Request) -> bool:
        return (self.takes_any_text and request.is_bare) or self.match(request) is not None

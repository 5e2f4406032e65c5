"""Putting one answer together from the head's scores and the tagger's spans, with the evidence for each part."""

import json
import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from smallfirst.core.arrays import Floats
from smallfirst.students.fields.answer_layout import (
    ABSENT,
    CALLS,
    COPIED,
    ITEM,
    LIST,
    MISSING,
    OBJECT,
    AnswerLayout,
    Field,
    ItemShape,
    ToolArguments,
    constant,
)
from smallfirst.students.fields.document import Document, PieceRange
from smallfirst.students.fields.tagger import Tagging

FieldPath = tuple[str, ...]
Means = Literal["choosing", "members", "copying"]

SURE = 1e-4
LEAST_CHANCE = 0.3  # by the tagger; where it never erred, calibration would trust any guess
LIKELY_SET = 0.3
LEAST_MASS = 0.3  # a field of one tool has scores only as high as that tool is likely


class FieldChoice(NamedTuple):
    """One thing that may be wrong. `value` is the head's targets from `column` on, or else the field's own."""

    path: FieldPath
    means: Means
    evidence: tuple[float, float]
    column: int | None
    value: Any


def best_option(field: Field, scores: Floats, barred: str | None = None) -> tuple[int | None, float]:
    """Its place, and its lead over all others."""
    places = [place for place, option in enumerate(field.options) if option != barred]
    if not places:
        return None, -1.0
    place = max(places, key=lambda place: scores[field.column + place])
    return place, _lead(field, scores, place)


def _lead(field: Field, scores: Floats, place: int) -> float:
    own = scores[field.column : field.member_column].tolist()
    mass = max(sum(own), LEAST_MASS)
    return float(own.pop(place) - max(own)) / mass


def _of_margin(margin: float) -> tuple[float, float]:
    return margin, -math.log(max(1 - margin, 0.02))


def _log_odds(chance: float) -> float:
    chance = min(max(chance, SURE), 1 - SURE)
    return math.log(chance / (1 - chance))


class Filling:
    """`is_whole` is False where a part could not be made, or a span has no place. The answer is then not given."""

    def __init__(self, layout: AnswerLayout, document: Document, scores: Floats, tagging: Tagging) -> None:
        self.choices: list[FieldChoice] = []
        self.copied: list[str] = []
        self.is_whole = document.is_whole
        self._layout = layout
        self._document = document
        self._scores = scores
        self._tagging = tagging
        self._unused = set(tagging.spans)
        self.value = self._field(layout.root, (), {})
        del self._document, self._tagging  # which are large, and many answers are held at once
        copying = (choice.evidence[0] for choice in self.choices if choice.means == "copying")
        self.is_whole &= min(copying, default=0.0) >= _log_odds(LEAST_CHANCE)
        self.is_whole &= not self._unused and self.value not in (MISSING, None)

    def _spans(self, roles: list[int]) -> list[tuple[PieceRange, float, int]]:
        self._unused.difference_update(roles)
        return sorted((span, chance, role) for role in roles for span, chance in self._tagging.spans.get(role, ()))

    def _rival(self, roles: list[int]) -> float:
        return max(float(self._tagging.rivals[role]) for role in roles)

    def _field(self, field: Field, path: FieldPath, siblings: Mapping[str, Any]) -> Any:
        if field.copying and (spans := self._spans(field.copying.roles)):
            return self._copied(field, path, spans, siblings)
        if any(shape.role in self._tagging.spans for shape in field.shapes):
            return self._list(field, path)
        place, margin = best_option(field, self._scores, COPIED)
        if place is None:
            self.is_whole = False
            return None
        option = field.options[place]
        if field.copying:
            evidence = _log_odds(1 - self._rival(field.copying.roles)), margin
            self.choices.append(FieldChoice(path, "copying", evidence, field.column + place, [1]))
        elif len(field.options) > 1 or margin < 0.99:
            self.choices.append(FieldChoice(path, "choosing", _of_margin(margin), field.column + place, [1]))
        if option == LIST:
            return self._list(field, path)
        if option == OBJECT or option.startswith(CALLS):
            filled = self._object(field, path, field.keys_of(option))
            return filled if option == OBJECT else ToolArguments(filled)
        return MISSING if option == ABSENT else json.loads(option)

    def _object(self, field: Field, path: FieldPath, keys: list[str]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key in sorted(keys, key=lambda key: _is_computed(field.children[key])):
            values[key] = self._field(field.children[key], (*path, key), values)
        return {key: values[key] for key in keys if values[key] is not MISSING}

    def _copied(
        self, field: Field, path: FieldPath, spans: list[tuple[PieceRange, float, int]], siblings: Mapping[str, Any]
    ) -> Any:
        """A value may stand in several places. The surest is taken, and one that differs casts doubt on it."""
        assert field.copying
        read = [
            (chance, field.copying.value(self._document, span, role, self._layout.conventions, siblings), span)
            for span, chance, role in spans
        ]
        if not (readable := [one for one in read if one[1] is not None]):
            self.is_whole = False
            return None
        chance, value, span = max(readable, key=lambda one: one[0])
        rivals = [other for other, theirs, _ in read if theirs != value]
        chance *= 1 - max([self._rival(field.copying.roles), *rivals])
        margin = _lead(field, self._scores, field.options.index(COPIED))
        self.choices.append(FieldChoice(path, "copying", (_log_odds(chance), margin), None, value))
        self.copied.append(self._document.written(span))
        return value

    def _list(self, field: Field, path: FieldPath) -> list[Any]:
        """Copied items in the order of the text, and then the members that are chosen."""
        roles = [*(shape.role for shape in field.shapes), *(one.role for one in field.item_copying.values())]
        spans = self._spans(roles)
        items = self._items(field, spans)
        items += self._members(field, path)
        if roles:
            chance = math.prod(chance for _, chance, _ in spans) * (1 - self._rival(roles))
            self.choices.append(FieldChoice(path, "copying", (_log_odds(chance), 0.0), None, items))
        return items

    def _members(self, field: Field, path: FieldPath) -> list[Any]:
        """Each member is scored alone, and each usual set as a whole, since members depend on each other."""
        first_set = field.member_column + len(field.members) + 1
        leads = [2 * score - 1 for score in self._scores[field.member_column : first_set].tolist()]
        of_sets = self._scores[first_set : first_set + len(field.usual_sets) + 1].tolist()
        chosen = tuple(place for place, lead in enumerate(leads[:-1]) if lead > 0)
        best = max(range(len(of_sets)), key=of_sets.__getitem__)
        margin = -of_sets[best] if best < len(field.usual_sets) else 0.0
        if best < len(field.usual_sets) and (of_sets[best] >= LIKELY_SET or set(chosen) == set(field.usual_sets[best])):
            chosen = field.usual_sets[best]
            margin = of_sets.pop(best) - max(of_sets)
        is_in = [place in chosen for place in range(len(leads))]
        odds = (
            2 * first + second
            for first, second in (_of_margin(a if b else -a) for a, b in zip(leads, is_in, strict=True))
        )
        chance = math.prod(1 / (1 + math.exp(-max(one, -30))) for one in odds)
        self.choices.append(FieldChoice(path, "members", (_log_odds(chance), margin), field.member_column, is_in))
        return [json.loads(field.members[place]) for place in chosen]

    def _items(self, field: Field, spans: list[tuple[PieceRange, float, int]]) -> list[Any]:
        opened: list[tuple[ItemShape, dict[str, Any]]] = []
        shapes = {shape.role: shape for shape in field.shapes}
        keys = {copying.role: key for key, copying in field.item_copying.items()}
        for span, _, role in spans:
            if role in shapes:
                opened.append((shapes[role], {}))
            key = shapes[role].first if role in shapes else keys[role]
            if not opened or key in opened[-1][1] or opened[-1][0].parts.get(key) != COPIED:
                self.is_whole = False
                continue
            copying = field.item_copying[key]
            opened[-1][1][key] = copying.value(self._document, span, copying.role, self._layout.conventions, {})
            self.copied.append(self._document.written(span))
        items = []
        for shape, values in opened:
            item = {key: values.get(key) if part == COPIED else json.loads(part) for key, part in shape.parts.items()}
            self.is_whole &= all(item[key] is not None for key, part in shape.parts.items() if part == COPIED)
            items.append(item.get(ITEM, item))
        return list({constant(item): item for item in items}.values()) if ITEM in field.item_copying else items


def _is_computed(field: Field) -> bool:
    return bool(field.copying and field.copying.days_role is not None)

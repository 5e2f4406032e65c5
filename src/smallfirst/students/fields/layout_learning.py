"""From the last model's answers to their layout, with what the head and the tagger are to learn."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from smallfirst.core.arrays import Floats, Mask
from smallfirst.students.fields.answer_layout import (
    CALLS,
    COPIED,
    ITEM,
    LIST,
    MISSING,
    OBJECT,
    AnswerLayout,
    Copying,
    Field,
    ItemShape,
    ToolArguments,
    constant,
)
from smallfirst.students.fields.constant_vetting import ConstantVetting, is_blank
from smallfirst.students.fields.copy_learning import CopiedValues, CopyFinder, GivenValue, SpanMarks
from smallfirst.students.fields.document import Document
from smallfirst.students.fields.field_filling import FieldPath
from smallfirst.students.fields.rewriting import ValueSource
from smallfirst.students.learnable_labels import NothingToLearn
from smallfirst.task.prompt import Match

MAX_DEPTH = 8
MAX_COLUMNS = 3000
MAX_ROLES = 200
MAX_OPTIONS = 500
MAX_SHAPES = 40
MAX_USUAL_SETS = 150

Places = list[tuple[ValueSource, float]]


class LayoutLearner:
    """`values` has the parsed answers by row, without those that must not be learned."""

    def __init__(
        self, documents: Sequence[Document], matches: Sequence[Match], draws: Sequence[int], values: Mapping[int, Any]
    ) -> None:
        self._size = len(documents)
        self._vetting = ConstantVetting(matches, draws)
        self._finder = CopyFinder(documents, draws)
        self._marks = SpanMarks(documents, self._finder)
        self._roles: dict[str, int] = {}
        self._columns: list[list[int]] = []  # the rows whose target is 1
        self._marking: list[tuple[tuple[int, int], Callable[[], None]]] = []
        self.gaps = defaultdict[FieldPath, set[int]](set)  # the rows whose value no student could give
        root = self._field((), [GivenValue(row, value, {}) for row, value in values.items()])
        self._columns[len(root.options)] += set(range(self._size)) - values.keys()
        # A value with few places takes its own first, and a long one before those within it.
        for _, mark in sorted(self._marking, key=lambda pair: pair[0]):
            mark()
        self.tags = self._marks.tags
        self.layout = AnswerLayout(
            root=root, columns=len(self._columns), role_count=len(self._roles), conventions=self._finder.conventions()
        )

    @property
    def targets(self) -> Floats:
        targets = np.zeros((self._size, len(self._columns)), dtype=np.float32)
        for column, rows in enumerate(self._columns):
            targets[rows, column] = 1
        return targets

    @property
    def is_learnable(self) -> Mask:
        learnable = np.ones(self._size, dtype=bool)
        learnable[[*self._columns[len(self.layout.root.options)], *set[int]().union(*self.gaps.values())]] = False
        return learnable

    def _role(self, *name: object) -> int:
        if len(self._roles) >= MAX_ROLES:
            raise NothingToLearn(f"The answers have over {MAX_ROLES} fields that are copied. A student takes no more.")
        return self._roles.setdefault(json.dumps(name), len(self._roles))

    def _add_columns(self, names: Sequence[str], given: Sequence[tuple[int, str | None]]) -> int:
        """One for each name, and one for all else. Gives the first's number."""
        first = len(self._columns)
        if first + len(names) >= MAX_COLUMNS:
            raise NothingToLearn(f"The answers' fields have over {MAX_COLUMNS:,} options. A student takes no more.")
        places: dict[str | None, int] = {name: place for place, name in enumerate(names)}
        self._columns += [[] for _ in range(len(names) + 1)]
        for row, name in given:
            self._columns[first + places.get(name, len(names))].append(row)
        return first

    def _copied(self, given: Sequence[GivenValue]) -> tuple[CopiedValues | None, set[str]]:
        """How they are copied, and the constants that may be chosen where they are not."""
        constants = cache(partial(self._vetting.constants, [(one.row, [one.value]) for one in given]))
        copied = self._finder.find(given, self._vetting.is_listed, constants) if given else None
        if not copied:
            return None, constants()
        # Beside copied values, only such as "unknown" may be chosen: no request has those as its own.
        seen = {constant(one.value) for one, places in zip(given, copied.places, strict=True) if places}
        left = {constant(one.value): one.value for one, places in zip(given, copied.places, strict=True) if not places}
        unseen = {text for text, value in left.items() if text not in seen or self._vetting.is_listed(value)}
        return copied, unseen and unseen & constants()

    def _copying(self, copied: CopiedValues, name: tuple[str, ...]) -> Copying:
        counts_days = any(rewriting.reads == "days" for rewriting in copied.rewritings)
        return Copying(
            role=self._role(*name),
            days_role=self._role(*name, None) if counts_days else None,
            rewritings=copied.rewritings,
            aliases=copied.aliases,
        )

    def _field(
        self, path: FieldPath, given: Sequence[GivenValue], name: FieldPath = (), is_call: bool = False
    ) -> Field:
        """`name` is the path without a tool's, since arguments of one name mostly mean one thing."""
        nests = len(path) < MAX_DEPTH
        objects = [one for one in given if isinstance(one.value, dict) and nests]
        lists = [one for one in given if isinstance(one.value, list) and nests]
        scalars = [one for one in given if not isinstance(one.value, dict | list) and not is_blank(one.value)]
        copied, constants = self._copied(scalars)
        option = {one.row: constant(one.value) for one in given if is_blank(one.value)}
        option |= {one.row: constant(one.value) for one in scalars if constant(one.value) in constants}
        option |= {one.row: LIST for one in lists}
        keys = self._keys(objects)
        for one in (one for one in objects if one.value.keys() <= set(keys)):
            option[one.row] = CALLS + json.dumps([*one.value]) if isinstance(one.value, ToolArguments) else OBJECT
        places = {one.row: own for one, own in zip(scalars, copied.places if copied else (), strict=False) if own}
        option |= dict.fromkeys(places, COPIED)
        options = self._vetting.repeated(option.items())[:MAX_OPTIONS]
        column = self._add_columns(options, [(one.row, option.get(one.row)) for one in given])
        self.gaps[path].update(one.row for one in given if option.get(one.row) not in options)
        parts: dict[str, Any] = self._list(path, lists, name) if LIST in options else {}
        if copied and COPIED in options:
            parts["copying"] = copying = self._copying(copied, name)
            for one in (one for one in scalars if one.row in places):
                mark = partial(self._marks.mark_field, one.row, one.value, places[one.row], copying.roles)
                self._marking.append(((len(places[one.row]) > 1, -len(str(one.value))), mark))
        children = {}
        for key in keys:
            is_tool = any(isinstance(one.value, ToolArguments) and key in one.value for one in objects)
            having = (one for one in objects if (key in one.value or not is_tool) and option.get(one.row) in options)
            values = [GivenValue(one.row, one.value.get(key, MISSING), one.value) for one in having]
            children[key] = self._field((*path, key), values, (*name, key.split()[0] if is_tool else key), is_tool)
        return Field(options=tuple(options), column=column, children=children, is_call=is_call, **parts)

    def _keys(self, objects: Sequence[GivenValue]) -> list[str]:
        """In the order that the last model writes them."""
        places = defaultdict[str, list[float]](list)
        for one in objects:
            for place, key in enumerate(one.value):
                places[key].append((place + 0.5) / len(one.value))
        tools = {key for one in objects if isinstance(one.value, ToolArguments) for key in one.value}
        repeated = self._vetting.repeated((one.row, key) for one in objects for key in one.value)
        plain = (k for k in repeated if k in tools or self._vetting.is_plain_key(k, len(places[k]) / len(objects)))
        return sorted(plain, key=lambda key: float(np.mean(places[key])))

    def _list(self, path: FieldPath, lists: Sequence[GivenValue], name: FieldPath) -> dict[str, Any]:
        """An item with a copied value is found by the tagger, and any other is a member of a set."""
        items = [GivenValue(one.row, item, {}) for one in lists for item in one.value]
        parts = [one.value if isinstance(one.value, dict) and one.value else {ITEM: one.value} for one in items]
        keys = {ITEM, *self._keys([one for one in items if isinstance(one.value, dict)])}
        copying: dict[str, Copying] = {}
        places: list[dict[str, Places]] = [{} for _ in items]
        constants: dict[str, set[str]] = {}
        for key in sorted(keys):
            having = [at for at, own in enumerate(parts) if key in own and not is_blank(own[key])]
            copied, constants[key] = self._copied([GivenValue(items[at].row, parts[at][key], {}) for at in having])
            if copied:
                copying[key] = self._copying(copied, (*name, ITEM, key))
                for at, own in zip(having, copied.places, strict=True):
                    places[at] |= {key: own} if own else {}
            else:
                by_row = defaultdict[int, list[Any]](list)
                for at in having:
                    by_row[items[at].row].append(parts[at][key])
                constants[key] = self._vetting.constants(list(by_row.items()))

        def shape_of(at: int) -> str | None:
            shape = {key: COPIED if key in places[at] else constant(value) for key, value in parts[at].items()}
            known = (shape[k] in (COPIED, *constants.get(k, ())) or is_blank(parts[at][k]) for k in shape)
            if not keys.issuperset(shape) or not all(known):
                return None
            first = min(places[at], key=lambda key: _nearest(places[at], key)[0].span, default=None)
            return json.dumps([first, shape]) if first else constant(items[at].value)

        forms = [(one.row, shape_of(at), bool(places[at])) for at, one in enumerate(items)]
        shapes = self._vetting.repeated((row, form) for row, form, copies in forms if form and copies)[:MAX_SHAPES]
        members = self._vetting.repeated((row, form) for row, form, copies in forms if form and not copies)
        members = _in_usual_order(members[:MAX_OPTIONS], lists)
        self._add_columns(members, [(row, form) for row, form, _ in forms if form not in shapes])
        usual = self._usual_sets(lists, [(row, form) for row, form, _ in forms if form not in shapes], members)
        self.gaps[path].update(row for row, form, _ in forms if form not in shapes and form not in members)
        roles = {form: self._role(*name, ITEM, [form]) for form in shapes}
        for (row, form, _), of_item in zip(forms, places, strict=True):
            if form and form in roles:
                by_key = {key: copying[key].role for key in of_item} | {json.loads(form)[0]: roles[form]}
                self._marking.append(((2, 0), partial(self._mark_item, row, of_item, by_key)))
        item_shapes = [
            ItemShape(role=roles[form], first=json.loads(form)[0], parts=json.loads(form)[1]) for form in roles
        ]
        return {"members": members, "usual_sets": usual, "shapes": item_shapes, "item_copying": copying}

    def _usual_sets(
        self, lists: Sequence[GivenValue], given: Sequence[tuple[int, str | None]], members: Sequence[str]
    ) -> list[list[int]]:
        """Each in its commonest order."""
        by_row: dict[int, list[int]] = {one.row: [] for one in lists}
        for row, member in given:
            by_row[row].append(members.index(member) if member in members else -1)
        sets = {row: json.dumps(sorted(own)) for row, own in by_row.items()}
        usual = [one for one in self._vetting.repeated(sets.items()) if "-" not in one][:MAX_USUAL_SETS]
        self._add_columns(usual, list(sets.items()))
        orders = Counter(map(tuple, by_row.values())).most_common()
        commonest = {json.dumps(sorted(order)): list(order) for order, _ in reversed(orders)}
        return [commonest[one] for one in usual]

    def _mark_item(self, row: int, places: dict[str, Places], roles: dict[str, int]) -> None:
        free = {key: [one for one in own if self._marks.is_free(row, one[0].span)] for key, own in places.items()}
        for key in sorted(free, key=lambda key: len(free[key])) if all(free.values()) else ():
            free[key] = [one for one in free[key] if self._marks.is_free(row, one[0].span)] or free[key]
            self._marks.mark(row, _nearest(free, key)[0], roles[key])


def _nearest(places: dict[str, Places], key: str) -> tuple[ValueSource, float]:
    """An item's values stand together, around the one that has the fewest places."""
    fewest = min(places.values(), key=len)
    anchor = max(fewest, key=lambda place: place[1])[0].span[0]
    return min(places[key], key=lambda place: abs(place[0].span[0] - anchor))


def _in_usual_order(members: Sequence[str], lists: Sequence[GivenValue]) -> list[str]:
    ahead = Counter[tuple[str, str]]()
    for one in lists:
        written = list(map(constant, one.value[:MAX_SHAPES]))
        ahead.update((first, second) for at, first in enumerate(written) for second in written[at + 1 :])
    return sorted(members, key=lambda member: sum(ahead[other, member] > ahead[member, other] for other in members))

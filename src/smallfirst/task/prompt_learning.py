"""Learning a prompt from recorded requests. It reads no answer."""

import random
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from smallfirst.core.request import Request
from smallfirst.task.alignment import fixed_parts, values_in
from smallfirst.task.prompt import Prompt, TurnTemplate, Variant
from smallfirst.task.slots import MOST, Slot
from smallfirst.task.task_clustering import FREQUENT_SHARE, MANY_WORDINGS, TEMPLATED_SHARE, TaskRecogniser
from smallfirst.task.tokens import has_letters
from smallfirst.task.turns import SYSTEM, TOOLS, USER, Turn, asking_turn, turns_of

MIN_DRAWS = 10  # of a variant, for a promise to say something of it
MIN_TEXTS = 10  # distinct ones, to tell a template from chance
MAX_VARIANTS = 64
MIXED = "mixed"

_STOP = re.compile(r"[.?!。？！]+(?=\s|\Z)")
K = TypeVar("K", bound=Hashable)


class _PromptRow(NamedTuple):
    turns: list[Turn]
    draw: int
    family: str
    wording: str


def learn_prompt(
    requests: Sequence[Request],
    draws: Sequence[int] | None = None,
    template: Sequence[str] | None = None,
    implied_system: str | None = None,
) -> Prompt:
    """`template` has the fixed parts of a bare prompt, where the user gave them."""
    recogniser = TaskRecogniser()
    rows = []
    for request, draw in zip(requests, draws or range(len(requests)), strict=True):
        if request.has_input and (turns := turns_of(request, implied_system)):
            wording = recogniser.observe(request)
            rows.append(_PromptRow(turns, draw, recogniser.family_of(wording).name, wording.name))
    if not rows:
        return Prompt()
    random.Random(0).shuffle(rows)
    found: list[tuple[int, str, tuple[TurnTemplate, ...]]] = []
    for alike in _grouped(rows, (tuple(turn.role for turn in row.turns) for row in rows)).values():
        for family, members in _families(alike).items():
            found += _variants(family, members, template)
    found.sort(key=lambda variant: -variant[0])
    common = [found[0], *(variant for variant in found[1:MAX_VARIANTS] if variant[0] >= MIN_DRAWS)]
    several = len({name for _, name, _ in common}) > 1
    variants = [Variant(turns=turns, wording=name if several else None) for _, name, turns in common]
    variants.sort(key=lambda variant: -len(variant.fixed_text))
    return Prompt(variants=tuple(variants), implied_system=implied_system)


def _grouped(rows: Sequence[_PromptRow], keys: Iterable[K]) -> dict[K, list[_PromptRow]]:
    groups = defaultdict[K, list[_PromptRow]](list)
    for row, key in zip(rows, keys, strict=True):
        groups[key].append(row)
    return groups


def _draws(rows: Sequence[_PromptRow]) -> int:
    return len({row.draw for row in rows})


def _families(rows: list[_PromptRow]) -> dict[str, list[_PromptRow]]:
    """Where most requests bring instructions of their own, those are a slot. A few odd ones must not make them one."""
    families = _grouped(rows, (row.family for row in rows))
    large = {name: members for name, members in families.items() if _draws(members) >= MIN_DRAWS}
    others = [row for row in rows if row.family not in large]
    return large | {MIXED: others} if len(families) > 1 and 2 * len(others) > len(rows) else families


def _variants(
    family: str, rows: list[_PromptRow], template: Sequence[str] | None
) -> list[tuple[int, str, tuple[TurnTemplate, ...]]]:
    """A few wordings that have little in common are each a variant. Together they would take any other, too."""
    turns = _templates(rows, template)
    wordings = _grouped(rows, (row.wording for row in rows))
    if turns[0].role == SYSTEM:
        apart = 1 < len(wordings) < MANY_WORDINGS and any(slot.kind == "text" for slot in turns[0].slots)
        apart = apart and max(map(_draws, wordings.values())) >= MIN_DRAWS
    else:
        wordings = {
            name: members
            for name, members in wordings.items()
            if name != family
            and len({row.turns[0].text for row in members}) >= max(MIN_TEXTS, FREQUENT_SHARE * len(rows))
        }
        apart = not any(turns[0].fixed) and sum(map(len, wordings.values())) >= TEMPLATED_SHARE * len(rows)
    if not apart:
        return [(_draws(rows), family, turns)]
    return [(_draws(members), name, _templates(members, template)) for name, members in wordings.items()]


def _templates(rows: list[_PromptRow], template: Sequence[str] | None) -> tuple[TurnTemplate, ...]:
    roles = [turn.role for turn in rows[0].turns]
    return tuple(
        _template(
            role,
            [text for _, text in dict.fromkeys((row.draw, row.turns[place].text) for row in rows)],
            place == asking_turn(roles),
            template if role == USER else None,
        )
        for place, role in enumerate(roles)
    )


def _template(role: str, texts: list[str], asking: bool, template: Sequence[str] | None) -> TurnTemplate:
    """`texts` has an entry for each draw."""
    distinct = list(dict.fromkeys(texts))
    said = role not in (SYSTEM, TOOLS)
    given = template and sum(values_in(text, template) is not None for text in texts) >= MOST * len(texts)
    if template and given:
        fixed = list(template)
    elif len(distinct) == 1 and (len(texts) > 1 or not asking):
        fixed = distinct
    elif said and len(distinct) < MIN_TEXTS:
        slot = Slot.of(texts)
        return TurnTemplate(role=role, slots=(slot if slot.kind == "choice" else Slot(),))
    else:
        fixed = fixed_parts(distinct)
        if said and not has_letters("".join(fixed)):
            return TurnTemplate(role=role)
    columns = list(zip(*filter(None, (values_in(text, fixed) for text in texts)), strict=True))
    if len(columns) != len(fixed) - 1:
        return TurnTemplate(role=role)
    longest = max(range(len(columns)), key=lambda index: sum(map(len, set(columns[index]))), default=None)
    slots = tuple(Slot.of(values, free=asking and index == longest) for index, values in enumerate(columns))
    if not given and slots and slots[-1].kind == "text" and (stop := _STOP.match(fixed[-1])) and said:
        fixed[-1] = fixed[-1][stop.end() :]  # that every input happened to end in a stop is no part of the task
    return TurnTemplate(role=role, fixed=tuple(fixed), slots=slots)

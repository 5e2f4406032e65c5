"""What a student reads of a request's slots, and which requests it leaves to the next stage.

It reads texts, choices and the values in the user's message. Dates, ids and the names and amounts around a question
would only be noise, so of those it reads the values that were seen to change the answer.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from scipy.special import bdtrc

from smallfirst.core.arrays import Mask
from smallfirst.core.files import Stored
from smallfirst.students.pair_features import SLOT_BREAK
from smallfirst.task.prompt import WORDING, Match
from smallfirst.task.slots import SlotValue, value_hash
from smallfirst.task.turns import TOOLS

READ_CHARACTERS = 100_000  # from each end of a slot
BESIDE_CHARACTERS = 30
MIN_DRAWS = 10  # of a choice or a shape of conversation, to say anything of it
TELLING_DRAWS = 50  # to learn what a value that changes the answer does
SURPRISE = 1e-3  # that any value seems telling by chance
HIGH_ERROR = 0.1


class SlotReader(Stored):
    """Both fields hold hashes of cases: a shape of conversation, a slot's value, or the size of its number."""

    telling: tuple[str, ...] = ()
    withheld: tuple[str, ...] = ()  # too rare to learn, or learned badly
    verbatim: bool = False  # a student that copies reads every slot, as it stands in the request

    @classmethod
    def of(cls, matches: Sequence[Match], labels: Sequence[str], draws: Sequence[int]) -> "SlotReader":
        """From the learning rows. An answer that is not learned has a label of its own."""
        times = Counter(labels)
        classes = [label if times[label] > 1 else "" for label in labels]
        shares = {label: number / len(classes) for label, number in Counter(classes).items()}
        given = defaultdict[str, dict[int, str]](dict)  # by case and draw
        always_read = set()
        for match, label, draw in zip(matches, classes, draws, strict=True):
            for case, is_read in _cases(match):
                given[case][draw] = label
                always_read |= {case} if is_read else set()
        repeated = {case: Counter(by_draw.values()) for case, by_draw in given.items() if len(by_draw) > 2}
        telling = {case for case, own in repeated.items() if _chance(own, shares) < SURPRISE / len(repeated)}
        # A choice that every row has is no case of its own, however few the rows are.
        rare = {case for case in always_read if len(given[case]) < min(MIN_DRAWS, len(set(draws)))}
        withheld = rare | {case for case in telling if len(given[case]) < TELLING_DRAWS}
        return cls(telling=tuple(sorted(telling - always_read - withheld)), withheld=tuple(sorted(withheld)))

    def without_the_badly_learned(self, matches: Sequence[Match], wrong: Mask) -> "SlotReader":
        """`wrong` marks the rows that a student which never saw them would have answered wrongly."""
        rows = defaultdict[str, list[int]](list)
        for row, match in enumerate(matches):
            for case, is_read in _cases(match):
                if is_read or case in self._telling:
                    rows[case].append(row)
        bad = set()
        for case, own in rows.items():
            errors = int(wrong[own].sum())
            elsewhere = (wrong.sum() - errors + 1) / (len(wrong) - len(own) + 2)
            is_worse = errors > max(HIGH_ERROR, 2 * elsewhere) * len(own)
            if is_worse and 2 * len(own) < len(wrong) and bdtrc(errors - 1, len(own), elsewhere) < SURPRISE:
                bad.add(case)
        return SlotReader(telling=self.telling, withheld=tuple(sorted({*self.withheld, *bad})), verbatim=self.verbatim)

    @cached_property
    def _telling(self) -> frozenset[str]:
        return frozenset(self.telling)

    def text(self, match: Match) -> str:
        if self.verbatim:
            return _as_written(match)
        read = (_ends(filled.value).replace(SLOT_BREAK, " ") for filled in match.slots if self._reads(filled))
        return SLOT_BREAK.join(read)

    def _reads(self, filled: SlotValue) -> bool:
        return _is_always_read(filled) or (bool(self.telling) and not self._telling.isdisjoint(_of_slot(filled)))

    def withholds(self, match: Match) -> bool:
        return bool(self.withheld) and any(case in self.withheld for case, _ in _cases(match))


def _as_written(match: Match) -> str:
    """With the fixed words right beside each slot, which may name it or be a part of its value."""
    values = (filled.value for filled in match.slots if filled.name != WORDING)
    turns = []
    for turn in (turn for turn in match.variant.turns if turn.slots):
        parts = [_closing(turn.fixed[0])]
        for place, fixed in enumerate(turn.fixed[1:], 1):
            is_last = place == len(turn.slots)
            following = "" if is_last else f"\n{_closing(fixed)}"
            is_short = len(fixed) <= BESIDE_CHARACTERS and not is_last
            parts += [next(values), fixed if is_short else _closing(fixed[::-1])[::-1] + following]
        turns += ["".join(parts)] if turn.role != TOOLS else []
    return "\n".join(turns).replace(SLOT_BREAK, " ")


def _closing(fixed: str) -> str:
    """Its last line where that is short, and otherwise what touches the slot."""
    line = fixed.rpartition("\n")[2]
    return line if len(line) <= BESIDE_CHARACTERS else line.rpartition(" ")[2][-BESIDE_CHARACTERS:]


def _is_always_read(filled: SlotValue) -> bool:
    return filled.slot.kind in ("text", "choice") or (filled.asked and filled.slot.kind in ("number", "value"))


def _cases(match: Match) -> Iterator[tuple[str, bool]]:
    """Each with whether the student always sees it."""
    yield value_hash(" ".join(match.variant.roles)), True
    for filled in match.slots:
        if filled.slot.kind == "choice" or not _is_always_read(filled):
            yield from ((case, filled.slot.kind == "choice") for case in _of_slot(filled))


def _of_slot(filled: SlotValue) -> list[str]:
    if filled.slot.kind == "date":  # a burst would make its day seem telling
        return []
    cases = [f"{filled.name} {filled.value}"]
    if filled.slot.kind == "number":
        cases.append(f"{filled.name} size {re.sub(r'(?<=[0-9,])[0-9]', '0', filled.value.partition('.')[0])}")
    return list(map(value_hash, cases))


def _chance(own: Counter[str], shares: dict[str, float]) -> float:
    """That some label would be this common among so many rows, if the case made no difference."""
    tails = bdtrc(np.array([*own.values()]) - 1, own.total(), [shares[label] for label in own])
    return float(tails.min()) * min(len(shares), own.total())


def _ends(text: str) -> str:
    return f"{text[:READ_CHARACTERS]}\n{text[-READ_CHARACTERS:]}" if len(text) > 2 * READ_CHARACTERS else text

"""Learning whether a field is copied, by which rewritings, and from where in each text."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from smallfirst.core.arrays import Ints
from smallfirst.students.fields.answer_layout import alias_of, constant
from smallfirst.students.fields.document import Document, PieceRange
from smallfirst.students.fields.rewriting import Rewriting, ValueSource, convention_keys, sources
from smallfirst.students.learnable_labels import MIN_REPEATS

CHANCE_ROWS = 200
MOSTLY = 0.5  # of the values, beyond those that any text would have
NEARLY_ALL = 0.9
WORTH_ALIASES = 0.2
ALIAS_PRECISION = 0.9
RARE_REWRITING = 0.01  # of the values; one that explains fewer may be chance
AS_TELLING = 0.7  # as the best place of a value, for another to be marked too
LONG_VALUE = 6  # characters; a shorter text may stand elsewhere by chance
MIN_VOTES = 10
UNANIMOUS = 0.98

ALIAS = Rewriting("text", "as written", "alias")


class GivenValue(NamedTuple):
    row: int
    value: Any
    siblings: Mapping[str, Any]


@dataclass(frozen=True)
class CopiedValues:
    """`places` has the sources of each given value, each with how surely its context announces the field."""

    rewritings: tuple[Rewriting, ...]
    aliases: dict[str, str]
    places: list[list[tuple[ValueSource, float]]]


class CopyFinder:
    def __init__(self, documents: Sequence[Document], draws: Sequence[int]) -> None:
        self._documents = documents
        self._draws = draws
        self._contexts = Counter(words for document in documents for words in set(document.words_before))
        self._votes = defaultdict[str, Counter[int]](Counter)

    def find(
        self, given: Sequence[GivenValue], is_listed: Callable[[Any], bool], constants: Callable[[], set[str]]
    ) -> CopiedValues | None:
        """None for a field that is better chosen. `constants` are the values that are nobody's own."""
        found = [list(sources(self._documents[one.row], one.value, one.siblings)) for one in given]
        if not (rewritings := _needed(found)):
            return None
        found = [[source for source in own if source.rewriting in rewritings] for own in found]
        by_chance = self._by_chance(given, rewritings)

        def explained() -> float:
            return float(np.mean(list(map(bool, found))) - by_chance) / max(1 - by_chance, 0.01)

        aliases = self._aliases(given, found, constants()) if WORTH_ALIASES <= explained() < 0.995 else {}
        times = Counter(constant(one.value) for one in given)
        repeat = sum(count for count in times.values() if count >= MIN_REPEATS) >= NEARLY_ALL * len(given)
        are_labels = repeat and all(is_listed(json.loads(value)) for value, count in times.items() if count > 1)
        if explained() < (NEARLY_ALL if are_labels else MOSTLY if repeat else WORTH_ALIASES):
            return None
        return CopiedValues(rewritings, aliases, self._with_precisions(given, found))

    def _by_chance(self, given: Sequence[GivenValue], rewritings: Sequence[Rewriting]) -> float:
        """How often a value is in the text of a row that has another."""
        random = np.random.default_rng(0)
        pairs = ((given[one], given[other]) for one, other in random.integers(len(given), size=(CHANCE_ROWS, 2)))
        hits = [
            any(source.rewriting in rewritings for source in sources(self._documents[other.row], one.value, {}))
            for one, other in pairs
            if one.value != other.value and one.row != other.row
        ]
        return float(np.mean(hits)) if hits else 0.0

    def _aliases(
        self, given: Sequence[GivenValue], found: list[list[ValueSource]], constants: set[str]
    ) -> dict[str, str]:
        """Words that nearly only stand where a certain value is meant. Their places are added to `found`."""
        unexplained = defaultdict[str, list[int]](list)
        for at, one in enumerate(given):
            if not found[at] and constant(one.value) in constants:
                unexplained[constant(one.value)].append(at)
        words = (
            [{piece.casefold() for piece in self._documents[one.row].pieces} for one in given] if unexplained else []
        )
        everywhere = Counter(word for own in words for word in own)
        aliases = {}
        for value, left in unexplained.items():
            meaning = Counter(
                w for one, own in zip(given, words, strict=True) if constant(one.value) == value for w in own
            )
            # Where one value is most of the traffic, any word would seem to stand for it.
            usual = sum(constant(one.value) == value for one in given) / len(given)
            telling = {
                word for word, n in meaning.items() if n >= ALIAS_PRECISION * everywhere[word] and usual**n < 0.01
            }
            while counts := Counter(word for at in left for word in sorted(words[at] & telling)).most_common(1):
                word = counts[0][0]
                with_it = [at for at in left if word in words[at]]
                if len({self._draws[given[at].row] for at in with_it}) < MIN_REPEATS:
                    break
                aliases[alias_of(word)] = value
                for at in with_it:
                    pieces = enumerate(self._documents[given[at].row].pieces)
                    found[at] = [ValueSource(ALIAS, (n, n + 1)) for n, piece in pieces if piece.casefold() == word]
                left = [at for at in left if not found[at]]
        return aliases

    def _with_precisions(
        self, given: Sequence[GivenValue], found: list[list[ValueSource]]
    ) -> list[list[tuple[ValueSource, float]]]:
        """A total may equal the subtotal, but only after "total" does it always stand."""

        def context(one: GivenValue, source: ValueSource) -> tuple[str, str]:
            return self._documents[one.row].words_before[source.span[0]]

        hits = Counter(words for one, own in zip(given, found, strict=True) for words in {context(one, s) for s in own})
        return [
            [(source, hits[context(one, source)] / (self._contexts[context(one, source)] + 2)) for source in own]
            for one, own in zip(given, found, strict=True)
        ]

    def count_vote(self, row: int, source: ValueSource) -> None:
        if source.vote:
            for key in convention_keys(self._documents[row], source.span, source.vote[0]):
                self._votes[key][source.vote[1]] += 1

    def conventions(self) -> dict[str, int]:
        leading = {key: votes.most_common(1)[0] for key, votes in self._votes.items()}
        return {
            key: convention
            for key, (convention, votes) in sorted(leading.items())
            if votes >= max(MIN_VOTES, UNANIMOUS * self._votes[key].total())
        }


def _needed(found: list[list[ValueSource]]) -> tuple[Rewriting, ...]:
    """Few rewritings that explain most values, the most useful first. A text can only be written in one way."""
    left = [{source.rewriting for source in own} for own in found]
    chosen: list[Rewriting] = []
    while counts := Counter(rewriting for own in left for rewriting in sorted(own)):
        best = max(counts, key=lambda one: (counts[one], one.reads != "text", one.plainness))
        if counts[best] < max(MIN_REPEATS, RARE_REWRITING * len(found)):
            break
        chosen.append(best)
        left = [{one for one in own if one.reads != best.reads} for own in left if best not in own]
    return tuple(sorted(chosen, key=lambda one: one.reads == "text"))


class SpanMarks:
    """The tags that the tagger is to learn. A piece can have only one."""

    def __init__(self, documents: Sequence[Document], finder: CopyFinder) -> None:
        self.tags: list[Ints] = [np.zeros(len(document), dtype=np.int64) for document in documents]
        self._finder = finder

    def is_free(self, row: int, span: PieceRange) -> bool:
        return not self.tags[row][span[0] : span[1]].any()

    def mark(self, row: int, source: ValueSource, role: int) -> None:
        start, stop = source.span
        self.tags[row][start:stop] = 2 * role + 2
        self.tags[row][start] -= 1
        self._finder.count_vote(row, source)

    def mark_field(self, row: int, value: Any, places: list[tuple[ValueSource, float]], roles: Sequence[int]) -> None:
        """`roles` are those of the value itself, and of a number of days."""
        is_unmistakable = isinstance(value, str) and len(value) >= LONG_VALUE and bool(re.search(r"[^\W\d]", value))
        best = max((precision for source, precision in places if self.is_free(row, source.span)), default=0.0)
        for source, precision in sorted(places, key=lambda place: (-place[1], place[0].span[0] - place[0].span[1])):
            is_as_good = precision >= AS_TELLING * best or (is_unmistakable and source.rewriting.reads == "text")
            if is_as_good and self.is_free(row, source.span):
                self.mark(row, source, roles[-1] if source.rewriting.reads == "days" else roles[0])

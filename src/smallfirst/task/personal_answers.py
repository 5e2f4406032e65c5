"""Which answers depend on whose request it is. A student must never learn one, or it would give it to someone else.

A request is a question and its context: the slots around what the user asks, such as a name and a balance in the
system prompt, an id before the message, or a tool's result. Each test below is evidence that an answer comes from the
context. A false alarm costs only a deferral.
"""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from smallfirst.task.answer_types import AnswerType, ToolCallsAnswer
from smallfirst.task.prompt import WORDING, Match
from smallfirst.task.slots import SlotValue
from smallfirst.task.tokens import is_code, words
from smallfirst.task.turns import TOOLS, USER

MIN_PEOPLE = 3  # who must have got an answer
MAX_MODES = 4  # a slot with no more values is a setting, such as a status, and names nobody
COPIED = 0.9  # of the requests that got an answer
MIN_FILLS = 6  # of one wording; fewer may be labels, such as "card not working" and "app not working"
MAX_SCALE = 11  # numbers, as in a rating from 0 to 10
QUESTION_WORDS = 3
TWIN = 0.9  # the cosine from which two questions are one
TWIN_WORDS = 6  # in which they may differ
CONTRADICTED = 1 / 3
BESIDE_PERSONAL = 0.1
CONFUSED = 0.25
SURPRISE = 1e-3
READ_CHARACTERS = 20_000
BLOCK = 512

_DIGITS = re.compile(r"\d+(?:[.,]\d+)*")
_PARTS = re.compile(r"[^\W_]+")
_NAME = re.compile(r"(?<=[^\W\d_][ ,]) ?([^\W\d_a-zß-ÿа-џ][^\W\d_]+)")  # capitalised within a sentence


@dataclass(frozen=True)
class _Row:
    key: str
    answer: str
    draw: int
    slots: Sequence[SlotValue]
    fixed: frozenset[str]  # the words that every request has
    question: str
    setting: tuple[str, ...]
    context: dict[str, SlotValue]

    @property
    def is_listed(self) -> bool:
        """Whether the prompt itself spells the answer out."""
        return self.fixed.issuperset(_parts(self.answer) - {"name", "arguments"})


def personal_answers(
    matches: Sequence[Match],
    answers: Sequence[str],
    draws: Sequence[int],
    answer_type: AnswerType,
) -> set[str]:
    """The keys of those answers. `matches` are the requests, as their prompt matched them."""
    rows = _rows(matches, answers, draws, answer_type)
    by_key = defaultdict[str, list[_Row]](list)
    for row in rows:
        by_key[row.key].append(row)
    personal = {*_copied(by_key), *_numbers_that_vary(by_key, len(rows)), *_given_to_few(by_key, rows)}
    return personal | _decided_by_context(rows, personal)


def _rows(
    matches: Sequence[Match],
    answers: Sequence[str],
    draws: Sequence[int],
    answer_type: AnswerType,
) -> list[_Row]:
    # Where the user says no sentence, the input is a row of a table or a document elsewhere, and that is the question.
    said = (" ".join(s.value for s in slots if s.role == USER and s.slot.kind == "text") for _, slots in matches)
    is_table = statistics.median([len(words(text[:200])) for text in said] or [0]) < QUESTION_WORDS

    def is_question(filled: SlotValue) -> bool:
        is_text = filled.slot.kind == "text"
        return (filled.asked or is_text) if is_table else (filled.role == USER and is_text)

    keys = {answer: answer_type.key(answer) for answer in answers}
    rows = []
    for (variant, slots), answer, draw in zip(matches, answers, draws, strict=True):
        question = " ".join(s.value for s in slots if is_question(s))
        around = [s for s in slots if not is_question(s)]
        setting = tuple(s.value for s in around if _is_setting(s))
        context = {s.name: s for s in around if not _is_setting(s)}
        fixed = _fixed_parts(variant.fixed_text).union(*(_parts(s.value) for s in around if _is_menu(s)))
        rows.append(_Row(keys[answer], answer, draw, slots, fixed, question[:READ_CHARACTERS], setting, context))
    return rows


def _is_setting(filled: SlotValue) -> bool:
    return (filled.slot.kind == "choice" and len(filled.slot.choices) <= MAX_MODES) or _is_menu(filled)


def _is_menu(filled: SlotValue) -> bool:
    """Plain words in a schema, such as the members of an enum."""
    return filled.role == TOOLS and filled.value.islower() and not is_code(filled.value)


def _parts(text: str) -> frozenset[str]:
    """In lower case, with numbers as their digits, since a model may write 1,200.00 for 1200."""
    plain = _DIGITS.sub(lambda number: re.sub(r"\.0+$|[.,]", "", number[0]), text[:READ_CHARACTERS])
    return frozenset(_PARTS.findall(plain.casefold()))


_fixed_parts = lru_cache(maxsize=64)(_parts)


def _copied(by_key: dict[str, list[_Row]]) -> Iterator[str]:
    """Answers with a value that is in their own requests, and all others that are worded like those."""
    fills = defaultdict[frozenset[str], set[frozenset[str]]](set)
    frames = set()
    capitals_tell = sum(len(rows) * (1 if rows[0].answer.istitle() else -1) for rows in by_key.values()) < 0
    for key, rows in by_key.items():
        answer = rows[0].answer
        parts = _parts(answer)
        if not (unlisted := parts - rows[0].fixed):
            continue
        distinct = list({tuple(s.value for s in row.slots if s.name != WORDING): row for row in rows}.items())[:50]
        counts = Counter(part for values, _ in distinct for part in unlisted & _parts(" ".join(values)))
        if not (copied := frozenset(part for part, times in counts.items() if times >= COPIED * len(distinct))):
            continue
        values = _values(answer, [row for _, row in distinct], capitals_tell)
        fills[parts - copied].add(copied)
        if values is None or copied & values:
            frames.add(parts - (copied if values is None else copied & values))
            yield key
    frames |= {frame for frame, seen in fills.items() if len(seen) >= MIN_FILLS and len(frame) > 1}
    worded = [frame for frame in frames if len(frame) > 1][:BLOCK]
    for key, rows in by_key.items():
        parts = _parts(rows[0].answer)
        if not rows[0].is_listed and any(frame < parts and len(parts - frame) <= len(frame) + 2 for frame in worded):
            yield key


def _values(answer: str, rows: list[_Row], capitals_tell: bool) -> frozenset[str] | None:
    """The words that look like someone's own, and not like a label that the input happens to name. None is all."""
    if isinstance(answer, ToolCallsAnswer) or answer.lstrip().startswith(("{", "[", "`")):
        return None
    short = (s.value for s in rows[0].slots if s.slot.kind != "text" and s.name != WORDING)
    asked = Counter(name for row in rows for name in set(_NAME.findall(row.question)))
    names = [name for name, times in asked.items() if 2 * times > len(rows)]
    names += _NAME.findall(answer) if capitals_tell else []
    return _parts(" ".join([*short, *(name for name in names if not name.isupper()), *filter(is_code, words(answer))]))


def _numbers_that_vary(by_key: dict[str, list[_Row]], size: int) -> Iterator[str]:
    """Answers that differ only in a number, as in "3 months left", where the requests have data to work it from."""
    frames = defaultdict[str, list[str]](list)
    for key, rows in by_key.items():
        if _DIGITS.search(rows[0].answer):
            frames[re.sub(r"s\b", "", _DIGITS.sub("0", rows[0].answer.strip().casefold()))].append(key)
    for keys in (keys for keys in frames.values() if len(keys) > 1):
        rows = [row for key in keys for row in by_key[key]]
        numbers = [(_parts(" ".join(_DIGITS.findall(by_key[key][0].answer))), by_key[key][0].fixed) for key in keys]
        are_listed = np.mean(
            [own <= fixed or by_key[key][0].is_listed for key, (own, fixed) in zip(keys, numbers, strict=True)]
        )
        is_scale = len(keys) <= MAX_SCALE and len(rows) >= COPIED * size
        if are_listed < COPIED and not is_scale and np.mean(list(map(_has_data, rows))) >= COPIED:
            yield from keys


def _has_data(row: _Row) -> bool:
    own = (s for s in row.slots if s.name != WORDING and (not s.asked or s.slot.kind != "text"))
    return any(s.slot.kind != "date" for s in own) or is_code(row.question)


def _given_to_few(by_key: dict[str, list[_Row]], rows: list[_Row]) -> Iterator[str]:
    """Answers that only one or two people got, however often they asked."""
    people = defaultdict[str, Counter[str]](Counter)
    for row in rows:
        for name, value in _identities(row):
            people[name][value] += 1
    for key, own in by_key.items():
        theirs = defaultdict[str, list[str]](list)
        for row in own:
            for name, value in _identities(row):
                theirs[name].append(value)
        for name, values in theirs.items():
            who = set(values)
            # Where those two are most of the traffic, it may be chance.
            chance = (sum(people[name][value] for value in who) / people[name].total()) ** (len(values) - len(who))
            unusual = not own[0].is_listed or chance < SURPRISE
            if len(values) >= COPIED * len(own) and len(who) < MIN_PEOPLE <= len(people[name]) and unusual:
                yield key


def _identities(row: _Row) -> Iterator[tuple[str, str]]:
    """Whatever may tell whose request it is."""
    yield from ((name, filled.value) for name, filled in row.context.items() if filled.slot.kind != "date")
    if codes := _codes(row.question):
        yield "question", " ".join(codes)


def _codes(question: str) -> list[str]:
    return [word for word in words(question) if len(word) > 3 and is_code(word)] if is_code(question) else []


def _decided_by_context(rows: list[_Row], known: set[str]) -> set[str]:
    """Answers that others do not get to the same question, and those that they get instead."""
    rows = [
        row
        for row in rows
        if any(not s.asked for s in row.context.values())
        or (not row.is_listed and (row.context or (len(words(row.answer)) >= QUESTION_WORDS and _codes(row.question))))
    ]
    pairs = _nearest_of_others(rows)
    twins = defaultdict[str, list[str]](list)
    neighbours = defaultdict[str, list[str]](list)
    for row, other, cosine in pairs:
        neighbours[row.key].append(other.key)
        if cosine >= TWIN and len(_parts(row.question) ^ _parts(other.question)) <= TWIN_WORDS:
            twins[row.key].append(other.key)
    personal = set()
    for key, others in twins.items():
        if sum(other != key for other in others) >= max(MIN_PEOPLE, CONTRADICTED * len(neighbours[key])):
            personal.add(key)
    for key, others in neighbours.items():
        for rival, times in Counter(others).items():
            confused = rival != key and times >= max(MIN_PEOPLE, CONFUSED * len(others))
            if confused and _people_keep_to_one([row for row in rows if row.key in (key, rival)]):
                personal |= {key, rival}
    found = personal | known
    for key, others in twins.items():
        if sum(other != key and other in found for other in others) >= max(
            MIN_PEOPLE, BESIDE_PERSONAL * len(neighbours[key])
        ):
            personal.add(key)
    return personal


def _nearest_of_others(rows: list[_Row]) -> list[tuple[_Row, _Row, float]]:
    """Each row with the likest question that someone else asked under the same setting."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    def terms(question: str) -> list[str]:
        codes = _codes(question)
        return [word.casefold() for word in words(question) if word not in codes] or [""]

    if len(rows) < 2:
        return []
    vectors = TfidfVectorizer(analyzer=terms, dtype=np.float32).fit_transform([row.question for row in rows])
    settings = _numbered([row.setting for row in rows])
    same_person = [_numbered([row.draw for row in rows]), _numbered([_whose(row) for row in rows])]
    same_person += _repeating_identities(rows)
    random = np.random.default_rng(0)
    pairs = []
    for start in range(0, len(rows), BLOCK):
        block = slice(start, start + BLOCK)
        cosines = (vectors[block] @ vectors.T).toarray()
        cosines += random.random(cosines.shape, dtype=np.float32) * 1e-4  # or one row would be all its twins' nearest
        cosines[settings[block, None] != settings] = -1
        for people in same_person:
            cosines[people[block, None] == people] = -1
        best = zip(rows[block], cosines.argmax(axis=1).tolist(), cosines.max(axis=1).tolist(), strict=True)
        pairs += [(row, rows[other], cosine) for row, other, cosine in best if cosine >= 0]
    return pairs


def _whose(row: _Row) -> object:
    return (*(filled.value for filled in row.context.values()), *_codes(row.question))


def _numbered(values: Sequence[object]) -> np.ndarray:
    places: dict[object, int] = {}
    return np.array([places.setdefault(value, len(places)) for value in values])


def _repeating_identities(rows: list[_Row]) -> list[np.ndarray]:
    """For each slot that may name people, a number for each row's value."""
    known = [dict(_identities(row)) for row in rows]
    names = dict.fromkeys(name for own in known for name in own)
    numbered = (_numbered([own.get(name, place) for place, own in enumerate(known)]) for name in names)
    return [people for people in numbered if MAX_MODES <= people.max() < len(rows) - 1][:8]


def _people_keep_to_one(rows: list[_Row]) -> bool:
    """Whether, of two answers, someone who asks again in other words nearly always gets the same as before."""
    rows = list({(row.draw, row.key): row for row in rows}.values())
    rows = list({(_whose(row), row.question, row.key): row for row in rows}.values())
    shares = {key: times / len(rows) for key, times in Counter(row.key for row in rows).items()}
    for people in _repeating_identities(rows):
        first: dict[int, str] = {}
        kept = []
        for person, row in zip(people.tolist(), rows, strict=True):
            if person in first:
                kept.append((first[person] == row.key, shares[first[person]]))
            first.setdefault(person, row.key)
        hits, chances = np.array(kept).T
        likelihood = np.log(np.where(hits, chances / 0.98, (1 - chances) / 0.02)).sum()
        if hits.mean() >= COPIED and likelihood < np.log(SURPRISE):
            return True
    return False

"""From a task's requests and the last model's answers to a student that is safe to ask."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.request import Request
from smallfirst.students.fields.answer_values import answer_values, fence_of
from smallfirst.students.fields.field_training import FieldSample, train_field_student
from smallfirst.students.head_fitting import MAX_LEARNED_ROWS, TrainedStudent
from smallfirst.students.label_encoding import answer_of_label, labels_of
from smallfirst.students.learnable_labels import MIN_REPEATS, NothingToLearn, learnable_labels
from smallfirst.students.predictions import Predictions
from smallfirst.students.reader_choice import ReaderChooser
from smallfirst.students.slot_reading import SlotReader
from smallfirst.students.student_engine import StudentModel, match_for
from smallfirst.students.student_training import train_student
from smallfirst.task.answer_types import AnswerType, ToolCallsAnswer, label_key, labels_in
from smallfirst.task.personal_answers import personal_answers
from smallfirst.task.prompt import Match, Prompt
from smallfirst.task.slots import MAX_VALUE_CHARACTERS

SURE = 0.5
STRUCTURED = 0.05  # of the answers; the others may be replies in words
MAX_LABEL_SHARE = 0.1  # distinct answers among all, up to which they are labels


@dataclass(frozen=True)
class Distillation:
    """`out_of_fold` has a prediction for each of `rows`. Of those, the `withheld` ones must defer."""

    model: StudentModel
    out_of_fold: Predictions
    rows: list[int]
    withheld: list[bool]
    unreadable: list[int]  # the rows that a student cannot take
    personal: set[str]  # the keys of the answers that were kept from it
    inherited: int  # the earlier rows that it learned from


def teach_student(
    requests: Sequence[Request],
    answers: Sequence[str | None],
    draws: Sequence[int],
    prompt: Prompt,
    answer_type: AnswerType,
    chooser: ReaderChooser,
    tune: bool | None = False,
    seed: int = 0,
    earlier: "Lesson | None" = None,
    trusted: bool = False,
) -> Distillation:
    """An answer of None must not be learned. The `earlier` rows teach too, if `trusted` or seen to help."""
    matched = {row: match for row, request in enumerate(requests) if (match := match_for(prompt, request))}
    rows = sorted(np.random.default_rng(seed).permutation(list(matched))[:MAX_LEARNED_ROWS].tolist())
    lesson = Lesson(
        [requests[row] for row in rows],
        [matched[row] for row in rows],
        [answers[row] for row in rows],
        [draws[row] for row in rows],
        answer_type,
    )
    trained, reading, personal = (
        _trained(lesson, chooser, tune, seed) if not earlier else _with_earlier(lesson, earlier, trusted, chooser, seed)
    )
    inherited = trained.student.saved.learned_rows - len(rows)
    judged = [lesson.matches[at] for at in trained.rows.tolist()]
    reading = reading.without_the_badly_learned(judged, trained.wrong & ~trained.out_of_fold.must_defer)
    return Distillation(
        StudentModel.of(trained.student, reading, prompt),
        trained.out_of_fold,
        [rows[at] for at in trained.rows.tolist()],
        list(map(reading.withholds, judged)),
        [row for row in range(len(requests)) if row not in matched],
        personal,
        inherited,
    )


_Trained = tuple[TrainedStudent[Any], SlotReader, set[str]]


def _trained(lesson: "Lesson", chooser: ReaderChooser, tune: bool | None, seed: int) -> _Trained:
    if sample := lesson.by_field():
        if tune:
            raise SmallfirstError("--tune is for labels, and these answers are filled field by field. Drop it.")
        reading = SlotReader.of(lesson.matches, [""] * len(lesson.draws), lesson.draws)
        return train_field_student(sample, chooser, seed), reading.model_copy(update={"verbatim": True}), set()
    labels, personal = lesson.labels()
    reading = SlotReader.of(lesson.matches, labels, lesson.draws)
    texts = list(map(reading.text, lesson.matches))
    return (
        train_student(texts, labels, np.array(lesson.draws), chooser=chooser, tune=tune, seed=seed),
        reading,
        personal,
    )


def _with_earlier(own: "Lesson", earlier: "Lesson", trusted: bool, chooser: ReaderChooser, seed: int) -> _Trained:
    """Only the task's own rows judge. Earlier rows go whose label these contradict, and all if they do not help."""
    size = len(own.draws)

    def attempt(others: Sequence[int]) -> _Trained:
        trained, reading, personal = _trained(own.beside(earlier, others), chooser, False, seed)
        rows = np.flatnonzero(trained.rows < size)
        judged = TrainedStudent(
            trained.student, trained.out_of_fold.take(rows), trained.rows[rows], trained.wrong[rows]
        )
        return judged, reading, personal

    kept = list(range(len(earlier.draws)))[size - MAX_LEARNED_ROWS :] if size < MAX_LEARNED_ROWS else []
    options = [attempt(kept)]
    if trusted:
        return options[0]
    guesses = options[0][0].out_of_fold
    given, wrong = Counter[str](), Counter[str]()
    for label, answer, chance in zip(guesses.labels, own.answers, guesses.chance, strict=True):
        if answer and chance >= SURE:
            given.update(labels := labels_in(answer_of_label(label)))
            wrong.update(labels - labels_in(answer))
    if changed := {label for label, times in wrong.items() if times >= max(2, given[label] / 2)}:
        options = [attempt([row for row in kept if changed.isdisjoint(labels_in(earlier.answers[row] or ""))])]
    with suppress(NothingToLearn):
        options.append(attempt([]))
    return min(options, key=lambda option: chooser.budget.deferral(option[0]))


@dataclass(frozen=True)
class Lesson:
    requests: list[Request]
    matches: list[Match]
    answers: list[str | None]
    draws: list[int]
    answer_type: AnswerType

    def beside(self, other: "Lesson", rows: Sequence[int]) -> "Lesson":
        """Followed by those rows of the other."""
        first_draw = max(self.draws, default=0) + 1
        return Lesson(
            [*self.requests, *(other.requests[row] for row in rows)],
            [*self.matches, *(other.matches[row] for row in rows)],
            [*self.answers, *(other.answers[row] for row in rows)],
            [*self.draws, *(first_draw + other.draws[row] for row in rows)],
            self.answer_type,
        )

    def by_field(self) -> FieldSample | None:
        """For answers that have fields, or that are one value from the request."""
        given = [answer for answer in self.answers if answer]
        structured = sum(answer.lstrip().startswith(("{", "[", "```")) for answer in given)
        has_fields = structured >= STRUCTURED * len(given) > 0 and (
            self.answer_type.kind in ("object", "set", "tool calls")
            or any(isinstance(one, ToolCallsAnswer) for one in given)
        )
        are_labels = len(set(map(label_key, given))) <= MAX_LABEL_SHARE * len(given)
        is_short = sum(len(answer) <= MAX_VALUE_CHARACTERS for answer in given) > len(given) / 2
        if not has_fields and (are_labels or not is_short):
            return None
        values = answer_values(self.requests, self.answers, self.answer_type)
        texts = list(map(SlotReader(verbatim=True).text, self.matches))
        sample = FieldSample(texts, self.matches, self.draws, self.answers, values, self.answer_type, fence_of(given))
        return sample if has_fields or sample.learner.layout.root.copying else None

    def labels(self) -> tuple[list[str], set[str]]:
        """With the keys of the answers that are someone's own."""
        answers, draws, answer_type = self.answers, self.draws, self.answer_type
        sound = {row: answer for row, answer in enumerate(answers) if answer is not None}
        learnable_labels(labels_of(answers, answer_type))
        personal = personal_answers(
            [self.matches[row] for row in sound], [*sound.values()], [draws[row] for row in sound], answer_type
        )
        keys = {row: answer_type.key(answer) for row, answer in sound.items()}
        givers = defaultdict[str, set[int]](set)
        for row, key in keys.items():
            givers[key].add(draws[row])
        learned = {row for row, key in keys.items() if key not in personal and len(givers[key]) >= MIN_REPEATS}
        labels = labels_of([answer if row in learned else None for row, answer in enumerate(answers)], answer_type)
        try:
            learnable_labels(labels)
        except NothingToLearn:
            if not personal:
                raise
            raise NothingToLearn(
                "Nearly all answers hold a value of their own request, or depend on whose request it is. A student "
                "would give them to someone else. Add a small language model with "
                "`smallfirst record RECORDING -m MODEL`."
            ) from None
        return labels, personal

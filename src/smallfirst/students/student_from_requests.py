"""From a task's requests and the last model's answers to a student that is safe to ask."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.request import Request
from smallfirst.students.fields.answer_values import answer_values, fence_of
from smallfirst.students.fields.field_training import FieldSample, train_field_student
from smallfirst.students.head_fitting import MAX_LEARNED_ROWS, TrainedStudent
from smallfirst.students.label_encoding import labels_of
from smallfirst.students.learnable_labels import MIN_REPEATS, NothingToLearn, learnable_labels
from smallfirst.students.predictions import Predictions
from smallfirst.students.reader_choice import ReaderChooser
from smallfirst.students.slot_reading import SlotReader
from smallfirst.students.student_engine import StudentModel, match_for
from smallfirst.students.student_training import train_student
from smallfirst.task.answer_types import AnswerType, ToolCallsAnswer, label_key
from smallfirst.task.personal_answers import personal_answers
from smallfirst.task.prompt import Match, Prompt
from smallfirst.task.slots import MAX_VALUE_CHARACTERS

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


def teach_student(
    requests: Sequence[Request],
    answers: Sequence[str | None],
    draws: Sequence[int],
    prompt: Prompt,
    answer_type: AnswerType,
    chooser: ReaderChooser,
    tune: bool | None = False,
    seed: int = 0,
) -> Distillation:
    """An answer of None must not be learned."""
    matched = {row: match for row, request in enumerate(requests) if (match := match_for(prompt, request))}
    rows = sorted(np.random.default_rng(seed).permutation(list(matched))[:MAX_LEARNED_ROWS].tolist())
    lesson = _Lesson(
        [requests[row] for row in rows],
        [matched[row] for row in rows],
        [answers[row] for row in rows],
        [draws[row] for row in rows],
        answer_type,
    )
    trained: TrainedStudent[Any]
    personal: set[str] = set()
    if sample := lesson.by_field():
        if tune:
            raise SmallfirstError("--tune is for labels, and these answers are filled field by field. Drop it.")
        reading = SlotReader.of(lesson.matches, [""] * len(rows), lesson.draws).model_copy(update={"verbatim": True})
        trained = train_field_student(sample, chooser, seed)
    else:
        labels, personal = lesson.labels()
        reading = SlotReader.of(lesson.matches, labels, lesson.draws)
        texts = list(map(reading.text, lesson.matches))
        trained = train_student(texts, labels, np.array(lesson.draws), chooser=chooser, tune=tune, seed=seed)
    judged = [lesson.matches[at] for at in trained.rows.tolist()]
    reading = reading.without_the_badly_learned(judged, trained.wrong & ~trained.out_of_fold.must_defer)
    return Distillation(
        StudentModel.of(trained.student, reading, prompt),
        trained.out_of_fold,
        [rows[at] for at in trained.rows.tolist()],
        list(map(reading.withholds, judged)),
        [row for row in range(len(requests)) if row not in matched],
        personal,
    )


@dataclass(frozen=True)
class _Lesson:
    requests: list[Request]
    matches: list[Match]
    answers: list[str | None]
    draws: list[int]
    answer_type: AnswerType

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

"""From a task's requests and the last model's answers to a student that is safe to ask."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from smallfirst.core.request import Request
from smallfirst.encoders.sentence_encoder import SentenceEncoder
from smallfirst.students.label_encoding import labels_of
from smallfirst.students.learnable_labels import MIN_REPEATS, NothingToLearn, learnable_labels
from smallfirst.students.predictions import Predictions
from smallfirst.students.slot_reading import SlotReader
from smallfirst.students.student_engine import StudentModel, match_for
from smallfirst.students.student_registry import student_for
from smallfirst.students.student_training import MAX_LEARNED_ROWS
from smallfirst.task.answer_types import AnswerType
from smallfirst.task.personal_answers import personal_answers
from smallfirst.task.prompt import Prompt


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
    encoder: Callable[[], str | SentenceEncoder],
    tune: bool = False,
    seed: int = 0,
) -> Distillation:
    """An answer of None must not be learned. The `encoder` is fetched only once there is something to learn."""
    matched = {row: match for row, request in enumerate(requests) if (match := match_for(prompt, request))}
    rows = sorted(np.random.default_rng(seed).permutation(list(matched))[:MAX_LEARNED_ROWS].tolist())
    matches = [matched[row] for row in rows]
    own_draws = [draws[row] for row in rows]
    sound = {row: answer for row in rows if (answer := answers[row]) is not None}
    learnable_labels(labels_of([answers[row] for row in rows], answer_type))
    personal = personal_answers(
        [matched[row] for row in sound], [*sound.values()], [draws[row] for row in sound], answer_type
    )
    keys = {row: answer_type.key(answer) for row, answer in sound.items()}
    givers = defaultdict[str, set[int]](set)
    for row, key in keys.items():
        givers[key].add(draws[row])
    learned = {row for row, key in keys.items() if key not in personal and len(givers[key]) >= MIN_REPEATS}
    labels = labels_of([answers[row] if row in learned else None for row in rows], answer_type)
    try:
        learnable_labels(labels)
    except NothingToLearn:
        if not personal:
            raise
        raise NothingToLearn(
            "Nearly all answers hold a value of their own request, or depend on whose request it is. A student would "
            "give them to someone else. Add a small language model with `smallfirst record RECORDING -m MODEL`."
        ) from None
    reading = SlotReader.of(matches, labels, own_draws)
    texts = list(map(reading.text, matches))
    train = student_for(answer_type).train
    trained = train(texts, labels, np.array(own_draws), encoder=encoder(), tune=tune, seed=seed)
    judged = trained.rows.tolist()
    guessed = trained.out_of_fold
    wrong = np.array([guess != labels[at] for guess, at in zip(guessed.labels, judged, strict=True)])
    reading = reading.without_the_badly_learned([matches[at] for at in judged], wrong & ~guessed.must_defer)
    return Distillation(
        StudentModel.of(trained.student, reading, prompt),
        guessed,
        [rows[at] for at in judged],
        [reading.withholds(matches[at]) for at in judged],
        [row for row in range(len(requests)) if row not in matched],
        personal,
    )

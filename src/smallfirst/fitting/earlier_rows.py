"""`--learn-from`: rows that teach a student and never test it, such as those of a prompt before an edit."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from smallfirst.fitting.recording_task import learn_task
from smallfirst.metrics.rescoring import targets
from smallfirst.recording.replay import Replay
from smallfirst.students.student_engine import StudentModel, match_for
from smallfirst.students.student_from_requests import Lesson
from smallfirst.task.answer_types import AnswerType, labels_in, stored_answer

CONFIRMED = 0.5  # of the rows to which the student gives a label
MIN_CONFIRMING = 2


def earlier_lesson(replay: Replay, answer_type: AnswerType, most: int) -> Lesson:
    """The latest rows, by their own prompt."""
    latest = np.argsort(np.nan_to_num(replay.times), kind="stable")[-most:]
    task, replay, _ = learn_task(replay.take(np.isin(np.arange(len(replay)), latest)))
    examples = replay.whole_examples
    references, sound = targets(replay, examples)
    matches = {row: match for row, one in enumerate(examples) if sound[row] and (match := match_for(task.prompt, one))}
    return Lesson(
        [examples[row] for row in matches],
        list(matches.values()),
        [references[row][0] for row in matches],
        replay.clusters[list(matches)].tolist(),
        answer_type,
    )


def unconfirmed(student: StudentModel, rows: Replay) -> Sequence[str]:
    """The labels that the student may have from the earlier rows alone. `rows` have it as their first model.

    An edit may change two labels in a hundred, which a promise about the mean would let through. Deferring more can
    only keep that promise better, so the test rows may tell which.
    """
    outputs = rows.outputs[0]
    answers = map(stored_answer, outputs.values("text"), outputs.values("tool_calls"))
    given, right = Counter[str](), Counter[str]()
    for answer, several, is_given in zip(
        answers, targets(rows, rows.whole_examples)[0], ~outputs.unacceptable(), strict=True
    ):
        if answer and several and is_given:
            given.update(labels := labels_in(answer))
            right.update(labels & labels_in(several[0]))
    return [
        label for label in student.constants() if right[label] < max(MIN_CONFIRMING, CONFIRMED * given[label] + 0.5)
    ]

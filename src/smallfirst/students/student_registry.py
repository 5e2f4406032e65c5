"""The kinds of student by name, and which of them learns a task."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from smallfirst.core.errors import unknown
from smallfirst.core.saved_state import Arrays
from smallfirst.students.saved_student import SavedStudent
from smallfirst.students.student import Student
from smallfirst.students.student_training import TrainedStudent, train_student
from smallfirst.task.answer_types import AnswerType


@dataclass(frozen=True)
class StudentKind:
    train: Callable[..., TrainedStudent]  # with the arguments of `train_student`
    restore: Callable[[SavedStudent, Arrays, bytes | None], Student]
    answer_kinds: Collection[str] | None = None  # None for any whose answers repeat


STUDENTS = {"classifier": StudentKind(train_student, Student.restore)}


def student_for(answer_type: AnswerType) -> StudentKind:
    """The first that suits."""
    return next(one for one in STUDENTS.values() if one.answer_kinds is None or answer_type.kind in one.answer_kinds)


def restore_student(saved: SavedStudent, arrays: Arrays, graph: bytes | None) -> Student:
    if saved.kind not in STUDENTS:
        raise unknown("kind of student", saved.kind, STUDENTS)
    return STUDENTS[saved.kind].restore(saved, arrays, graph)

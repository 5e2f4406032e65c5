"""The part of a field student's saved form that is JSON."""

from typing import Literal

from pydantic import FiniteFloat

from smallfirst.students.fields.answer_layout import AnswerLayout
from smallfirst.students.saved_student import SavedClassifier


class SavedFieldStudent(SavedClassifier):
    kind: Literal["fields"]
    layout: AnswerLayout
    reads_states: bool  # the tagger reads the encoder's state of each word
    field_weights: dict[str, tuple[FiniteFloat, ...]]  # from the evidence for a choice to its log-odds, by its means
    answer_weights: tuple[FiniteFloat, ...]  # and from those to the whole answer's
    layout_floor: FiniteFloat

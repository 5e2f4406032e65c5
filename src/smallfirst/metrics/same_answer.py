"""`same`: agreement, by the task's own definition of the same answer."""

from smallfirst.metrics.metric import PairMetric
from smallfirst.task.answer_types import AnswerType


class Same(PairMetric):
    reads_fields = True

    def __init__(self, answer_type: AnswerType) -> None:
        self.answer_type = answer_type

    def pair(self, text: str, reference: str) -> float:
        return float(self.answer_type.same(text, reference))

"""How alike two answers are, by a metric that is cheap enough to run beside every request."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from smallfirst.core.arrays import Floats
from smallfirst.core.errors import unknown
from smallfirst.core.output_table import Outputs
from smallfirst.core.thinking import without_thinking
from smallfirst.metrics.metric import Metric
from smallfirst.metrics.metric_registry import CHEAP, make_metric, pick_metric
from smallfirst.metrics.structured import measure
from smallfirst.recording.manifest import Scoring
from smallfirst.task.answer_types import SAME, AnswerType, ToolCallsAnswer, stored_answer

PICKED_FROM = 2000  # answers
_ANSWERS = WeakKeyDictionary[Outputs, list[str]]()  # several features read them


@dataclass(frozen=True)
class Likeness:
    metric: str = "exact"
    labels: Sequence[str] = ()
    answer_type: dict[str, Any] | None = None

    @classmethod
    def for_recording(cls, scoring: Scoring, outputs: Outputs) -> "Likeness":
        """The recording's own metric, or else one that suits the answers. Open texts are alike by degrees."""
        answer_type = scoring.answer_type
        if scoring.metric == SAME and answer_type and answer_type.kind != "text":
            return cls(SAME, answer_type=answer_type.model_dump(mode="json"))
        if scoring.metric in CHEAP and scoring.metric != SAME:
            return cls(scoring.metric, scoring.labels)
        texts = outputs.take(np.arange(min(len(outputs), PICKED_FROM))).values("text")
        answers = [[answer] for text in texts if (answer := without_thinking(text or ""))]
        picked = pick_metric(answers)[0] if answers else "exact"
        return cls("exact" if picked == "choice" else picked)

    def state(self) -> dict[str, Any]:
        return {"metric": self.metric, "labels": list(self.labels), "answer_type": self.answer_type}

    @cached_property
    def _scorer(self) -> Metric:
        if self.metric not in CHEAP:  # a cascade's file must not name code to run
            raise unknown("metric for comparing answers:", self.metric, CHEAP)
        return make_metric(self.metric, self.labels, answer_type=AnswerType.model_validate(self.answer_type or {}))

    def of(self, answers: Sequence[str | None], others: Sequence[str | None]) -> Floats:
        """From 0 to 1 for each pair. An empty answer is like no other."""
        pairs = [
            (answer, other, isinstance(answer, ToolCallsAnswer)) for answer, other in zip(answers, others, strict=True)
        ]
        distinct = [pair for pair in dict.fromkeys(pairs) if pair[0] and pair[1]]
        values = measure(
            self._scorer, None, [pair[0] or "" for pair in distinct], [[pair[1] or ""] for pair in distinct]
        )
        known = dict(zip(distinct, self._scorer.quality(values).tolist(), strict=True))
        return np.array([known.get(pair, 0.0) for pair in pairs])

    def between(self, outputs: Outputs, others: Outputs) -> Floats:
        return self.of(answers_of(outputs), answers_of(others))


def answers_of(outputs: Outputs) -> list[str]:
    """What a metric would score of each output, and nothing where it failed."""
    if outputs not in _ANSWERS:
        columns = (outputs.column(name).to_pylist() for name in ("text", "tool_calls", "error"))
        _ANSWERS[outputs] = [_answer(*fields) for fields in zip(*columns, strict=True)]
    return _ANSWERS[outputs]


def _answer(text: str | None, calls: str | None, error: str | None) -> str:
    if error is not None:
        return ""
    return stored_answer(text, calls) or ""

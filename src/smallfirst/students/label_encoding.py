"""Between a model's answers and a student's labels. A label is JSON: a text, or a list of tool calls."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from smallfirst.core.messages import ToolCall
from smallfirst.task.answer_types import AnswerType, ToolCallsAnswer


def labels_of(answers: Sequence[str | None], answer_type: AnswerType) -> list[str]:
    """Each answer in its commonest spelling. None is one that must not be learned, and so never repeats."""
    keys = [None if answer is None else answer_type.key(answer) for answer in answers]
    spellings = defaultdict[str | None, Counter[str]](Counter)
    for key, answer in zip(keys, answers, strict=True):
        spellings[key][str(answer) if isinstance(answer, ToolCallsAnswer) else json.dumps(answer)] += 1
    label = {key: counts.most_common(1)[0][0] for key, counts in spellings.items()}
    return [str(row) if key is None else label[key] for row, key in enumerate(keys)]


def answer_in(label: str, input_hash: str) -> tuple[str, list[Any] | None]:
    """The text and the tool calls. A call's id comes from the input, so that it is new in each turn of a chat."""
    answer = json.loads(label)
    if isinstance(answer, str):
        return answer, None
    return "", [_call(call, f"call_{input_hash[:20]}{number}") for number, call in enumerate(answer)]


def answer_of_label(label: str) -> str:
    """As `answer_of` gives it."""
    return str(json.loads(label)) if label.startswith('"') else ToolCallsAnswer(label)


def _call(call: Any, id: str) -> Any:
    if not isinstance(call, dict) or call.keys() != {"name", "arguments"}:
        return call
    return ToolCall(call["name"], json.dumps(call["arguments"], ensure_ascii=False), id).stored()

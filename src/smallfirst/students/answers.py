"""Between a model's answers and a student's labels. A label is JSON: a text, or a list of tool calls."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from smallfirst.core.messages import ToolCall
from smallfirst.metrics.structured import Calls


def meaning(answer: str) -> str:
    """Equal for answers that differ only in case, a final stop, or the spacing and order of JSON."""
    text = answer.strip()
    if text[:1] in "[{":
        with suppress(ValueError, RecursionError):
            return ("calls " if isinstance(answer, Calls) else "") + json.dumps(json.loads(text), sort_keys=True)
    return text.casefold().rstrip(".!?") or text


def labels_of(answers: Sequence[str | None]) -> list[str]:
    """Each answer in its commonest spelling. None is one that must not be learned, and so never repeats."""
    spellings = defaultdict[str, Counter[str]](Counter)
    for answer in answers:
        if answer is not None:
            spellings[meaning(answer)][str(answer) if isinstance(answer, Calls) else json.dumps(answer)] += 1
    label = {key: counts.most_common(1)[0][0] for key, counts in spellings.items()}
    return [str(row) if answer is None else label[meaning(answer)] for row, answer in enumerate(answers)]


def answer_in(label: str, input_hash: str) -> tuple[str, list[Any] | None]:
    """The text and the tool calls. A call's id comes from the input, so that it is new in each turn of a chat."""
    answer = json.loads(label)
    if isinstance(answer, str):
        return answer, None
    return "", [_call(call, f"call_{input_hash[:20]}{number}") for number, call in enumerate(answer)]


def _call(call: Any, id: str) -> Any:
    if not isinstance(call, dict) or call.keys() != {"name", "arguments"}:
        return call
    return ToolCall(call["name"], json.dumps(call["arguments"], ensure_ascii=False), id).stored()

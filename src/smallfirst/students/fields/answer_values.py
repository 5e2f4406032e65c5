"""The last model's answers as the values that a student is to make."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from smallfirst.core.request import Request
from smallfirst.students.fields.answer_layout import ToolArguments
from smallfirst.students.label_encoding import answer_in, labels_of
from smallfirst.task.answer_fields import IGNORE, TOOL, changed, rule_of
from smallfirst.task.answer_types import AnswerType, ToolCallsAnswer, without_fence
from smallfirst.task.schema_validation import allows, constraint_of

MAX_CHARACTERS = 50_000
TRIED = 20  # answers, on which an empty value must be allowed

_OPENING = re.compile(r"```\w{0,12}")


def fence_of(answers: Sequence[str]) -> str | None:
    """The line that opens most of them, where that starts a block of code."""
    openings = Counter(found[0] if (found := _OPENING.match(answer.lstrip())) else None for answer in answers)
    return next((opening for opening, _ in openings.most_common(1)), None)


def answer_values(
    requests: Sequence[Request], answers: Sequence[str | None], answer_type: AnswerType
) -> dict[int, Any]:
    """By row, with ignored fields empty. A reply in words is a label, in its commonest spelling."""
    labels = labels_of(answers, answer_type)
    values = {}
    for row, answer in enumerate(answers):
        with suppress(ValueError, RecursionError):
            if answer and len(answer) <= MAX_CHARACTERS and not answer_type.is_odd(answer):
                values[row] = _value(answer, labels[row], answer_type)
    calls = {row for row in values if isinstance(answers[row], ToolCallsAnswer)}
    for name, empty in _empty_values(requests, values, calls, answer_type).items():
        values = {row: _with(value, name, empty, row in calls) for row, value in values.items()}
    return {row: ToolArguments.of(value) if row in calls else value for row, value in values.items()}


def _value(answer: str, label: str, answer_type: AnswerType) -> Any:
    text = without_fence(answer).strip()
    if isinstance(answer, ToolCallsAnswer):
        calls = json.loads(answer)
        if not all(
            isinstance(call, dict) and isinstance(call.get("name"), str) and "arguments" in call for call in calls
        ):
            raise ValueError("it is no call of a function")
        return calls
    if text.startswith(("{", "[")) or answer_type.kind == "number":
        return json.loads(text, parse_constant=int)
    return answer.strip() if answer_type.kind == "text" else str(json.loads(label)).strip()


def _with(value: Any, name: str, new: Any, is_call: bool) -> Any:
    return changed(value, lambda own, item: new if own == name and not (is_call and own == TOOL) else item)


def _empty_values(
    requests: Sequence[Request], values: dict[int, Any], calls: set[int], answer_type: AnswerType
) -> dict[str, Any]:
    """For each ignored field, the emptiest value that the schema allows. Without one, the field is learned."""
    given: dict[str, dict[int, Any]] = {}
    for row, value in values.items() if IGNORE in answer_type.fields.values() else ():

        def note(name: str, item: Any, row: int = row) -> Any:
            if rule_of(name, answer_type.fields) == IGNORE and not isinstance(item, dict):
                given.setdefault(name, {})[row] = item
            return item

        changed(value, note)

    def is_allowed(row: int, value: Any) -> bool:
        text = json.dumps(value)
        return allows(constraint_of(requests[row]), *answer_in(text if row in calls else json.dumps(text), ""))

    empties = {}
    for name, by_row in given.items():
        kinds = {type(item) for item in by_row.values()}
        rows = [row for row in list(by_row)[:TRIED] if is_allowed(row, values[row])]
        typed: list[Any] = [kind() for kind in (str, list) if kind in kinds]
        for empty in (*typed, None, ...):
            if all(is_allowed(row, _with(values[row], name, empty, row in calls)) for row in rows):
                empties[name] = empty
                break
    return empties

"""`json`, tool calls as JSON, and what holds under every metric."""

import json
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from smallfirst.core.messages import parsed_arguments
from smallfirst.core.output import Output
from smallfirst.core.request import Request
from smallfirst.core.thinking import without_thinking
from smallfirst.metrics.base import Metric, PairMetric, References

_FENCED = re.compile(r"```(?:json)?(.*?)```", re.DOTALL | re.IGNORECASE)
INVALID: Any = object()


def parsed(text: str) -> Any:
    """The value of the text or of its fenced block. Numbers are wrapped, since Python takes true for 1."""

    def number(written: str) -> tuple[Decimal]:
        return (Decimal(written),)

    for candidate in (text, *(fenced[1] for fenced in [_FENCED.search(text)] if fenced)):
        try:
            return json.loads(candidate, parse_int=number, parse_float=number, parse_constant=int)
        except (ValueError, ArithmeticError, RecursionError):
            continue
    return INVALID


class Json(PairMetric):
    """Equal values, whatever the spacing and the order of keys. Invalid JSON is wrong."""

    def pair(self, text: str, reference: str) -> float:
        value = parsed(text)
        return float(value is not INVALID and value == parsed(reference))


class Calls(str):
    """Tool calls, as JSON."""


def measure(
    metric: Metric, inputs: Sequence[Request] | None, texts: Sequence[str], references: Sequence[References]
) -> list[float]:
    """The metric's values for the answers in `texts`. Everything that scores comes through here."""
    rows = [row for row, text in enumerate(texts) if not (metric.rewards_equality and text in references[row])]
    asked = [inputs[row] for row in rows] if inputs else None
    values = [metric.best] * len(texts)
    measured = _measure_unequal(metric, asked, [texts[row] for row in rows], [references[row] for row in rows])
    for row, value in zip(rows, measured, strict=True):
        values[row] = value
    return values


def _measure_unequal(
    metric: Metric, inputs: Sequence[Request] | None, texts: Sequence[str], references: Sequence[References]
) -> list[float]:
    texts = [_answer_in(text) for text in texts]
    references = [[_answer_in(reference) for reference in several] for several in references]
    values = [_settled(metric, text, several) for text, several in zip(texts, references, strict=True)]
    rows = [row for row, value in enumerate(values) if value is None]
    requests = [inputs[row].as_text() if inputs else "" for row in rows]
    measured = iter(rows and metric.given(requests, [texts[row] for row in rows], [references[row] for row in rows]))
    return [next(measured) if value is None else value for value in values]


def _answer_in(text: str) -> str:
    return text if isinstance(text, Calls) else without_thinking(text)


def _settled(metric: Metric, text: str, references: References) -> float | None:
    """A tool call that is nearly the reference's is still wrong, so those are held to `json`."""
    if isinstance(text, Calls) or isinstance(references[0], Calls):
        return metric.best if Json().score([text], [references]) == [1] else metric.worst
    if not metric.rewards_equality:
        return None
    text = text.strip()
    is_equal = any(text == reference.strip() for reference in references)
    is_json = text.startswith(("{", "[", "```"))
    return metric.best if is_equal or (is_json and Json().score([text], [references]) == [1]) else None


def answer_of(output: Output) -> str | None:
    """What a metric scores: the text after any thinking, or tool calls as `[{"name": ..., "arguments": {...}}]`."""
    if not output.tool_calls:
        return output.text and without_thinking(output.text)
    return Calls(json.dumps([_call(call) for call in output.tool_calls], ensure_ascii=False))


def stored_answer(text: str | None, calls: str | None) -> str | None:
    """The same, from a recording's columns."""
    return answer_of(Output(text, tool_calls=json.loads(calls))) if calls else text and without_thinking(text)


def _call(call: Any) -> Any:
    function = call.get("function", call) if isinstance(call, dict) else call
    if not isinstance(function, dict) or "name" not in function:
        return function
    return {"name": function["name"], "arguments": parsed_arguments(function.get("arguments"))}

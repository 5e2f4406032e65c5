"""`json`, and tool calls as JSON."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from smallfirst.core.output import Output
from smallfirst.core.request import Request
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
    """The metric's values. A tool call that is nearly the reference's is still wrong, so those are held to `json`."""
    pairs = list(zip(texts, references, strict=True))
    called = {
        row: metric.best if Json().score([text], [several]) == [1] else metric.worst
        for row, (text, several) in enumerate(pairs)
        if isinstance(text, Calls) or isinstance(several[0], Calls)
    }
    rows = [row for row in range(len(pairs)) if row not in called]
    requests = [inputs[row].as_text() if inputs else "" for row in rows]
    measured = metric.given(requests, [texts[row] for row in rows], [references[row] for row in rows]) if rows else []
    values = called | dict(zip(rows, measured, strict=True))
    return [values[row] for row in range(len(pairs))]


def answer_of(output: Output) -> str | None:
    """What a metric scores: the text, or the tool calls as `[{"name": ..., "arguments": {...}}]`."""
    if not output.tool_calls:
        return output.text
    return Calls(json.dumps([_call(call) for call in output.tool_calls], ensure_ascii=False))


def _call(call: Any) -> Any:
    function = call.get("function", call) if isinstance(call, dict) else call
    if not isinstance(function, dict) or "name" not in function:
        return function
    arguments = function.get("arguments")
    with suppress(ValueError, TypeError, RecursionError):
        arguments = json.loads(function["arguments"] if arguments else "{}")
    return {"name": function["name"], "arguments": arguments}

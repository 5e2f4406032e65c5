"""`json`, and what holds under every metric."""

from collections.abc import Sequence

from smallfirst.core.request import Request
from smallfirst.core.thinking import without_thinking
from smallfirst.metrics.metric import Metric, PairMetric, References
from smallfirst.task.answer_types import INVALID, ToolCallsAnswer, parsed


class Json(PairMetric):
    """Equal values, whatever the spacing and the order of keys. Invalid JSON is wrong."""

    def pair(self, text: str, reference: str) -> float:
        value = parsed(text)
        return float(value is not INVALID and value == parsed(reference))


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
    return text if isinstance(text, ToolCallsAnswer) else without_thinking(text)


def _settled(metric: Metric, text: str, references: References) -> float | None:
    """A tool call that is nearly the reference's is still wrong, so those are held to `json`."""
    if metric.reads_fields:
        return None
    if isinstance(text, ToolCallsAnswer) or isinstance(references[0], ToolCallsAnswer):
        return metric.best if Json().score([text], [references]) == [1] else metric.worst
    if not metric.rewards_equality:
        return None
    text = text.strip()
    is_equal = any(text == reference.strip() for reference in references)
    is_json = text.startswith(("{", "[", "```"))
    return metric.best if is_equal or (is_json and Json().score([text], [references]) == [1]) else None

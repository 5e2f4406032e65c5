"""The metrics by name, and the pick for a user who names none."""

import importlib
import re
import statistics
from collections.abc import Sequence

from smallfirst.core.errors import SmallfirstError, unknown
from smallfirst.core.lazy_imports import is_import_path, require_extra
from smallfirst.core.spending import Spending
from smallfirst.metrics.custom_metric import CustomMetric
from smallfirst.metrics.exact_and_f1 import plain_digits, split
from smallfirst.metrics.metric import Metric, References
from smallfirst.metrics.number import NUMBER
from smallfirst.models.model_config import Config
from smallfirst.task.answer_fields import JUDGE, FieldRules
from smallfirst.task.answer_types import SAME, AnswerType, ToolCallsAnswer, parsed

# Name: (module, class, extra). `judge` and each metric with an extra take an argument, as `name:ARGUMENT`.
METRICS: dict[str, tuple[str, str, str | None]] = {
    SAME: ("same_answer", "Same", None),
    "exact": ("exact_and_f1", "Exact", None),
    "f1": ("exact_and_f1", "F1", None),
    "choice": ("choice", "Choice", None),
    "number": ("number", "Number", None),
    "json": ("structured", "Json", None),
    "chrf": ("chrf", "Chrf", None),
    "wer": ("wer", "Wer", "local"),
    "bertscore": ("bertscore", "BertScore", "local"),
    "bleurt": ("bleurt", "Bleurt", "local"),
    "judge": ("judge", "Judge", None),
}
CHEAP = (SAME, "exact", "f1", "choice", "number", "json", "chrf")  # which run no model
MOST = 0.8  # of the references; a few odd ones, such as refusals, change nothing
MAX_LABELS = 30
MAX_CLASS_NUMBERS = 6


def is_custom(name: str) -> bool:
    return is_import_path(name) and name.partition(":")[0] not in METRICS


def runs_unasked(name: str) -> bool:
    """Whether a file that names this metric may have it run: it imports no user's code, and calls no server."""
    return not is_custom(name) and not name.startswith("judge:")


def make_metric(
    name: str,
    labels: Sequence[str] = (),
    device: str | None = None,
    config: Config | None = None,
    spending: Spending | None = None,
    answer_type: AnswerType | None = None,
) -> Metric:
    if is_custom(name):
        return CustomMetric(name)
    kind, _, model = name.partition(":")
    if kind not in METRICS or (model and not METRICS[kind][2] and kind != "judge"):
        raise unknown("metric", name, [*METRICS, "package.module:function"])
    module, attribute, extra = METRICS[kind]
    if extra:
        require_extra(extra, f"The metric {kind}")
    found = getattr(importlib.import_module(f"{__package__}.{module}"), attribute)
    arguments: dict[str, tuple[object, ...]] = {
        SAME: (answer_type or AnswerType(),),
        "choice": (labels,),
        "judge": (model, device, config or {}, spending, answer_type),
    }
    metric: Metric = found(*arguments.get(kind, (model or None, device) if extra else ()))
    return metric


def metric_for_fields(metric: str | None, rules: FieldRules) -> str | None:
    """Rules for fields change what the same answer is, so they go with `same`, or with the judge that they ask for."""
    is_judge = bool(metric and metric.startswith("judge:"))
    if JUDGE in rules.values() and not is_judge:
        raise SmallfirstError("--field NAME=judge needs a judge. Name it too, as in --metric judge:openai:gpt-6-sol.")
    if rules and not is_judge and metric not in (None, SAME, "json", "exact"):
        raise SmallfirstError(f"--field says when two answers are the same, which {metric} does not ask. Drop one.")
    return SAME if rules and not is_judge else metric


def default_metric(references: Sequence[References], agreement_with: str | None) -> tuple[str, str]:
    """For a user who names none, with the reason."""
    if agreement_with:
        return SAME, "agreement means the same answer"
    return pick_metric([several for several in references if not isinstance(several[0], ToolCallsAnswer)] or references)


def pick_metric(references: Sequence[References]) -> tuple[str, str]:
    """A metric that suits these references, and the reason. Only open text gets partial credit."""
    first = [several[0].strip() for several in references]
    distinct = len({text.casefold() for text in first})
    # A leading zero marks a code, which 7 does not match.
    numbers = [text for text in first if NUMBER.fullmatch(plain_digits(text)) and not re.match(r"0\d", text)]
    if len(numbers) >= MOST * len(first):
        if _are_class_numbers(numbers):
            return "choice", f"the references are {distinct} numbered labels"
        return "number", "the references are numbers"
    if sum(isinstance(parsed(text), dict | list) for text in first) >= MOST * len(first):
        return "json", "the references are JSON"
    length = statistics.median(map(_length, first))
    if distinct <= min(MAX_LABELS, len(first) / 3) and length <= 8:
        return "choice", f"the references are {distinct} labels"
    if length <= 3 or distinct <= len(first) / 10:
        return "exact", "the references are short answers" if length <= 3 else "the references repeat"
    return ("f1", "the references are phrases") if length <= 7 else ("chrf", "the references are sentences")


def _are_class_numbers(references: Sequence[str]) -> bool:
    """Such as 0 and 1, or 1 to 5 stars. Under `number`, "1 out of 5" would be 5, and a word would pass unnoticed."""
    distinct = {text.removesuffix(".0") for text in references}
    few = len(distinct) <= min(MAX_CLASS_NUMBERS, len(references) / 3)
    return few and all(re.fullmatch(r"-1|[0-9]", text) for text in distinct)


def _length(text: str) -> float:
    """In words, of which one takes about two characters where there are no spaces."""
    return max(len(text.split()), len(split(text)) / 2, len(text) // 10)

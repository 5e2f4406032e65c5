"""`agreement`: two cheap models that give the same answer are usually right."""

import json
from weakref import WeakKeyDictionary

import numpy as np

from smallfirst.core.arrays import Floats
from smallfirst.core.output import Output
from smallfirst.core.outputs import Outputs
from smallfirst.metrics.structured import answer_of
from smallfirst.rules.base import Rule
from smallfirst.rules.likeness import Likeness

_ANSWERS = WeakKeyDictionary[Outputs, list[str]]()  # several features read them


class Agreement(Rule):
    """The mean likeness of an answer to those of the earlier stages. `fit` gives it the recording's metric."""

    name = "agreement"
    needs = ("earlier",)

    def __init__(self, likeness: Likeness | None = None) -> None:
        self.likeness = (likeness or Likeness()).state()

    def score(self, outputs: Outputs) -> Floats:
        likeness = Likeness(**self.likeness)
        each = [agreement_between(likeness, outputs, earlier) for earlier in (outputs.context.earlier or {}).values()]
        return np.mean(each, axis=0) if each else np.zeros(len(outputs))


class SecondOpinion(Rule):
    """Its model never answers. It runs so that a later stage can compare answers with it."""

    name = "second-opinion"
    THRESHOLD = 1.0

    def __init__(self, logprobs: bool = False) -> None:
        self.needs = ["logprobs"] if logprobs else []

    def score(self, outputs: Outputs) -> Floats:
        return np.zeros(len(outputs))


def agreement_between(likeness: Likeness, outputs: Outputs, earlier: Outputs) -> Floats:
    """From 0 to 1. An empty or failed answer agrees with nothing."""
    return likeness.of(answers_of(outputs), answers_of(earlier))


def answers_of(outputs: Outputs) -> list[str]:
    """What a metric would score of each output, and nothing where it failed."""
    if outputs not in _ANSWERS:
        columns = (outputs.column(name).to_pylist() for name in ("text", "tool_calls", "error"))
        _ANSWERS[outputs] = [_answer(*fields) for fields in zip(*columns, strict=True)]
    return _ANSWERS[outputs]


def _answer(text: str | None, calls: str | None, error: str | None) -> str:
    if error is not None:
        return ""
    return (answer_of(Output(text, tool_calls=json.loads(calls))) if calls else text) or ""

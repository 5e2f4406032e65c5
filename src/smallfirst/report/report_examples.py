"""The examples in a report: those that get worse, and those that each rule defers first."""

import math
from dataclasses import dataclass

import numpy as np

from smallfirst.core.arrays import Ints
from smallfirst.core.example import Example
from smallfirst.core.output import Output
from smallfirst.evaluation.comparison import Comparison
from smallfirst.evaluation.diagnostics import deferral_order
from smallfirst.fitting.fit_cascade import FitResult
from smallfirst.recording.reader import RecordingReader
from smallfirst.recording.replay import Replay
from smallfirst.rules.rule import voted
from smallfirst.task.answer_types import stored_answer

SHOWN_WORSE = 6
SHOWN = 4
MAX_CHARACTERS = 600
MAX_TOKENS = 200


@dataclass(frozen=True)
class Deferred:
    id: str
    input: str
    references: str
    tokens: list[tuple[str, float | None]]  # with their probabilities
    small_quality: float
    large_text: str
    large_quality: float


@dataclass(frozen=True)
class Worse:
    input: str
    references: str
    model: str
    text: str
    large_text: str


def worse_answers(fit: FitResult) -> list[Worse]:
    """In the order of the inputs' hashes, which is as good as random. Each input comes once."""
    tested = fit.tested
    worse = np.flatnonzero(fit.outcome.quality < tested.quality[-1])
    rows = worse[np.unique(tested.ties[worse], return_index=True)[1][:SHOWN_WORSE]]
    names = [model.name for model in tested.models]
    shown = []
    for row, example in zip(rows.tolist(), _examples(tested, rows), strict=True):
        stage = fit.cascade.fitted.stages[fit.outcome.decisions.stage[row]]
        ours, theirs = (tested.outputs[model].take(np.array([row])) for model in (names.index(stage.model), -1))
        text, large_text = (stored_answer(*side.values("text"), *side.values("tool_calls")) for side in (ours, theirs))
        majority = voted(stage.rule, ours).get(0) if stage.rule else None
        references = _short(" | ".join(example.references))
        shown.append(Worse(_input(tested, example), references, stage.model, majority or text or "", large_text or ""))
    return shown


def deferred_first(comparison: Comparison, rules: list[str]) -> dict[str, list[Deferred]]:
    replay = comparison.replay
    by_rule = {}
    for rule in rules:
        order = deferral_order(comparison, rule)
        # An output without a signal says nothing about the rule.
        rows = order[comparison.rankings[rule].runs[0][order] > -np.inf][:SHOWN]
        by_rule[rule] = [
            Deferred(
                id=example.id,
                input=_input(replay, example),
                references=_short(" | ".join(example.references)),
                tokens=_tokens(small),
                small_quality=float(replay.quality[0, row]),
                large_text=_short(large.text or ""),
                large_quality=float(replay.quality[-1, row]),
            )
            for row, example, small, large in zip(
                rows, _examples(replay, rows), replay.outputs[0].take(rows), replay.outputs[-1].take(rows), strict=True
            )
        ]
    return by_rule


def _examples(replay: Replay, rows: Ints) -> list[Example]:
    assert replay.path
    return RecordingReader(replay.path).examples(replay.examples["id"].take(rows)) if len(rows) else []


def _input(replay: Replay, example: Example) -> str:
    """Without the shots and the system prompt, which all inputs share."""
    return _short(example.without_instructions().removeprefix(replay.manifest.template.with_shots("")))


def _short(text: str) -> str:
    return text if len(text) <= MAX_CHARACTERS else f"{text[: MAX_CHARACTERS // 2]} … {text[-MAX_CHARACTERS // 2 :]}"


def _tokens(output: Output) -> list[tuple[str, float | None]]:
    logprobs = output.logprobs or ()
    tokens = output.tokens or ([output.text or ""] if len(logprobs) == 1 else ())
    if not tokens or len(tokens) != len(logprobs):
        return [(_short(output.text or ""), None)]
    shaded: list[tuple[str, float | None]] = [(_short(t), math.exp(p)) for t, p in zip(tokens, logprobs, strict=True)]
    return shaded if len(shaded) <= MAX_TOKENS else [*shaded[:MAX_TOKENS], (" …", None)]

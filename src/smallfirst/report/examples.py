"""The examples that each rule defers first, with tokens shaded by uncertainty."""

import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from smallfirst.core.files import StrPath
from smallfirst.core.output import Output
from smallfirst.evaluation.comparison import Comparison
from smallfirst.evaluation.diagnostics import deferral_order
from smallfirst.recording.parts import aligned, examples_of
from smallfirst.recording.recording import Reader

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


def deferred_first(comparison: Comparison, rules: list[str], recording: StrPath) -> dict[str, list[Deferred]]:
    replay, reader = comparison.replay, Reader(recording)
    stored = reader.table("examples")
    shots = reader.manifest.template.with_shots("")
    found = {}
    for rule in rules:
        order = deferral_order(comparison, rule)
        # An output without a signal says nothing about the rule.
        rows = order[comparison.rankings[rule].runs[0][order] > -np.inf][:SHOWN]
        examples = examples_of(aligned(stored, "id", pa.chunked_array(replay.examples["id"].take(rows))))
        found[rule] = [
            Deferred(
                id=example.id,
                input=_short(example.as_text().removeprefix(shots)),
                references=_short(" | ".join(example.references)),
                tokens=_tokens(small),
                small_quality=float(replay.quality[0, row]),
                large_text=_short(large.text or ""),
                large_quality=float(replay.quality[-1, row]),
            )
            for row, example, small, large in zip(
                rows, examples, replay.outputs[0].take(rows), replay.outputs[-1].take(rows), strict=True
            )
        ]
    return found


def _short(text: str) -> str:
    return text if len(text) <= MAX_CHARACTERS else f"{text[: MAX_CHARACTERS // 2]} … {text[-MAX_CHARACTERS // 2 :]}"


def _tokens(output: Output) -> list[tuple[str, float | None]]:
    logprobs = output.logprobs or ()
    tokens = output.tokens or ([output.text or ""] if len(logprobs) == 1 else ())
    if not tokens or len(tokens) != len(logprobs):
        return [(_short(output.text or ""), None)]
    shaded: list[tuple[str, float | None]] = [(_short(t), math.exp(p)) for t, p in zip(tokens, logprobs, strict=True)]
    return shaded if len(shaded) <= MAX_TOKENS else [*shaded[:MAX_TOKENS], (" …", None)]

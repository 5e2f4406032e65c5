"""What a proxy can predict, and where each target's values come from."""

import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from smallfirst.core.arrays import Floats
from smallfirst.core.errors import SmallfirstError, unknown
from smallfirst.core.output_table import Outputs
from smallfirst.recording.parquet_parts import aligned
from smallfirst.recording.reader import RecordingReader
from smallfirst.recording.replay import Replay


@dataclass(frozen=True)
class TargetKind:
    good: int  # 1 where a higher value means that the model does well, and -1 where a lower one does
    loss: str
    low: float
    high: float


# Whisper gets many clips wholly right, and ranks cannot order those, so the paper takes Pearson for speech.
TARGETS = {
    "confidence": TargetKind(1, "spearman", -math.inf, 0),
    "entropy": TargetKind(-1, "spearman", 0, math.inf),
    "mutual-information": TargetKind(-1, "spearman", 0, math.inf),
    "quality": TargetKind(1, "spearman", 0, 1),
    "wer": TargetKind(-1, "pearson", 0, math.inf),
    "errors": TargetKind(-1, "pearson", 0, math.inf),
    "gain": TargetKind(-1, "spearman", -1, 1),
    "novelty": TargetKind(-1, "", 0, math.inf),
}
NOVELTY = "novelty"  # is measured on the inputs, and imitates nothing
UNCERTAINTIES = ("confidence", "entropy", "mutual-information")
_CURES = {
    "confidence": "log-probs",
    "entropy": "entropies: record with --teacher-force, or with transformers:MODEL",
    "mutual-information": "an ensemble: record with --ensemble MODEL",
    "wer": "the metric wer: record with --metric wer",
    "errors": "the metric wer: record with --metric wer",
    "gain": "two models: give -m SMALL -m LARGE",
}

Values = dict[str, Floats]  # by target; NaN where unknown


def kind(name: str) -> TargetKind:
    if name not in TARGETS:
        raise unknown("target", name, TARGETS)
    return TARGETS[name]


def decoded(outputs: Outputs) -> Values:
    """The mean log-prob and entropy of the outputs themselves."""
    means = {}
    for name, column in (("confidence", "logprobs"), ("entropy", "entropies")):
        known = outputs.has(column)
        means[name] = np.full(len(outputs), np.nan)
        if known.any():
            means[name][known] = outputs.take(known).ragged(column).mean()
    return means


def scored(metric: str | None, quality: Floats, value: Floats, weight: Floats) -> Values:
    speech = {"wer": value, "errors": value * weight} if (metric or "").partition(":")[0] == "wer" else {}
    return {"quality": quality, **speech}


def forced(table: pa.Table) -> Values:
    return {name: table[name.replace("-", "_")].to_numpy() for name in UNCERTAINTIES}


def recorded(reader: RecordingReader, replay: Replay) -> Values:
    """Every target that the recording has for the replay's first model."""
    model = replay.models[0]
    values = decoded(replay.outputs[0])
    if model.forcing:
        along = forced(aligned(reader.table(model.uncertainty), "case", replay.examples["case"]))
        # Along its own output, the engine's log-probs are the ones to imitate.
        values = along | ({"confidence": values["confidence"]} if model.forcing.along == "output" else {})
    values |= scored(replay.manifest.scoring.metric, replay.quality[0], replay.value[0], replay.weight)
    if len(replay.models) > 1:
        values["gain"] = replay.quality[-1] - replay.quality[0]
    return {name: column for name, column in values.items() if not np.isnan(column).all()}


def hints(replay: Replay, wanted: Values) -> list[Floats]:
    """How sure the model was of its own outputs. That is less noisy than a score against one reference."""
    return [
        column
        for column in decoded(replay.outputs[0]).values()
        if not np.isnan(column).all() and not any(np.array_equal(column, other, True) for other in wanted.values())
    ]


def require(values: Values, name: str, where: object) -> Floats:
    if name not in values:
        raise SmallfirstError(f"The target {name} is not in {where}. It needs {_CURES[name]}.")
    return values[name]

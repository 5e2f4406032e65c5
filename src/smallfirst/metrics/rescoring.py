"""Giving qualities to answers that no recorded model gave: a student's, or a majority's."""

from collections.abc import Sequence

import numpy as np

from smallfirst.core.arrays import Floats
from smallfirst.core.example import Example
from smallfirst.metrics.base import References
from smallfirst.metrics.registry import make_metric, runs_unasked
from smallfirst.metrics.structured import answer_of, measure
from smallfirst.recording.recording import Reader
from smallfirst.recording.replay import Replay


def targets(replay: Replay, examples: Sequence[Example]) -> tuple[list[References], list[bool]]:
    """What each row's quality is measured against, and whether a student may learn that."""
    agreement_with = replay.manifest.scoring.agreement_with
    if not agreement_with and any(example.references for example in examples):
        return [example.references for example in examples], [bool(example.references) for example in examples]
    names = [model.name for model in replay.models]
    if agreement_with in (None, *names):
        outputs = replay.outputs[names.index(agreement_with) if agreement_with else -1]
    else:
        assert replay.path
        assert agreement_with
        reader = Reader(replay.path)
        outputs = reader.outputs(reader.model(agreement_with), replay.examples)
    answers = [answer_of(output) for output in outputs]
    sound = (outputs.has("text") | outputs.has("tool_calls")) & ~outputs.unacceptable()
    return [() if answer is None else (answer,) for answer in answers], sound.tolist()


def scored(replay: Replay, examples: Sequence[Example], answers: Sequence[str]) -> tuple[Floats, Floats]:
    """Each answer's quality, and its value on the metric's own scale."""
    scoring = replay.manifest.scoring
    references, _ = targets(replay, examples)
    if not scoring.metric or not runs_unasked(scoring.metric):
        quality = _without_the_metric(replay, examples, answers, references)
        return quality, quality
    metric = make_metric(scoring.metric, scoring.labels)
    rows = [row for row, several in enumerate(references) if several]
    value = np.full(len(answers), metric.worst)
    value[rows] = measure(metric, None, [answers[row] for row in rows], [references[row] for row in rows])
    value = np.nan_to_num(value, nan=metric.worst)
    return metric.quality(value.tolist()), value


def _without_the_metric(
    replay: Replay, examples: Sequence[Example], answers: Sequence[str], references: Sequence[References]
) -> Floats:
    """Where the metric is unknown, a judge or a user's code, only what is certain gets credit.

    That is the recorded quality of the same answer, or else 1 for the reference itself.
    """
    compared_with_model = bool(replay.manifest.scoring.agreement_with)
    quality = np.array(
        [
            float((compared_with_model or bool(example.references)) and answer in several)
            for example, answer, several in zip(examples, answers, references, strict=True)
        ]
    )
    for outputs, recorded in zip(replay.outputs, replay.quality, strict=True):
        same = np.array([answer == answer_of(output) for answer, output in zip(answers, outputs, strict=True)])
        quality[same] = recorded[same]
    return quality

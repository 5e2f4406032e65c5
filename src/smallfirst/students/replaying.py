"""A student's outputs as one more model of a replay, with their quality and cost."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from smallfirst.core.arrays import Floats
from smallfirst.core.example import Example
from smallfirst.core.output import Output
from smallfirst.core.outputs import Outputs
from smallfirst.core.prices import Prices
from smallfirst.core.progress import progress
from smallfirst.core.scratch import chunks
from smallfirst.engines import asking
from smallfirst.engines.base import Needs, in_order
from smallfirst.metrics.base import References
from smallfirst.metrics.registry import make_metric, runs_unasked
from smallfirst.metrics.structured import answer_of, measure
from smallfirst.recording.manifest import Model
from smallfirst.recording.recording import Reader
from smallfirst.recording.replay import Replay
from smallfirst.students.answers import meaning
from smallfirst.students.engine import STUDENT, StudentEngine, StudentModel

CHUNK = 1024


def examples_in(replay: Replay) -> list[Example]:
    assert replay.path
    return Reader(replay.path).examples(replay.examples["id"])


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


def student_outputs(model: StudentModel, examples: Sequence[Example]) -> list[Output]:
    """By the engine that will serve, and timed as it will be."""
    engine = StudentEngine(model)
    in_order(engine.generate(examples[:4]))  # the first call pays for setting up
    outputs = []
    with progress("Asking the student", len(examples), quiet=True) as advance:
        for some in chunks(examples, CHUNK):
            outputs += in_order(asking.generate(engine, engine.signature, some, Needs()))
            advance(len(some))
    return outputs


def with_student(
    replay: Replay, examples: Sequence[Example], outputs: Sequence[Output], model: StudentModel, prices: Prices | None
) -> Replay:
    """The student comes first, as the cheapest."""
    columns = Outputs.of(outputs)
    quality, value = _scored(replay, examples, [answer_of(output) or "" for output in outputs])
    cost = columns.costs(replay.unit, prices) if replay.unit else np.full(len(replay), np.nan)
    return replace(
        replay,
        models=[Model(name=STUDENT, folder=STUDENT, signature=model.signature, prices=prices), *replay.models],
        outputs=[columns, *replay.outputs],
        quality=np.vstack([quality, replay.quality]),
        value=np.vstack([value, replay.value]),
        cost=np.vstack([cost, replay.cost]),
    )


def _scored(replay: Replay, examples: Sequence[Example], answers: Sequence[str]) -> tuple[Floats, Floats]:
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


def answers_repeat(replay: Replay) -> bool:
    """Whether a student would have something to learn from the last model's answers."""
    texts = replay.outputs[-1].take(np.arange(min(len(replay), 5000)))
    meanings = [meaning(answer) for output in texts if (answer := answer_of(output))]
    return len(meanings) >= 200 and len(set(meanings)) <= len(meanings) / 10

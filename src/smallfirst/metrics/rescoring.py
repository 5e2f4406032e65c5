"""Giving qualities to answers that have none that holds: a student's, a majority's, and those with outdated scores."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from smallfirst.core.arrays import Floats
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.example import Example
from smallfirst.core.files import StrPath
from smallfirst.core.prices import CostUnit
from smallfirst.metrics.metric import References
from smallfirst.metrics.metric_registry import CHEAP, default_metric, make_metric, metric_for_fields, runs_unasked
from smallfirst.metrics.structured import measure
from smallfirst.models.person import is_person
from smallfirst.recording.manifest import SCORING_VERSION
from smallfirst.recording.parquet_parts import examples_of
from smallfirst.recording.reader import RecordingReader
from smallfirst.recording.replay import Replay, load_replay
from smallfirst.task.answer_fields import JUDGE, FieldRules
from smallfirst.task.answer_types import SAME, AnswerType, answer_of

PICKED_FROM = 20_000  # references
TYPED_FROM = 200  # requests


def answer_type_of(reader: RecordingReader, references: Sequence[References]) -> AnswerType:
    first = next(reader.chunks("examples", rows=TYPED_FROM))
    return AnswerType.of([several[0] for several in references[:PICKED_FROM] if several], list(examples_of(first)))


def scored_replay(
    path: StrPath, names: Sequence[str] | None = None, unit: CostUnit | None = None, group: str | None = None
) -> Replay:
    """A replay by today's metrics. Outdated scores are made again in memory, where that runs no model."""
    replay = load_replay(path, names, unit, group)
    scoring = replay.manifest.scoring
    if scoring.metric == SAME and not scoring.answer_type:  # which an export does not hold
        sample = replay.take(np.arange(len(replay)) < PICKED_FROM)
        return _with_scoring(
            replay, answer_type=answer_type_of(RecordingReader(path), targets(sample, sample.whole_examples)[0])
        )
    if not scoring.is_outdated:
        return replay
    has_texts = all((made.has("text") | made.has("tool_calls") | made.has("error")).all() for made in replay.outputs)
    examples = replay.whole_examples
    if not has_texts or not (scoring.agreement_with or all(example.references for example in examples)):
        return replay  # its qualities were imported, and are the user's own
    if scoring.metric not in CHEAP:
        raise SmallfirstError(
            f"{path} was scored before {scoring.metric} was corrected. This scores it again, and pays for no "
            f"verdict twice: smallfirst record {path} --metric {scoring.metric}"
        )
    references, _ = targets(replay, examples)
    known = list(filter(None, references))
    metric = default_metric(known[:PICKED_FROM], scoring.agreement_with)[0] if scoring.picked else scoring.metric
    labels = (scoring.labels or tuple(sorted({one for several in known for one in several}))) * (metric == "choice")
    answer_type = answer_type_of(RecordingReader(path), known) if metric == SAME else None
    return _scored_again(
        _with_scoring(replay, metric=metric, labels=labels, answer_type=answer_type, version=SCORING_VERSION)
    )


def _scored_again(replay: Replay) -> Replay:
    examples = replay.whole_examples
    quality, value = replay.quality.copy(), replay.value.copy()
    for index, (model, outputs) in enumerate(zip(replay.models, replay.outputs, strict=True)):
        if not is_person(model.signature):
            quality[index], value[index] = scored(replay, examples, [answer_of(output) or "" for output in outputs])
            quality[index, outputs.has("error")] = 0
    return replace(replay, quality=quality, value=value)


def with_field_rules(replay: Replay, rules: FieldRules) -> Replay:
    """Scored again in memory, unless the recording has these rules already."""
    scoring = replay.manifest.scoring
    if rules.items() <= (scoring.answer_type.fields if scoring.answer_type else {}).items():
        return replay
    if JUDGE in rules.values() or not runs_unasked(scoring.metric or ""):
        flags = " ".join(f"--field {name}={rule}" for name, rule in rules.items())
        raise SmallfirstError(
            f"Record the judge's verdicts first: smallfirst record {replay.path} {flags} --metric judge:MODEL"
        )
    assert replay.path
    known = list(filter(None, targets(replay, replay.whole_examples)[0]))
    answer_type = scoring.answer_type or answer_type_of(RecordingReader(replay.path), known)
    answer_type = answer_type.with_fields(rules, [several[0] for several in known[:PICKED_FROM]])
    agreement_with = scoring.agreement_with
    if not agreement_with and not any(example.references for example in replay.whole_examples):
        agreement_with = replay.models[-1].name
    metric = metric_for_fields(None if scoring.picked else scoring.metric, rules)
    return _scored_again(_with_scoring(replay, metric=metric, answer_type=answer_type, agreement_with=agreement_with))


def _with_scoring(replay: Replay, **changes: object) -> Replay:
    scoring = replay.manifest.scoring.model_copy(update=changes)
    return replace(replay, manifest=replay.manifest.model_copy(update={"scoring": scoring}))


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
        reader = RecordingReader(replay.path)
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
    metric = make_metric(scoring.metric, scoring.labels, answer_type=scoring.answer_type)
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
    answer_type = replay.manifest.scoring.answer_type or AnswerType(kind="text")
    quality = np.array(
        [
            float(
                (compared_with_model or bool(example.references))
                and any(answer_type.same(answer, one) for one in several)
            )
            for example, answer, several in zip(examples, answers, references, strict=True)
        ]
    )
    for outputs, recorded in zip(replay.outputs, replay.quality, strict=True):
        same = np.array([answer == answer_of(output) for answer, output in zip(answers, outputs, strict=True)])
        quality[same] = recorded[same]
    return quality

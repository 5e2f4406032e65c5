"""A fit's figures for each label: warning of what the mean hides, and keeping customers' own answers out."""

from collections.abc import Collection

import numpy as np

from smallfirst.cascade.measurement import Measurement
from smallfirst.cascade.target import Target
from smallfirst.core.formatting import count
from smallfirst.core.progress import log
from smallfirst.metrics.rescoring import targets
from smallfirst.recording.replay import Replay
from smallfirst.task.personal_answers import personal_answers
from smallfirst.task.task import Task

MUCH_RECALL = 0.15
FEW_ROWS = 5  # that a label must lose, or it may be chance
MAX_ROWS = 10_000


def warn_of_labels(expected: Measurement, target: Target) -> None:
    labels = expected.labels or {}
    guarded = {floor.label for floor in target.floors}
    losing = [
        name
        for name, figures in labels.items()
        if figures.lost >= MUCH_RECALL and figures.lost * figures.rows >= FEW_ROWS and name not in guarded
    ]
    if losing:
        name = max(losing, key=lambda name: labels[name].lost)
        others = f", and that of {count(len(losing) - 1, 'other label')} falls much too" if len(losing) > 1 else ""
        log.warning(
            f"The recall of {name!r} falls from {labels[name].large_recall:.2f} to {labels[name].recall:.2f}{others}. "
            f"If that matters, promise it: --min-recall '{name}={0.9 * labels[name].large_recall:.2f}'."
        )
    if len(labels) > 1 and target.confidence and not target.floors:
        commonest = max(labels, key=lambda name: labels[name].rows)
        share = labels[commonest].rows / expected.rows
        if share >= target.factor * expected.large_quality - target.allowance:
            log.warning(
                f"Always answering {commonest!r} would keep this promise too, since {share:.0%} of the rows have that "
                "label. Add --min-recall for the labels that you want found."
            )


def without_personal_labels(
    expected: Measurement, tested: Replay, task: Task, target: Target, known: Collection[str]
) -> Measurement:
    """`known` are the keys of those that were found on other rows. A label that the user named stays."""
    if not expected.labels or task.prompt.variants is None:
        return expected
    sample = tested.take(np.arange(len(tested)) < MAX_ROWS)
    examples = sample.whole_examples
    rows = [
        (match, several[0], draw)
        for example, several, draw in zip(examples, targets(sample, examples)[0], sample.clusters.tolist(), strict=True)
        if several and (match := task.prompt.match(example))
    ]
    matches, answers, draws = zip(*rows, strict=True) if rows else ((), (), ())
    key = task.answer_type.key
    shown = set(map(key, answers)) - personal_answers(matches, answers, draws, task.answer_type) - set(known)
    shown |= {key(floor.label) for floor in target.floors}
    labels = {name: figures for name, figures in expected.labels.items() if key(name) in shown}
    return expected.model_copy(update={"labels": labels or None})

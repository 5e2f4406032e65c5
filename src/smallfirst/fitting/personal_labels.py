"""A cascade is saved with each label's figures, and so must not take someone's own answer for a label."""

from collections.abc import Collection

import numpy as np

from smallfirst.cascade.summary import Measured
from smallfirst.cascade.target import Target
from smallfirst.metrics.rescoring import targets
from smallfirst.recording.replay import Replay
from smallfirst.task.personal import personal_answers
from smallfirst.task.task import Task

MAX_ROWS = 10_000


def without_personal_labels(
    expected: Measured, tested: Replay, task: Task, target: Target, known: Collection[str]
) -> Measured:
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

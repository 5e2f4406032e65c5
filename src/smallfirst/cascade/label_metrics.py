"""Recall and precision for each label."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from smallfirst.cascade.replay_runner import Outcome
from smallfirst.cascade.stage import Stage
from smallfirst.core.arrays import Ints
from smallfirst.core.files import Stored
from smallfirst.core.formatting import count, shown, table
from smallfirst.metrics.label_answers import Labelled
from smallfirst.recording.replay import Replay
from smallfirst.rules.rule import voted

SHOWN = 10


class LabelFigures(Stored):
    """`rows` have this label. Precision is None where it was never given."""

    rows: int
    recall: float
    precision: float | None
    large_recall: float
    large_precision: float | None

    @property
    def lost(self) -> float:
        return self.large_recall - self.recall


def given_labels(labels: Labelled, stages: Sequence[Stage], outcome: Outcome, replay: Replay) -> Ints:
    """The label that the cascade gives each row."""
    index = {model.name: place for place, model in enumerate(replay.models)}
    decisions = outcome.decisions
    answered_by = np.array([index[model] for model in decisions.models])[decisions.stage]
    given: Ints = labels.answers[answered_by, np.arange(len(replay))]
    for place, stage in enumerate(stages):
        for row, text in voted(stage.rule, replay.outputs[index[stage.model]]).items() if stage.rule else ():
            given[row] = labels.place(text) if decisions.stage[row] == place else given[row]
    return given


def by_label(labels: Labelled, given: Ints) -> dict[str, LabelFigures]:
    size = len(labels.names)
    rows = np.bincount(labels.truth, minlength=size)

    def figures(answers: Ints) -> tuple[list[float], list[float | None]]:
        hits = np.bincount(labels.truth[answers == labels.truth], minlength=size)
        times = np.bincount(answers[answers >= 0], minlength=size).tolist()
        return (hits / rows).tolist(), [hit / n if n else None for hit, n in zip(hits.tolist(), times, strict=True)]

    columns = zip(rows.tolist(), *figures(given), *figures(labels.answers[-1]), strict=True)
    named = (dict(zip(LabelFigures.model_fields, row, strict=True)) for row in columns)
    return dict(zip(labels.names, map(LabelFigures.model_validate, named), strict=True))


def label_table(labels: Mapping[str, LabelFigures], first: Collection[str] = ()) -> tuple[list[str], list[list[str]]]:
    """Those in `first`, and then those that lose most."""
    order = sorted(
        labels, key=lambda name: (name not in first, -round(labels[name].lost * labels[name].rows ** 0.5, 6))
    )
    rows = [
        [" ".join(name.split())[:40], f"{figures.rows:,}"]
        + [shown(getattr(figures, key)) for key in ("recall", "large_recall", "precision", "large_precision")]
        for name, figures in ((name, labels[name]) for name in order[: max(SHOWN, len(first))])
    ]
    return ["label", "rows", "recall", "last model's", "precision", "last model's"], rows


def label_text(labels: Mapping[str, LabelFigures], first: Collection[str] = ()) -> str:
    header, rows = label_table(labels, first)
    others = len(labels) - len(rows)
    return table(header, rows) + (f"\n--json has {count(others, 'more label')}, which lose less." if others else "")

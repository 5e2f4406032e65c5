"""A cascade replayed on a recording."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from smallfirst.cascade.answer_cache import with_repeats
from smallfirst.cascade.cascade import Cascade
from smallfirst.cascade.decision import Bypass
from smallfirst.cascade.field_metrics import FieldFigures
from smallfirst.cascade.label_metrics import LabelFigures
from smallfirst.cascade.measurement import Measurement
from smallfirst.cascade.replay_runner import Outcome, ReplayRunner
from smallfirst.cascade.task_coverage import covered_rows
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.files import StrPath
from smallfirst.core.progress import log
from smallfirst.core.tabular import Tables, Tabular
from smallfirst.metrics.rescoring import scored_replay, with_field_rules
from smallfirst.recording.reader import RecordingReader
from smallfirst.recording.replay import Replay
from smallfirst.students.student_replay import student_outputs, with_student


@dataclass(frozen=True, repr=False)
class Check(Tabular):
    """Means for each example. "large" is the last model that the cascade was fitted on, alone."""

    quality: float
    cost: float | None
    deferral_rate: float
    large_quality: float
    large_cost: float | None
    deferred: list[str]  # ids
    answer_type: str
    _measured: Measurement

    @property
    def labels(self) -> dict[str, LabelFigures]:
        """Each one's `rows`, `recall`, `precision`, `large_recall` and `large_precision`. Open text has none."""
        return self._measured.labels or {}

    @property
    def fields(self) -> dict[str, FieldFigures]:
        """For structured answers, each one's `rows`, `agreement` and `examples`."""
        return self._measured.fields or {}

    def to_dict(self) -> dict[str, Any]:
        """What `smallfirst check --json` prints."""
        return self._measured.model_dump(mode="json") | {"answer_type": self.answer_type}

    def _tables(self) -> Tables:
        return self._measured.tables()

    def __repr__(self) -> str:
        return str(self._measured)


def replayed(cascade: Cascade, path: StrPath, split: str | None) -> tuple[Replay, Outcome]:
    stages, fitted = cascade.fitted.stages, cascade.expected
    names = [
        *(stage.model for stage in stages if stage.model != fitted.large_model and not stage.student),
        fitted.large_model,
    ]
    replay = scored_replay(path, names, fitted.cost_unit)
    replay = _rows(with_repeats(replay, cascade.fitted.task) if cascade.fitted.policy.caches else replay, split, path)
    replay = with_field_rules(replay, fitted.field_rules)
    _require_same_settings(cascade, replay)
    if np.isin(cascade.fitted.rows, replay.ties).any():
        log.warning("Some of these rows are ones that the cascade was fitted on, so this is no independent check.")
    for router in (stage.skip.router for stage in stages if stage.skip):
        if router.learned(replay).any():
            log.warning("Some of these rows are ones that the proxy learned from, so this is no independent check.")
        replay = router.on(RecordingReader(path), replay, cascade.loader.hardware)
    for stage in stages:
        if stage.student:
            examples = replay.whole_examples
            outputs = student_outputs(stage.student, examples)
            replay = with_student(replay, examples, outputs, stage.student, stage.prices)
    alone = stages[0].model == fitted.large_model
    unfit = ~covered_rows(replay, cascade.fitted.task, stages[0].signature) & (not alone)
    return replay, ReplayRunner(cascade.fitted.policy.applied(replay)).outcome(
        stages, Bypass(unfit, fitted.large_model)
    )


def check_cascade(cascade: Cascade, path: StrPath, split: str | None) -> Check:
    replay, outcome = replayed(cascade, path, split)
    measured = Measurement.of(
        cascade.fitted.stages, outcome, replay, bool(cascade.fitted.summary.target.floors), cascade.fitted.policy.caches
    )
    means = measured.model_dump(include={"quality", "cost", "deferral_rate", "large_quality", "large_cost"})
    deferred = replay.examples["id"].filter(outcome.decisions.stage > 0).to_pylist()
    return Check(**means, deferred=deferred, answer_type=cascade.fitted.task.answer_type.kind, _measured=measured)


def _rows(replay: Replay, split: str | None, path: StrPath) -> Replay:
    name = (split or ("test" if replay.in_split("test").any() else "all")).casefold()
    if name == "all":
        return replay
    if not replay.in_split(name).any():
        known = sorted(replay.examples["split"].drop_null().unique().to_pylist())
        raise SmallfirstError(
            f"No row of {path} has the split {split!r}. Choose --split from: {', '.join([*known, 'all'])}."
        )
    if split is None:
        log.info("Checking the test rows. For every row, give --split all.")
    return replay.take(replay.in_split(name))


def _require_same_settings(cascade: Cascade, replay: Replay) -> None:
    fitted = {cascade.expected.large_model: cascade.fitted.summary.large_signature}
    fitted |= {stage.model: stage.signature for stage in cascade.fitted.stages}
    for model in replay.models:
        signature = fitted[model.name]
        if signature and model.signature and (changes := signature.differences(model.signature)):
            raise SmallfirstError(
                f"The signature of {model.name} differs from the one that the cascade was fitted under: "
                f"{'; '.join(changes)}. Record with the cascade's settings, or fit again."
            )
    if (
        not replay.manifest.imported_from
        and cascade.fitted.stages[0].signature
        and replay.manifest.template != cascade.fitted.template
    ):
        log.warning("The recording's template is not the cascade's, so `run` would see other prompts than these.")

"""The cheapest cascade for one task, for `plan` and for `--auto`: first what is free, and then cheaper models."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from smallfirst.cascade.answer_cache import with_repeats
from smallfirst.cascade.fitted_cascade import FittedCascade
from smallfirst.cascade.target import Target
from smallfirst.core.arrays import Mask
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.model_signature import Decoding, Signature
from smallfirst.core.output import Output
from smallfirst.core.progress import silenced
from smallfirst.core.spending import Spending
from smallfirst.fitting.fit_cascade import FitOptions, FitResult, fit_cascade
from smallfirst.fitting.recording_task import learn_task
from smallfirst.jobs.plan.model_trials import ModelTrials, Screened, with_share_of_risk
from smallfirst.jobs.plan.trial_recording import SCREENING_DRAWS, TrialRecording
from smallfirst.jobs.record.record_options import RecordOptions
from smallfirst.metrics.rescoring import with_field_rules
from smallfirst.models import engine_registry
from smallfirst.models.engine import Hardware
from smallfirst.models.hosted_models import cheaper_models, prices_of, spec_of
from smallfirst.models.model_config import Config, ModelSpec
from smallfirst.recording.replay import Replay
from smallfirst.recording.writer import writing
from smallfirst.students.reader_choice import ReaderChooser
from smallfirst.students.student_engine import STUDENT
from smallfirst.task.answer_fields import JUDGE, FieldRules

WORTH_A_TRIAL = 0.15  # of the task's cost, that is left
LEAST_GAIN = 0.02
CHARACTERS_PER_TOKEN = 4
REASONING = 3  # times the tokens of its text, from which a model is taken to reason
LOW_EFFORTS = ("none", "minimal", "low")


@dataclass(frozen=True)
class TrialMeans:
    """What may be asked: the `named` models, and with a limit on `spending`, others at the last model's server."""

    last: Signature | None
    named: Sequence[str] = ()
    config: Config = field(default_factory=dict)
    spending: Spending = field(default_factory=Spending)
    hardware: Hardware = field(default_factory=Hardware)
    metric: str | None = None
    fields: FieldRules = field(default_factory=dict)

    @property
    def explores(self) -> bool:
        return self.spending.limit is not None and bool(self.last and self.last.server)

    def has_candidates(self, rows: Replay) -> bool:
        """Without any, no risk need be set aside for their trial."""
        return bool(self.named or (self.explores and self.last and _found(rows, self.last, self)))


class TaskSearch:
    """`rows` have the last model's answers. Afterwards `hindrance` says why nothing free was found."""

    def __init__(self, rows: Replay, options: FitOptions, may_try: bool) -> None:
        self.rows = rows
        self.result: FitResult | None = None
        self.covered = 1.0  # the share of the rows that fit the result's task
        self.hindrance: SmallfirstError | None = None
        self.screened: Sequence[Screened] = ()
        self.stopped = False  # by the budget
        student = options.student and replace(options.student, chooser=ReaderChooser(options.student.encoder))
        self._options = replace(options, student=student)
        self.may_try = may_try
        self._share = 0.5 if may_try else 1.0

    @property
    def relative_cost(self) -> float:
        saving = 1 - (self.result.cascade.expected.relative_cost or 1.0) if self.result else 0.0
        return 1 - self.covered * saving

    def fitted(self, target: Target) -> FittedCascade | None:
        """It states this target, which covers all that was tried. None where nothing saves."""
        if not self.result or self.result.cascade.verdict not in ("cascade", "single-model"):
            return None
        fitted = self.result.cascade.fitted
        return replace(fitted, summary=fitted.summary.model_copy(update={"target": target, "alternatives": ()}))

    def without_calls(self) -> None:
        options = replace(self._options, target=with_share_of_risk(self._options.target, self._share))
        try:
            with silenced():
                self.result = fit_cascade(self.rows, options)
            self.covered = self.result.cascade.fitted.summary.rows / len(self.rows)
        except SmallfirstError as error:
            self.hindrance = error

    @property
    def is_worth_trials(self) -> bool:
        return self.relative_cost > WORTH_A_TRIAL and int(self.rows.clusters.max()) >= 2 * SCREENING_DRAWS

    def _field_rules(self, given: FieldRules) -> FieldRules:
        """Those that apply to its rows, and those for a judge, which only a trial can ask."""
        answer_type = self.rows.manifest.scoring.answer_type
        judged = {name: rule for name, rule in given.items() if rule == JUDGE}
        return {**(answer_type.fields if answer_type else {}), **judged}

    def with_cheaper_models(self, means: TrialMeans, folder: Path, draws: Mask, budget: float = math.inf) -> None:
        """`draws` marks the rows that may test."""
        with silenced():
            task, rows, _ = learn_task(self.rows.of_models([len(self.rows.models) - 1]).take(draws))
        covered = len(rows) / int(draws.sum())
        rows = with_repeats(rows, task) if self._options.cache else rows
        config = dict(means.config)
        candidates: list[Sequence[str]] = [[name] for name in means.named]
        metric = means.metric
        if means.explores and means.last:
            for ways in _found(rows, means.last, means):
                config |= ways
                candidates.append(list(ways))
            if not metric and task.answer_type.kind == "text" and not rows.outputs[-1].has("tool_calls").any():
                name = rows.models[-1].name
                config[name] = spec_of(means.last, rows.models[-1].prices or prices_of(means.last, config))
                metric = f"judge:{name}"
        if not candidates:
            return
        is_tested = bool(self.result and len(self.result.tested.models) > 1)
        has_student = bool(self.result and self.result.tested.models[0].name == STUDENT)
        options = replace(
            self._options,
            target=with_share_of_risk(self._options.target, self._share if is_tested else 1.0),
            student=self._options.student if has_student else None,
        )
        job = RecordOptions(
            config,
            Decoding(),
            None,
            False,
            means.hardware,
            spending=means.spending,
            fields=self._field_rules(means.fields),
        )
        with writing(folder) as writer:
            is_judged = bool(metric and metric.startswith("judge:"))
            trials = ModelTrials(TrialRecording(writer, rows, job, metric), options, is_judged, budget)
            found = trials.best(candidates)
        self.screened, self.stopped = trials.screened, trials.stopped
        cost = 1 - covered * (1 - (found.cascade.expected.relative_cost or 1.0)) if found else 1.0
        if cost < self.relative_cost - LEAST_GAIN:
            self.result, self.covered = found, covered


def with_rules_that_apply(rows: Replay, rules: FieldRules) -> Replay:
    """A rule that is given for all tasks names a field of only some."""
    for name, rule in rules.items():
        with suppress(SmallfirstError):
            rows = with_field_rules(rows, {name: rule})
    return rows


def _found(rows: Replay, last: Signature, means: TrialMeans) -> list[dict[str, ModelSpec]]:
    outputs = rows.outputs[-1]
    written = np.mean(
        [
            len(text or calls or "")
            for text, calls in zip(outputs.values("text"), outputs.values("tool_calls"), strict=True)
        ]
    )
    guessed = (
        np.mean([len(str(one.stored_input())) for one in rows.take(np.arange(len(rows)) < 50).whole_examples]),
        written,
    )
    counted = [outputs.numbers(name) for name in ("input_tokens", "output_tokens")]
    read, wrote = (
        round(float(size / CHARACTERS_PER_TOKEN if np.isnan(own).all() else np.nanmean(own)))
        for own, size in zip(counted, guessed, strict=True)
    )
    efforts = {(kind or {}).get("reasoning_effort") for kind in rows.settings[0]}
    reasons = wrote > REASONING * (written / CHARACTERS_PER_TOKEN + 20) and efforts.isdisjoint(LOW_EFFORTS)
    usual = Output(input_tokens=read, output_tokens=wrote, cost=float(rows.cost[-1].mean()))
    prices = rows.models[-1].prices or prices_of(last, means.config)
    named = {engine_registry.find_spec(name, means.config).model for name in means.named}
    found = cheaper_models(last, prices, usual, bool(reasons), means.config)
    return [ways for ways in found if next(iter(ways)) not in named]

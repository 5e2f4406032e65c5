"""From a recording and a target to a cascade."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from smallfirst.cascade.answer_cache import MIN_SAVING, repeats_of, with_repeats
from smallfirst.cascade.cascade import Cascade
from smallfirst.cascade.field_metrics import FieldComparison
from smallfirst.cascade.fit_summary import Alternative, FitSummary, Forecast, Inheritance, Review, Verdict
from smallfirst.cascade.fitted_cascade import FittedCascade
from smallfirst.cascade.measurement import Measurement
from smallfirst.cascade.output_policy import Policy
from smallfirst.cascade.prompt_cache import prompt_cache_discount
from smallfirst.cascade.replay_runner import Outcome, ReplayRunner, seen_by
from smallfirst.cascade.stage import Stage
from smallfirst.cascade.target import DEFAULT_KEEP, Target
from smallfirst.core.arrays import Floats, Mask
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.progress import log
from smallfirst.fitting import forecast
from smallfirst.fitting.baseline_checks import hint_at_order, repeatability, require_real_baseline
from smallfirst.fitting.candidate_chains import Chain
from smallfirst.fitting.earlier_rows import unconfirmed
from smallfirst.fitting.label_reporting import warn_of_labels, without_personal_labels
from smallfirst.fitting.label_targets import last_model_misses, named_floors
from smallfirst.fitting.promise_margins import Margins
from smallfirst.fitting.recording_task import learn_task
from smallfirst.fitting.review import require_reviewable, reviewed_chain
from smallfirst.fitting.search_and_certify import Candidates, FitProcedure
from smallfirst.fitting.split import fitting_rows, why_proxy_is_untestable
from smallfirst.fitting.student_stage import StudentFit, StudentOptions, teach
from smallfirst.recording.replay import Replay
from smallfirst.rules.agreement import SecondOpinion
from smallfirst.rules.auto import Auto
from smallfirst.rules.proxy_router import RouteOnly, Router
from smallfirst.rules.rule import Rule
from smallfirst.rules.rule_registry import lacking, make_rule
from smallfirst.rules.rule_training import MAX_LEARNING_ROWS
from smallfirst.stats.calibration import Calibration
from smallfirst.stats.folds import portion
from smallfirst.students.learnable_labels import NothingToLearn
from smallfirst.students.student_engine import STUDENT
from smallfirst.task.answer_types import SAME
from smallfirst.task.task import Task

OTHER_KEEPS = (0.9, 0.95, 0.98, 0.99)
REMEMBERED_ROWS = 256
REMEMBERED_SCORES = 4096
MIN_CALIBRATED_ROWS = 30
TRUNCATED_SHARE = 0.02
BLOCKED_COST = 0.5  # of the last model's, above which a field that blocks more saving is named


@dataclass(frozen=True)
class FitResult:
    """A cascade, with the rows that tested it and what it did on them."""

    cascade: Cascade
    tested: Replay
    outcome: Outcome


@dataclass(frozen=True)
class FitOptions:
    target: Target
    rule: Rule = field(default_factory=lambda: make_rule("auto"))
    seed: int = 0
    router: Router | None = None  # whose scores the replay holds
    student: StudentOptions | None = None
    review_file: Path | None = None
    always_defer: tuple[str, ...] = ()
    cache: bool = True
    passed: bool = False  # the first model alone has passed a test on these rows, so there is nothing to search


def fit_cascade(replay: Replay, options: FitOptions) -> FitResult:
    target, rule, seed, router = options.target, options.rule, options.seed, options.router
    student, review_file = options.student, options.review_file
    _require_fittable(replay, rule, router, student)
    require_real_baseline(replay, target)
    if review_file:
        require_reviewable(replay, target, review_file)
    target = named_floors(replay, target)
    task, replay, unfit = learn_task(replay)
    replay = (
        with_repeats(replay, task) if options.cache and not review_file and not repeats_of(replay).any() else replay
    )
    policy = Policy.for_traffic(replay, options.always_defer)
    rows, may_learn = fitting_rows(policy.applied(replay))
    hint_at_order(rows)
    if router and student and why_proxy_is_untestable(router, rows, target):
        log.warning(f"The proxy is left out. {why_proxy_is_untestable(router, rows, target)}")
        router = None
    taught = _taught(rows, may_learn, replace(options, router=router), task, policy) if student else None
    procedure = FitProcedure(
        taught.rows if taught else rows, may_learn, rule, router, seed, taught.cut if taught else None
    )
    if len(procedure.rows.models) == 1 or options.passed:
        return _one_model(procedure.rows, task, policy, target)
    _require_signals(procedure.rows, rule)
    review = None
    if review_file:
        chain, review = reviewed_chain(procedure, target, review_file)
    else:
        chain = procedure.best_chain(target)
    _say_what_was_not_used(procedure, chain, target)
    stages = chain.stages(procedure.rows)
    if taught:
        stages = [replace(stage, student=taught.model) if stage.model == STUDENT else stage for stage in stages]
    source = procedure.prepare(target).source
    inheritance = None
    if taught and student and student.learn_from and not student.same_prompt:
        is_used = taught.inherited and stages[0].student
        doubted = unconfirmed(taught.model, taught.rows) if is_used else ()
        policy = policy.model_copy(update={"always_defer": (*policy.always_defer, *doubted)})
        source = ReplayRunner(policy.applied(source.replay))
        offered = sum(map(len, student.learn_from))
        inheritance = Inheritance(offered=offered, used=taught.inherited, unconfirmed=len(doubted))
    outcome = source.outcome(stages)
    if len(stages) > 1 and rows.measures_agreement_with_last and prompt_cache_discount(source.replay):
        # It only defers more, so the promise stands.
        staying = policy.model_copy(update={"keeps_conversations": True})
        stayed = ReplayRunner(staying.applied(source.replay)).outcome(stages)
        if stayed.decisions.cost.sum() < outcome.decisions.cost.sum():
            policy, outcome = staying, stayed
    if _cache_pays(rows, source.replay, outcome, target):
        policy = policy.model_copy(update={"caches": True})
    summary = _summary(procedure, chain, target, outcome, review, policy.caches)
    expected = without_personal_labels(summary.expected, source.replay, task, target, taught.personal if taught else ())
    by_field = FieldComparison.of(source.replay)
    limits = {
        "blocking_fields": by_field.blocking() if by_field and (expected.relative_cost or 0) > BLOCKED_COST else None,
        "repeatability": repeatability(rows),
        "always_defer": options.always_defer,
        "learned_from": inheritance,
        "keeps_conversations": policy.keeps_conversations,
        "calls_tools": bool(rows.outputs[-1].has("tool_calls").any()) and task.draw != "request",
    }
    summary = summary.model_copy(update={"expected": expected, "unfit_rows": unfit, **limits})
    _hint_at_a_judge(summary, task)
    warn_of_labels(summary.expected, target)
    stages = [_calibrated(stage, outcome, index) for index, stage in enumerate(stages)]
    if taught:  # not all of its rows have an output out of fold
        summary = summary.model_copy(update={"rows": len(rows), "learning_rows": taught.learning_rows})
    remembered = np.unique(rows.ties)[:REMEMBERED_ROWS]
    scores = _first_scores(stages, outcome, seed)
    fitted = FittedCascade(tuple(stages), rows.manifest.template, summary, remembered, scores, policy, task)
    return FitResult(Cascade(fitted), source.replay, outcome)


def _one_model(rows: Replay, task: Task, policy: Policy, target: Target) -> FitResult:
    """The first model alone, or the last behind a cache. Nothing is learned here, so every row measures it."""
    caches = len(rows.models) == 1
    stages = Chain(0).stages(rows)
    outcome = ReplayRunner(rows).outcome(stages)
    last = rows.models[-1]
    summary = FitSummary(
        verdict="cascade" if caches else "single-model",
        target=target,
        expected=Measurement.of(stages, outcome, rows, caches=caches).model_copy(update={"labels": None}),
        rows=len(rows),
        learning_rows=0,
        large_signature=last.signature,
        large_prices=last.prices,
        left_out=rows.left_out,
    )
    _hint_at_a_judge(summary, task)
    policy = policy.model_copy(update={"caches": caches})
    remembered = np.unique(rows.ties)[:REMEMBERED_ROWS], _first_scores(stages, outcome, 0)
    fitted = FittedCascade(tuple(stages), rows.manifest.template, summary, *remembered, policy, task)
    return FitResult(Cascade(fitted), rows, outcome)


def _cache_pays(rows: Replay, tested: Replay, outcome: Outcome, target: Target) -> bool:
    """A limit on cost was met without it."""
    decisions = outcome.decisions
    by_last = np.array([model == rows.models[-1].name for model in decisions.models])[decisions.stage]
    spared = tested.cost[-1][repeats_of(tested) & by_last].sum()
    return bool(target.confidence and spared >= MIN_SAVING * tested.cost[-1].sum())


def _hint_at_a_judge(summary: FitSummary, task: Task) -> None:
    if (
        summary.expected.metric == SAME
        and task.answer_type.kind == "text"
        and summary.expected.stages[0].model == task.model
    ):
        log.info(
            "The answers are open text, and only an equal one counts as agreement. To give credit for other wording, "
            "name a measure: smallfirst record RECORDING --metric judge:MODEL, or --metric chrf."
        )


def _calibrated(stage: Stage, outcome: Outcome, index: int) -> Stage:
    """On the test rows that the stage answers."""
    kept = (outcome.decisions.stage == index) & ~np.isnan(outcome.decisions.score)
    if not stage.rule or kept.sum() < MIN_CALIBRATED_ROWS:
        return replace(stage, calibration=None)
    return replace(stage, calibration=Calibration.fit_ranks(outcome.decisions.score[kept], outcome.quality[kept]))


def _taught(rows: Replay, may_learn: Mask, options: FitOptions, task: Task, policy: Policy) -> StudentFit | None:
    assert options.student
    target = options.target
    allowance = 1 - target.factor + target.allowance if target.confidence else 1 - DEFAULT_KEEP
    # Against references, the last model's own errors are allowed too.
    allowance += 0 if rows.measures_agreement_with_last else (1 - float(rows.quality[-1].mean())) / 2
    try:
        return teach(rows, may_learn, options.student, task, policy, options.router, options.seed, allowance)
    except NothingToLearn as reason:
        if len(rows.models) == 1 and rows.cost[-1][repeats_of(rows)].sum() < MIN_SAVING * rows.cost[-1].sum():
            raise
        log.warning(f"The student is left out. {reason}")
        return None


def _summary(
    procedure: FitProcedure, chain: Chain, target: Target, outcome: Outcome, review: Review | None, caches: bool
) -> FitSummary:
    rows = procedure.rows
    prepared = procedure.prepare(target)
    learning = prepared.cut.learning
    tested = prepared.cut.tested
    stages = chain.stages(rows)
    answered_by = np.array(chain.models)[outcome.decisions.stage]
    spared = tested.cost[-1][answered_by != procedure.large.model]
    _warn_of_cut_offs(tested)
    of_the_mean = target.confidence and not target.floors and not review  # the only promise that can be forecast
    promised = of_the_mean and chain != procedure.large
    held_back_by = procedure.held_back_by.get(target)
    needed = _rows_needed(procedure, target) if of_the_mean and chain == procedure.large and not held_back_by else None
    verdict = _verdict(chain, procedure.large, needed)
    verdict = "cascade" if caches else verdict
    if chain == procedure.large and last_model_misses(rows.take(rows.random), target):
        verdict = "out-of-reach"
    return FitSummary(
        verdict="needs-review" if review and review.unfilled else verdict,
        review=review,
        target=target,
        expected=Measurement.of(stages, outcome, tested, bool(target.floors), caches),
        rows=len(rows),
        learning_rows=len(learning) if learning else 0,
        rows_needed=needed,
        large_signature=rows.models[-1].signature,
        large_prices=rows.models[-1].prices,
        spared_cost=float(spared.mean()) if len(spared) else None,
        labels=rows.manifest.scoring.labels,
        alternatives=_alternatives(procedure, target) if of_the_mean else (),
        repeated_share=float(np.isin(tested.ties, learning.ties).mean()) if learning else 0.0,
        tested_inputs=len(np.unique(tested.ties)),
        left_out=rows.left_out,
        more_rows=_more_rows(procedure, target, outcome)
        if promised and not procedure.taught and not held_back_by
        else None,
        held_back_by=held_back_by,
    )


def _more_rows(procedure: FitProcedure, target: Target, outcome: Outcome) -> Forecast | None:
    prepared = procedure.prepare(target)
    cost = float(outcome.decisions.cost.mean())
    line = procedure.line(target)
    return forecast.with_more_rows(line, prepared.source, target, prepared.cut.untested, len(procedure.rows), cost)


def _rows_needed(procedure: FitProcedure, target: Target) -> int | None:
    """Nothing is certified from here on, so every row may inform the estimate."""
    prepared = procedure.prepare(target)
    rows = procedure.rows
    tested_share = len(prepared.cut.tested) / int(rows.random.sum())
    if len(rows) > MAX_LEARNING_ROWS:
        rows = rows.take(portion(rows.clusters, MAX_LEARNING_ROWS / len(rows), procedure.seed))
    hopes = Candidates(rows, prepared.candidates.rule, prepared.candidates.router, procedure.seed)
    return forecast.rows_needed(hopes.trials, Margins(hopes.typical, target), tested_share, len(procedure.rows))


def _say_what_was_not_used(procedure: FitProcedure, chain: Chain, target: Target) -> None:
    router = procedure.router
    candidates = procedure.prepare(target).candidates
    if router and (reason := why_proxy_is_untestable(router, procedure.rows, target)):
        log.warning(f"The proxy is left out. {reason}")
    elif router and not any(stage.skip for stage in chain.stages(procedure.rows)):
        spared = int(router.learned(procedure.rows).sum())
        more = f" Without --proxy, some of the {spared:,} rows that it learned from could test too." if spared else ""
        log.info(f"The proxy is left out, since nothing cheaper was found with it.{more}")
    early = range(len(procedure.rows.models) - 1)
    if isinstance(procedure.rule, Auto) and not candidates.router and not any(map(candidates.gates.after, early)):
        log.warning(
            "There are no log-probs or answers to defer by, or too few rows to learn from: only single models are "
            "tried. A --proxy can route by the input alone."
        )


def _warn_of_cut_offs(tested: Replay) -> None:
    for model, outputs in zip(tested.models[:-1], tested.outputs, strict=False):
        share = np.mean(outputs.equals("finish_reason", "length") & outputs.unacceptable())
        if share > TRUNCATED_SHARE:
            log.warning(
                f"{share:.0%} of the answers of {model.name} are cut off by the limit on tokens, and so always defer. "
                "A higher --max-new-tokens might save more."
            )


def _first_scores(stages: list[Stage], outcome: Outcome, seed: int) -> Floats:
    """What a gateway measures drift against."""
    if len(stages) == 1:
        return np.zeros(0, dtype=np.float32)
    scores = np.random.default_rng(seed).permutation(outcome.decisions.first_score)[:REMEMBERED_SCORES]
    return np.sort(scores.astype(np.float32))


def _require_fittable(replay: Replay, rule: Rule, router: Router | None, student: StudentOptions | None) -> None:
    if isinstance(rule, RouteOnly) and not router:
        raise SmallfirstError("The rule proxy needs a proxy. Give one with --proxy.")
    if len(replay.models) < 2 and not student:
        raise SmallfirstError(
            "A cascade needs two models, and there is one. Record another with -m, or drop --student none."
        )
    if replay.unit is None:
        raise SmallfirstError(
            "fit needs the cost of every output, and some have neither a cost nor seconds. "
            "Import the file again with --cost MODEL=X for each model."
        )
    if not replay.cost[-1].any():
        raise SmallfirstError(f"{replay.models[-1].name} costs nothing, so there is nothing to save. Mend its cost.")


def _require_signals(replay: Replay, rule: Rule) -> None:
    if isinstance(rule, SecondOpinion):
        raise SmallfirstError("second-opinion is no rule to defer by. Choose --rule agreement or auto, which use it.")
    reasons = [lacking(rule, seen_by(rule, replay, model, -1, range(model))) for model in range(len(replay.models) - 1)]
    if all(reasons) and not isinstance(rule, Auto):
        raise SmallfirstError(f"The rule {rule.name} {reasons[0]}, and the recording has none. Choose another --rule.")


def _verdict(chain: Chain, large: Chain, rows_needed: int | None) -> Verdict:
    if chain == large:
        return "too-few-rows" if rows_needed else "does-not-pay"
    return "cascade" if chain.rest else "single-model"


def _alternatives(procedure: FitProcedure, target: Target) -> tuple[Alternative, ...]:
    """What `fit` finds for other targets, with the same seed."""
    alternatives = []
    for keep in OTHER_KEEPS:
        other = Target(kind="keep", value=keep, confidence=target.confidence)
        if other != target:
            source = procedure.prepare(other).source
            stages = procedure.best_chain(other).stages(source.replay)
            cost = source.outcome(stages).decisions.cost.mean() / source.replay.cost[-1].mean()
            alternatives.append(Alternative(keep=keep, relative_cost=cost, models=tuple(s.model for s in stages)))
    return tuple(alternatives)

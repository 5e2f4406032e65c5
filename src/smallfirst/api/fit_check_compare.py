"""`compare`, `fit` and `check`, which replay a recording and run no model."""

import math
import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from smallfirst.api.proxy import Proxy
from smallfirst.cascade.cascade import Cascade
from smallfirst.cascade.fit_summary import FitSummary, MonthlyCost
from smallfirst.cascade.target import Floors, Target, floors_of
from smallfirst.core.errors import SmallfirstError, require_positive, require_seed
from smallfirst.core.files import StrPath, require_own_folder
from smallfirst.core.progress import collected_warnings, log, silenced
from smallfirst.core.timestamps import When
from smallfirst.evaluation.check_cascade import Check, check_cascade
from smallfirst.evaluation.compare_rules import compare_rules, route
from smallfirst.evaluation.comparison import Comparison
from smallfirst.fitting import split as cut
from smallfirst.fitting.baseline_checks import require_given
from smallfirst.fitting.fit_cascade import FitOptions, fit_cascade
from smallfirst.fitting.student_stage import StudentOptions, has_something_to_teach
from smallfirst.metrics.rescoring import scored_replay, with_field_rules
from smallfirst.models.engine import Hardware
from smallfirst.recording.reader import Recording, RecordingReader
from smallfirst.recording.replay import Replay
from smallfirst.report.html_page import report_at
from smallfirst.rules.proxy_router import Router
from smallfirst.rules.rule_registry import make_rule
from smallfirst.stats.folds import portion
from smallfirst.task.answer_fields import GivenFieldRules, field_rules

DEFAULT_TARGET = Target.of(None, None, None, None, 0.9)


def compare(
    recording: StrPath,
    *,
    models: Sequence[str] | None = None,
    rules: Sequence[str] | None = None,
    runs: int = 5,
    recipe: str = "fast",
    proxy: Proxy | StrPath | None = None,
    report: StrPath | None = None,
    seed: int = 0,
    group: str | None = None,
) -> Comparison:
    """Judge deferral rules between two models of a recording.

    Print the result for the table. It has `models[NAME]`, `left_out`, and `rules[NAME]` with `apgr` and `curve`.

    Args:
        recording: A folder from `record` or `import_`.
        models: The small model and the large one. By default the recording's first and last.
        rules: Their names. By default, all that the recording has the signals for.
        runs: How often each learned rule is trained.
        recipe: How post-hoc rules train: "fast", or "paper".
        proxy: Judge it too, on the rows outside its training set.
        report: An HTML file to write. It opens with what `fit` finds for the same arguments.
        seed: Seeds the folds and the training.
        group: A column. Rows that share its value are never split between training and test.
    """
    require_positive(runs=runs)
    if models and len(models) != 2:
        raise SmallfirstError("compare takes two models, or none for the first and the last: -m SMALL -m LARGE.")
    if report:
        report_at(Path(report)).check()
    replay = scored_replay(recording, models, group=group)
    router = None if proxy is None else route(_router(proxy), recording, replay)
    comparison = compare_rules(
        replay, [rules] if isinstance(rules, str) else rules, runs, recipe, require_seed(seed), router
    )
    if report:
        from smallfirst.report.approval import Approval
        from smallfirst.report.fit_report import write_report

        try:
            options = FitOptions(DEFAULT_TARGET, seed=seed, router=None if proxy is None else _router(proxy))
            options = _with_default_student(options, replay, bool(models))
            with collected_warnings() as warnings:
                result = fit_cascade(_routed(replay, options), options)
            flags = [word for model in models or () for word in ("-m", model)]
            flags += [f"--{name}={value}" for name, value in {"seed": seed, "group": group}.items() if value]
            flags += [f"--proxy={proxy}"] if isinstance(proxy, str | os.PathLike) else []
            decision: Approval | str = Approval(result, warnings, fit_flags=flags)
        except SmallfirstError as reason:
            decision = str(reason)
        write_report(Path(report), decision, comparison)
    return comparison


def fit(
    recording: StrPath,
    out: StrPath | None = None,
    *,
    keep: float | None = None,
    max_drop: float | None = None,
    budget: float | None = None,
    defer: float | None = None,
    confidence: float = 0.9,
    rule: str = "auto",
    recipe: str = "fast",
    proxy: Proxy | StrPath | None = None,
    proxy_cost: float | None = None,
    models: Sequence[str] | None = None,
    seed: int = 0,
    group: str | None = None,
    distinct: bool = False,
    student: str | None = None,
    tune: bool | None = None,
    student_price: float | None = None,
    student_latency: float | None = None,
    since: When | None = None,
    min_recall: Floors = None,
    min_precision: Floors = None,
    fields: GivenFieldRules = None,
    always_defer: Sequence[str] = (),
    learn_from: StrPath | Sequence[StrPath] = (),
    cache: bool = True,
    review: StrPath | None = None,
    volume: int | None = None,
    report: StrPath | None = None,
) -> Cascade:
    """Find the cheapest cascade that keeps a promise, or the best one within a limit.

    It replays the recording, and calls none of its models. Print the result for the verdict.

    Args:
        recording: A folder from `record` or `import_`. Rows with the split "test" are left for `check`.
        out: A folder to save the cascade in. Without it, call the result's `save`.
        keep: Promise this share of the last model's quality. With no target at all, it is 0.95.
        max_drop: Promise to lose at most this much quality.
        budget: Spend at most this share of the last model's cost. It makes no promise.
        defer: Defer at most this share of the inputs. It makes no promise.
        confidence: The chance, over the recorded sample, that the promise is true.
        rule: The deferral rule's name, or "package.module:Class" for your own.
        recipe: How post-hoc rules train: "fast", or "paper".
        proxy: Lets inputs skip the model that it imitates.
        proxy_cost: The proxy's price for one input, where costs are money.
        models: Choose among these only. The last is the one that the promise is about.
        seed: Seeds the split into training set and test set.
        group: A column. Rows that share its value are never split between training and test.
        distinct: Keep one row for each input, for files whose repeats are mere copies.
        student: "auto", "none", "ngrams" or an encoder. By default "auto", wherever the answers repeat.
        tune: Fine-tune the student's encoder, which needs torch. By default, where that is quick and pays.
        student_price: The price of an hour of this machine, where costs are money.
        student_latency: The most milliseconds that its encoder may take for a usual input.
        since: Use only the rows from a date, or an age such as "14d", on.
        min_recall: Recalls to promise too, such as {"spam": 0.9}.
        min_precision: The same for precision.
        fields: When a field of a structured answer is the same: {"reason": "ignore", "total": "within:0.01"}.
        always_defer: Labels and tools that only the last model may give.
        learn_from: Recordings to add to the student's training set, such as those before an edit.
        cache: Answer a repeated request from memory, where the recording has enough of them.
        review: With `max_drop`, a spreadsheet for the test rows on which the answers differ. Once it is filled in,
            the promise is against the truth.
        volume: Inputs a month, which turns costs into money a month.
        report: An HTML file to write, for whoever approves the change.
    """
    require_positive(volume=volume)
    if out:
        require_own_folder(Path(out), "cascade.json", "cascade")
    if report:
        report_at(Path(report)).check()
    target = Target.of(keep, max_drop, budget, defer, confidence).with_floors(floors_of(min_recall, min_precision))
    if target.floors and proxy is not None:
        raise SmallfirstError("A proxy is not tried under --min-recall or --min-precision. Drop one of them.")
    if proxy_cost is not None and (proxy is None or not 0 <= proxy_cost < math.inf):
        raise SmallfirstError("--proxy-cost is the price of one input for the --proxy, such as 0.000001. Give both.")
    options = FitOptions(
        target,
        make_rule(rule, recipe),
        require_seed(seed),
        None if proxy is None else _router(proxy, proxy_cost),
        StudentOptions.of(student and os.fspath(student), tune, student_price, student_latency),
        Path(review) if review else None,
        (always_defer,) if isinstance(always_defer, str) else tuple(map(str, always_defer)),
        cache,
    )
    if earlier := [learn_from] if isinstance(learn_from, str | os.PathLike) else learn_from:
        if not options.student or tune:
            raise SmallfirstError("--learn-from trains a student that is not tuned. Drop --student none or --tune.")
        lessons = tuple(scored_replay(path, Recording(path).models[-1:]) for path in earlier)
        options = replace(options, student=replace(options.student, learn_from=lessons))
    with collected_warnings() as warnings:
        rows = with_field_rules(scored_replay(recording, models, group=group), field_rules(fields))
        require_given(rows, options.always_defer)
        rows = rows if since is None else cut.since(rows, since)
        rows = _routed(cut.distinct_inputs(rows) if distinct else rows, options)
        if student is None and not tune and student_price is None and student_latency is None and not earlier:
            options = _with_default_student(options, rows, bool(models or review))
        result = fit_cascade(rows, options)
    cascade = result.cascade
    if volume:
        summary = cascade.fitted.summary.model_copy(update={"monthly": MonthlyCost.of(cascade.expected, int(volume))})
        cascade.fitted = replace(cascade.fitted, summary=summary)
    if out:
        cascade.save(out)
    if report:
        from smallfirst.report.approval import Approval
        from smallfirst.report.fit_report import write_report

        encoders = [stage.student.saved.student.encoder for stage in cascade.fitted.stages if stage.student]
        taught = encoders and not any(encoder and encoder.tuned_graph for encoder in encoders) and not review
        with_fewer = _on_a_quarter(rows, options) if taught else None
        write_report(Path(report), Approval(result, warnings, with_fewer, Path(out) if out else None), seed=seed)
    return cascade


def _routed(rows: Replay, options: FitOptions) -> Replay:
    assert rows.path
    return options.router.on(RecordingReader(rows.path), rows, Hardware(), honest=True) if options.router else rows


def _with_default_student(options: FitOptions, rows: Replay, is_fixed: bool) -> FitOptions:
    """The models are fixed by -m, and for a review, which must find the same candidates when it is repeated."""
    is_tried = len(rows.models) == 1 or (not is_fixed and has_something_to_teach(rows))
    return replace(options, student=(options.student or StudentOptions(tune=None)) if is_tried else None)


def _on_a_quarter(rows: Replay, options: FitOptions) -> FitSummary | None:
    """A student's gain from more rows cannot be forecast from one fit, but its loss from fewer can be measured."""
    log.info("Fitting again on a quarter of the rows, to show what more would buy.")
    with silenced(), suppress(SmallfirstError):
        return fit_cascade(rows.take(portion(rows.clusters, 0.25, options.seed + 1)), options).cascade.fitted.summary
    return None


def _router(proxy: Proxy | StrPath, price: float | None = None) -> Router:
    return Router.of((proxy if isinstance(proxy, Proxy) else Proxy.load(proxy)).predictor, price)


def check(
    cascade: Cascade | StrPath, recording: StrPath, *, split: str | None = None, rules: Collection[str] = ()
) -> Check:
    """Measure a cascade on a recording, without calling its models.

    Args:
        cascade: One from `fit`, or its folder.
        recording: It has the cascade's models, under the same settings.
        split: "train", "test" or "all". By default the test rows, if there are any.
        rules: Your own rules that the cascade may import, as "package.module:Class".

    Returns:
        `quality`, `cost`, `deferral_rate`, `large_quality`, `large_cost`, `labels`, and the `deferred` ids.
    """
    return check_cascade(
        cascade if isinstance(cascade, Cascade) else Cascade.load(cascade, rules=rules), recording, split
    )

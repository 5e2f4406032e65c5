"""One attempt at a cheaper cascade."""

import re
import shutil
from contextlib import suppress
from dataclasses import replace

import numpy as np

from smallfirst.cascade.target import Target
from smallfirst.core.arrays import Mask
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.hashing import digests, unit_interval
from smallfirst.core.spending import Spending
from smallfirst.fitting.fit_cascade import FitOptions
from smallfirst.fitting.split import with_test_rows
from smallfirst.fitting.student_stage import StudentOptions
from smallfirst.gateway.home.home_store import HomeStore
from smallfirst.gateway.home.task_state import FitAttempt, FitOutcome
from smallfirst.jobs.plan.plan_advice import FIRST_BUDGET
from smallfirst.jobs.plan.task_search import TaskSearch, TrialMeans, with_rules_that_apply
from smallfirst.metrics.rescoring import scored_replay
from smallfirst.models.engine import Hardware
from smallfirst.models.model_config import Config
from smallfirst.recording.replay import Replay
from smallfirst.students.learnable_labels import NothingToLearn, OpenText

TICK = 1e-6  # a recording rounds its times to these
INHERITED_ROWS = 3000
MOST_TESTED = 0.5  # of the draws
MOST_TESTED_BY_AN_HEIR = 0.8
OPEN_TEXT = "The answers are free text, which a student cannot write."
_ADVICE = re.compile(r" (Record|Add) .*")


def search_for(replay: Replay, attempt: FitAttempt, options: FitOptions, may_try: bool = False) -> TaskSearch:
    """Without calling a model, and at this attempt's risk."""
    within = (replay.times > attempt.since + TICK) & (replay.times <= attempt.until)
    share = MOST_TESTED_BY_AN_HEIR if options.student and options.student.learn_from else MOST_TESTED
    most = min(attempt.tests, int(share * len(np.unique(replay.clusters[within]))))
    tests = _drawn(replay, within & _may_test(replay, attempt), most)
    if not tests.any() or not (within & ~tests & replay.random).any():
        raise NothingToLearn("Too few of its rows are left for a training set and a test set.")
    rows = with_test_rows(replay, tests).take(within)
    rows = replace(rows, manifest=rows.manifest.model_copy(update={"traffic": None}))  # which counts older rows too
    target = options.target.model_copy(update={"confidence": 1 - attempt.risk})
    # The gateway's cache stands before every task, so it is no gain of one cascade's.
    search = TaskSearch(rows, replace(options, target=target, seed=attempt.number, cache=False), may_try)
    search.without_calls()
    return search


def _may_test(replay: Replay, attempt: FitAttempt) -> Mask:
    return replay.random & (replay.times > attempt.tests_since + TICK)


def _drawn(replay: Replay, among: Mask, wanted: int) -> Mask:
    """Whole conversations, by a hash of their first rows. So each attempt draws much the same as the last."""
    draws, first = np.unique(replay.clusters[among], return_index=True)
    hashes = digests(replay.examples["id"].filter(among).take(first).to_pylist(), replay.times[among][first].tolist())
    return among & np.isin(replay.clusters, draws[np.argsort(unit_interval(hashes))[:wanted]])


def trial_means(
    home: HomeStore, task: str, attempt: FitAttempt, config: Config, spending: Spending, hardware: Hardware
) -> TrialMeans:
    last, settings = home.about.last_model(attempt.model), home.about.settings(task)
    named = [model.name for model in home.about.models[:-1] if model.is_cheaper_than(last) is not False]
    return TrialMeans(last.signature, named, config, spending, hardware, settings.metric, settings.fields)


def make_attempt(
    home: HomeStore, task: str, attempt: FitAttempt, encoder: str, means: TrialMeans | None = None
) -> FitOutcome:
    """With `means`, cheaper models are tried too, on a sample that is deleted afterwards."""
    about = home.about
    goal, settings = about.goal_of(task), about.settings(task)
    target = Target(kind="keep", value=goal.keep, confidence=goal.confidence)  # which covers all attempts together
    names = [model.name for model in about.models_of(attempt.model)]
    trials = home.folder(task) / f"trials-{attempt.number}"
    try:
        replay = with_rules_that_apply(scored_replay(home.recording(task), names, about.unit), settings.fields)
        student = None if encoder == "none" else _student(home, task, attempt, encoder, replay)
        options = FitOptions(target, student=student, always_defer=settings.always_defer)
        search = search_for(replay, attempt, options, bool(means and means.has_candidates(replay)))
        if means and search.may_try and search.is_worth_trials:
            shutil.rmtree(trials, ignore_errors=True)
            search.with_cheaper_models(means, trials, _may_test(search.rows, attempt), means.spending.limit or 0.0)
    except SmallfirstError as error:
        return FitOutcome(detail=str(error))
    finally:
        shutil.rmtree(trials, ignore_errors=True)
    draw_share = len(np.unique(replay.clusters)) / len(replay)
    if not (fitted := search.fitted(target)):
        return _failure(search, means).model_copy(update={"draw_share": draw_share})
    expected = fitted.summary.expected
    detail = (
        f"{' > '.join(stage.model for stage in expected.stages)} passed the test on {expected.rows:,} random audits, "
        f"with {expected.quality:.1%} {expected.measure} at {expected.relative_cost:.0%} of the cost."
    )
    serving = home.keep(task, fitted, by_operator=False)
    # A trial's sample is capped, so without a student more rows would only pay for the same trial again.
    is_final = bool(search.screened) and not any(stage.student for stage in fitted.stages)
    return FitOutcome(
        serving=serving, relative_cost=serving.relative_cost, draw_share=draw_share, is_final=is_final, detail=detail
    )


def _student(home: HomeStore, task: str, attempt: FitAttempt, encoder: str, own: Replay) -> StudentOptions:
    """Its ancestor's rows teach too, until it has as many itself."""
    earlier = None
    if attempt.ancestor == task and attempt.rows < INHERITED_ROWS:
        earlier = own.take(own.times <= attempt.since + TICK)
    elif attempt.ancestor and attempt.rows < INHERITED_ROWS:
        with suppress(SmallfirstError):  # it may have been removed
            last = home.about.last_model(attempt.model).name
            earlier = scored_replay(home.recording(attempt.ancestor), [last], home.about.unit)
    return StudentOptions(encoder, learn_from=(earlier,) if earlier else (), earlier_rows=INHERITED_ROWS)


def _failure(search: TaskSearch, means: TrialMeans | None) -> FitOutcome:
    """Advice for someone who runs `record` or `fit` would not work in a home, so only the facts are kept."""
    is_open_text = isinstance(search.hindrance, OpenText)
    detail = _ADVICE.sub("", str(search.hindrance))
    flags: tuple[str, ...] = () if means else ("--max-spend", f"{FIRST_BUDGET}")
    if is_open_text:
        detail = OPEN_TEXT
    if search.result:
        summary = search.result.cascade.fitted.summary
        detail = f"Nothing cheaper passed the test on {summary.expected.rows:,} random audits."
        detail = f"A cheaper cascade passed, but {summary.harm}." if summary.held_back_by else detail
        if blocking := summary.blocking_fields:
            detail, flags = f"{detail} {blocking.fact}", blocking.flags
    if search.screened:
        detail += f" It tried {', '.join(f'{one.name} ({one.quality:.0%})' for one in search.screened)}."
    elif means and search.is_worth_trials and not search.stopped:
        detail += " No cheaper model with a known price was found at its server."
    if means and search.stopped:
        detail += " The budget ran out."
        flags = ("--max-spend", f"{max(2 * (means.spending.limit or 0), FIRST_BUDGET):.3g}")
    return FitOutcome(is_final=is_open_text, over_budget=search.stopped, detail=detail, flags=flags)

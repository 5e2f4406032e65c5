"""One attempt at a cheaper cascade."""

from dataclasses import replace

import numpy as np

from smallfirst.cascade.fitted_cascade import FittedCascade
from smallfirst.cascade.target import Target
from smallfirst.core.arrays import Mask
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.hashing import digests, unit_interval
from smallfirst.fitting.fit_cascade import FitOptions, fit_cascade
from smallfirst.fitting.split import with_test_rows
from smallfirst.fitting.student_stage import StudentOptions
from smallfirst.gateway.home.home_store import HomeStore
from smallfirst.gateway.home.task_state import AutoConfig, FitAttempt, FitOutcome
from smallfirst.metrics.rescoring import scored_replay
from smallfirst.recording.replay import Replay
from smallfirst.students.learnable_labels import NothingToLearn, OpenText

TICK = 1e-6  # a recording rounds its times to these


def certified(replay: Replay, attempt: FitAttempt, goal: AutoConfig, student: StudentOptions | None) -> FittedCascade:
    """The cascade states the goal's confidence, which covers all attempts together."""
    within = (replay.times > attempt.since + TICK) & (replay.times <= attempt.until)
    tests = _drawn(replay, within & replay.random & (replay.times > attempt.tests_since + TICK), within, attempt.tests)
    if not tests.any() or not (within & ~tests & replay.random).any():
        raise NothingToLearn("Too few of its rows are left to learn from some and test on others.")
    rows = with_test_rows(replay, tests).take(within)
    rows = replace(rows, manifest=rows.manifest.model_copy(update={"traffic": None}))  # which counts older rows too
    target = Target(kind="keep", value=goal.keep, confidence=1 - attempt.risk)
    fitted = fit_cascade(rows, FitOptions(target, seed=attempt.number, student=student)).cascade.fitted
    stated = target.model_copy(update={"confidence": goal.confidence})
    return replace(fitted, summary=fitted.summary.model_copy(update={"target": stated, "alternatives": ()}))


def _drawn(replay: Replay, among: Mask, within: Mask, wanted: int) -> Mask:
    """Whole conversations, by a hash of their first rows. So each attempt draws much the same as the last."""
    draws, first = np.unique(replay.clusters[among], return_index=True)
    hashes = digests(replay.examples["id"].filter(among).take(first).to_pylist(), replay.times[among][first].tolist())
    wanted = min(wanted, len(np.unique(replay.clusters[within])) // 2)
    return among & np.isin(replay.clusters, draws[np.argsort(unit_interval(hashes))[:wanted]])


def make_attempt(home: HomeStore, task: str, attempt: FitAttempt, encoder: str) -> FitOutcome:
    about = home.about
    try:
        replay = scored_replay(home.recording(task), [model.name for model in about.models], about.unit)
        fitted = certified(replay, attempt, about.goal, None if encoder == "none" else StudentOptions(encoder))
    except SmallfirstError as error:
        return FitOutcome(hopeless=isinstance(error, OpenText), detail=str(error))
    expected = fitted.summary.expected
    draw_share = len(np.unique(replay.clusters)) / len(replay)
    if fitted.summary.verdict not in ("cascade", "single-model") or expected.relative_cost is None:
        held_back = fitted.summary.held_back_by and f"A cheaper cascade passed, but {fitted.summary.harm}."
        failed = f"Nothing cheaper passed the test on {expected.rows:,} random audits."
        return FitOutcome(draw_share=draw_share, detail=held_back or failed)
    detail = (
        f"{' > '.join(stage.model for stage in expected.stages)} passed the test on {expected.rows:,} random audits, "
        f"with {expected.quality:.1%} {expected.measure} at {expected.relative_cost:.0%} of the cost."
    )
    serving = home.keep(task, fitted, by_operator=False)
    return FitOutcome(serving=serving, relative_cost=expected.relative_cost, draw_share=draw_share, detail=detail)

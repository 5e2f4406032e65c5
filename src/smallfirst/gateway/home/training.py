"""One attempt at a cheaper cascade."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from smallfirst.cascade.fitted import Fitted
from smallfirst.cascade.target import Target
from smallfirst.core.errors import SmallfirstError
from smallfirst.fitting.cut import with_test_rows
from smallfirst.fitting.fit import fit_cascade
from smallfirst.fitting.student import StudentOptions
from smallfirst.gateway.home.folder import Home
from smallfirst.gateway.home.life import Attempt, Found, Goal
from smallfirst.recording.replay import Replay, load_replay
from smallfirst.rules.registry import make_rule
from smallfirst.students.labels import NothingToLearn, OpenText

TICK = 1e-6  # a recording rounds its times to these


def certified(replay: Replay, attempt: Attempt, goal: Goal, student: StudentOptions | None) -> Fitted:
    """The cascade states the goal's confidence, which covers all attempts together."""
    times = replay.examples["time"].cast(pa.int64()).to_numpy() * TICK
    within = (times > attempt.since + TICK) & (times <= attempt.until)
    fresh = np.flatnonzero(within & replay.random & (times > attempt.fresh_since + TICK))
    tests = np.isin(np.arange(len(replay)), fresh[np.argsort(times[fresh])][-attempt.tests :])
    if not tests.any() or not (within & ~tests & replay.random).any():
        raise NothingToLearn("Too few of its rows are left to learn from some and test on others.")
    rows = with_test_rows(replay, tests).take(within)
    rows = replace(rows, manifest=rows.manifest.model_copy(update={"traffic": None}))  # which counts older rows too
    target = Target(kind="keep", value=goal.keep, confidence=1 - attempt.risk)
    fitted = fit_cascade(rows, target, make_rule("auto"), attempt.number, student=student).cascade.fitted
    stated = target.model_copy(update={"confidence": goal.confidence})
    return replace(fitted, summary=fitted.summary.model_copy(update={"target": stated, "alternatives": ()}))


def make_attempt(home: Home, task: str, attempt: Attempt, encoder: str) -> Found:
    about = home.about
    try:
        replay = load_replay(home.recording(task), [model.name for model in about.models], about.unit)
        fitted = certified(replay, attempt, about.goal, None if encoder == "none" else StudentOptions(encoder))
    except SmallfirstError as error:
        return Found(hopeless=isinstance(error, OpenText), detail=str(error))
    expected = fitted.summary.expected
    if fitted.summary.verdict not in ("cascade", "single-model") or expected.relative_cost is None:
        return Found(detail=f"Nothing cheaper passed the test on {expected.rows:,} fresh audits.")
    detail = (
        f"{' > '.join(stage.model for stage in expected.stages)} passed the test on {expected.rows:,} fresh audits, "
        f"with {expected.quality:.1%} agreement at {expected.relative_cost:.0%} of the cost."
    )
    return Found(
        serving=home.keep(task, fitted, by_operator=False), relative_cost=expected.relative_cost, detail=detail
    )

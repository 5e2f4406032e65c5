"""What a task is waiting for, in a sentence, and the command that moves it on."""

import shlex
from contextlib import suppress
from dataclasses import dataclass

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.timestamps import format_moment
from smallfirst.gateway.home.auto_training import OPEN_TEXT
from smallfirst.gateway.home.home_store import MAX_TASKS, HomeStore, is_other
from smallfirst.gateway.home.task_state import AutoConfig, Obstacle, TaskState
from smallfirst.jobs.plan.plan_advice import FIRST_BUDGET
from smallfirst.recording.writer import existing_manifest


@dataclass(frozen=True)
class NextStep:
    sentence: str
    command: str | None = None


def command_for(home: HomeStore, verb: str, task: str, *flags: str) -> str:
    return shlex.join(["smallfirst", "gateway", verb, task, "--home", str(home.path.resolve()), *flags])


def without_a_task(tasks: int) -> NextStep:
    if tasks >= MAX_TASKS:
        return NextStep(
            f"The last model answers these, because the home is full with {MAX_TASKS} tasks. One that falls silent "
            "makes room."
        )
    return NextStep("The last model answers these, until enough of them are alike to make a task.")


def when_idle(home: HomeStore, task: str) -> NextStep:
    sentence = "No requests come for it. If none will, this deletes it, with its recording and cascades:"
    return NextStep(sentence, command_for(home, "remove", task))


def next_step(home: HomeStore, task: str, state: TaskState) -> NextStep:
    goal = home.about.goal_of(task)
    if home.is_temporary and not state.serving:
        return _without_a_home(home, task, state)
    if state.paused:
        sentence = "It is paused, so the last model answers and nothing is recorded. To go on:"
        return NextStep(sentence, command_for(home, "resume", task))
    if state.resting_until:
        again = f" It is tried again on {format_moment(state.resting_until)[:10]}."
        return _past(state.obstacle or Obstacle(detail="Nothing cheaper passed the test."), home, task, again)
    if state.is_due(goal):
        return NextStep(f"Training a cascade on {state.rows:,} recorded requests.")
    if state.is_testing(goal):
        lacking = _lacking_tests(state, goal)
        if not state.serving:
            return NextStep(f"Not saving yet. After {lacking:,} more requests, a cascade is trained and tested.")
        why = "test it again" if state.doubted else "test a cheaper one"
        return NextStep(
            f"A cascade is serving. To {why}, the next {lacking:,} requests are all audited, and save nothing."
        )
    if state.learns(goal):
        lacking = state.wanted_rows(goal) - state.rows
        if state.serving:
            return NextStep(f"A cascade is serving. After {lacking:,} more recorded requests, a cheaper one is tried.")
        return NextStep(f"Not saving yet. After {lacking:,} more requests, a cascade is trained and tested.")
    if not state.serving:
        return _by_hand(home, task, state, goal)
    if state.serving.floor is None:
        return NextStep("A cascade is serving. It promises no agreement, so audits cannot judge it.")
    return NextStep("A cascade is serving, and there is nothing to do.")


def _lacking_tests(state: TaskState, goal: AutoConfig) -> int:
    if not goal.auto:
        return max(goal.least_tests - state.fresh, 1)
    return max(state.wanted_tests(goal) - state.fresh, state.wanted_rows(goal) - state.rows, 1)


def _without_a_home(home: HomeStore, task: str, state: TaskState) -> NextStep:
    if recording := home.info(task, state.model).recording:
        since = " Use only the rows since the fall-back, with --since." * state.fallen
        return NextStep(f"The last model answers. To save, fit a cascade on {recording}, and serve that.{since}")
    if is_other(task):
        return NextStep("These requests belong to no task, so the last model answers them.")
    return NextStep("The last model answers, and nothing is learned. To save, restart with --home DIR --auto.")


def _by_hand(home: HomeStore, task: str, state: TaskState, goal: AutoConfig) -> NextStep:
    if state.rows < goal.first_rows:
        lacking = goal.first_rows - state.rows
        return NextStep(f"Not saving yet. After {lacking:,} more requests, there are enough to fit a cascade on.")
    if state.obstacle and (state.obstacle.flags or state.rows < 2 * state.obstacle.rows):
        return _past(state.obstacle, home, task, "")
    if _is_open_text(home, task):
        return _past(Obstacle(detail=OPEN_TEXT, flags=("--max-spend", str(FIRST_BUDGET))), home, task, "")
    sentence = (
        f"Not saving yet. This fits a cascade on its {state.rows:,} requests, and serves it if it passes the test:"
    )
    return NextStep(sentence, command_for(home, "fit", task))


def _is_open_text(home: HomeStore, task: str) -> bool:
    with suppress(SmallfirstError, OSError):
        manifest = existing_manifest(home.recording(task))
        return bool(manifest and (answers := manifest.scoring.answer_type) and answers.kind == "text")
    return False


def _past(obstacle: Obstacle, home: HomeStore, task: str, again: str) -> NextStep:
    said = f"Not saving. {obstacle.detail}{again}"
    command = command_for(home, "fit", task, *obstacle.flags)
    if "--field" in obstacle.flags:
        return NextStep(f"{said} If you can do without that, this tries again:", command)
    if home.about.redacts:
        return NextStep(f"{said} Cheaper models cannot be tested on texts that --redact has rewritten.")
    if obstacle.flags and home.about.unit == "money":
        return NextStep(
            f"{said} This command tries the cheaper models at the same server, and serves one if it passes the test. "
            f"It needs the provider's key, and spends at most ${obstacle.flags[-1]}:",
            command,
        )
    return NextStep(f"{said} If you know of a cheaper model, name it to smallfirst gateway fit with -m.")

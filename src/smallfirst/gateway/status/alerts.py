"""What needs attention now, what can be said of the promise, and the headline of both. All follow from the figures."""

from collections.abc import Iterator

from smallfirst.core.formatting import count, rounded_share
from smallfirst.core.messages import Json
from smallfirst.core.output import Failure
from smallfirst.core.timestamps import format_moment
from smallfirst.gateway.status.answer_reasons import because, cure_of
from smallfirst.gateway.status.ledger_sums import NOW_MINUTES
from smallfirst.models.output_faults import cure_for

PROBLEM, WARNING = LEVELS = ("problem", "warning")
LEAST_FAILURES = 3
FAILING_SHARE = 0.02
FAILING_SECONDS = 120
LEAST_REQUESTS = 10
DIVERTED_SHARE = 0.05
PASSING_SHARE = 0.5
LEAST_DUE_AUDITS = 15  # none of which happens by chance once in three million times
ALL_PAUSED = "Every task is paused"
LATELY = f"in the last {NOW_MINUTES} minutes"


def diagnosed(status: Json) -> Json:
    """The status with its `alerts`, `promise` and `headline`. Its tasks are in the order in which they need a look."""
    alerts = [*_of_the_gateway(status)]
    alerts += [alert for name, task in status["tasks"].items() for alert in _of_a_task(name, task, status["auto"])]
    alerts.sort(key=lambda alert: LEVELS.index(alert["level"]))
    worst = {alert["task"]: alert["level"] for alert in reversed(alerts)}
    tasks = {
        name: task | {"attention": PROBLEM if task["outage"] else worst.get(name)}
        for name, task in status["tasks"].items()
    }
    order = sorted(
        tasks, key=lambda name: ((*LEVELS, None).index(tasks[name]["attention"]), -tasks[name]["cost"], name)
    )
    leading = [alert["title"] for alert in alerts if alert["level"] == PROBLEM or alert["title"] == ALL_PAUSED]
    return status | {
        "headline": leading[0] if leading else _headline(status),
        "alerts": alerts,
        "promise": _promise(status),
        "tasks": {name: tasks[name] for name in order},
    }


def _alert(level: str, title: str, text: str, task: str | None = None) -> Json:
    return {"level": level, "task": task, "title": title, "text": text}


def _of_the_gateway(status: Json) -> Iterator[Json]:
    now = status["now"]
    failed = f"{now['errors']:,} of {count(now['requests'], 'request')} failed {LATELY}."
    for model, outage in status["outages"].items():
        how = f"with HTTP {outage['status']}" if outage["status"] else "by timing out, or with no connection"
        since = f" It last answered on {format_moment(outage['since'])}." if outage["since"] else ""
        cure = cure_for(Failure("", outage["status"] or 500), False)
        text = (
            f"Its calls fail {how}. {failed}{since} The promise cannot be checked meanwhile, since audits need "
            f"that model. {cure}"
        )
        yield _alert(PROBLEM, f"{model} is down", text)
    if (database := status.get("database")) and database["error"]:
        text = (
            f"{database['error']} The figures here are from {format_moment(status['time'])}. This replica goes on "
            f"answering and watching its own audits, and holds {count(database['unwritten']['requests'], 'request')} "
            "that it has yet to count."
        )
        yield _alert(PROBLEM, "The home's database cannot be reached", text)
    if not status["outages"] and now["errors"] >= max(LEAST_FAILURES, FAILING_SHARE * now["requests"]):
        latest = status["last_failure"] or status["time"]
        level = PROBLEM if latest > status["time"] - FAILING_SECONDS else WARNING
        yield _alert(
            level, "Requests have failed", f"{failed} The latest did on {format_moment(latest)}. No model is down now."
        )
    states = {task["state"] for task in status["tasks"].values() if task["is_task"]}
    if states - {"idle"} == {"paused"}:
        yield _alert(WARNING, ALL_PAUSED, "The last model answers everything, so nothing is being saved now.")
    if status["is_full"]:
        text = (
            "Nothing more is recorded, so no task can learn. Promises are still watched. Delete the home's folder "
            "retired, remove a task, or restart with --retain or a higher --max-size."
        )
        yield _alert(WARNING, "The home is full", text)
    passing = {name: own["now"]["requests"] for name, own in status["other_traffic"].items() if name[0] not in "(/"}
    if sum(passing.values()) >= max(LEAST_REQUESTS, PASSING_SHARE * now["requests"]):
        text = (
            f"{sum(passing.values()):,} of {count(now['requests'], 'request')} {LATELY} were passed on unchanged, most "
            f"of them for {max(passing, key=passing.__getitem__)}, so nothing can be saved on them. A chat model gets "
            "tasks of its own once a file for -c gives its prices."
        )
        yield _alert(WARNING, "Most requests belong to no task", text)


def _of_a_task(name: str, task: Json, auto: bool) -> Iterator[Json]:
    now = task["now"]
    if task["fell_back"] and task["state"] != "idle":
        yield _alert(PROBLEM, f"{name} broke its promise, and fell back", task["fell_back"], name)
    elif _is_serving(task) and task["agreement"]["promise"] == "broken":
        text = "The audits of its cascade fall short of the promise. Pause the task, or roll it back."
        yield _alert(PROBLEM, f"{name} is breaking its promise", text, name)
    # Advice about an earlier cascade could stop the saving of this one.
    cured = {reason: cure for reason in now["reasons_since_switch"] if (cure := cure_of(reason, auto))}
    for place, (reason, cure) in enumerate(cured.items() if _is_serving(task) else ()):
        share = now["answered_by"][reason]
        if share < DIVERTED_SHARE or share * now["requests"] < LEAST_REQUESTS:
            continue
        text = (
            f"{rounded_share(share)} of its requests {LATELY} went to the last model, because {because(reason)}. {cure}"
        )
        if task["is_bypassed"] and not place:
            yield _alert(PROBLEM, f"The latest requests to {name} all go to the last model", text, name)
        else:
            yield _alert(WARNING, f"{name} saves less than it could", text, name)
    if _lacks_audits(task) and not task["outage"]:
        text = f"No audit was scored {LATELY}. Check the judge or metric, and whether --max-spend is used up."
        yield _alert(WARNING, f"The promise of {name} is not being checked", text, name)


def _is_serving(task: Json) -> bool:
    return bool(task["cascade"]) and task["state"] not in ("paused", "idle")


def _lacks_audits(task: Json) -> bool:
    now = task["now"]
    fitting = now["requests"] * sum(now["answered_by"].get(reason, 0) for reason in ("early", "unsure"))
    is_due = fitting * task["usual_audit_share"] >= LEAST_DUE_AUDITS
    return _is_serving(task) and task["agreement"]["promised"] is not None and is_due and not now["audits"]


def _is_below(task: Json) -> bool:
    return bool((task["agreement"]["mean"] or 0) < (task["agreement"]["promised"] or 0))


def _promise(status: Json) -> Json:
    """`level` is "good" only where cascades serve, and audits speak for them."""
    fallen = [name for name, task in status["tasks"].items() if task["fell_back"] and task["state"] != "idle"]
    serving = [task for task in status["tasks"].values() if _is_serving(task)]
    verdicts = [task["agreement"]["promise"] for task in serving]
    cases = (
        (any(task["outage"] for task in serving), PROBLEM, "Cannot be checked", "Audits need the model that is down."),
        (fallen, PROBLEM, "Was broken", f"The last model now answers {', '.join(fallen)}."),
        ("broken" in verdicts, PROBLEM, "Broken", "A cascade that serves fails its audits."),
        (not serving, None, "Not in use", "No cascade is serving."),
        (not all(task["audit_share"] for task in serving), WARNING, "Not watched", "Restart with --audit 0.02."),
        (None in verdicts, WARNING, "Not all watched", "Audits can judge only a promise about agreement."),
        (any(map(_lacks_audits, serving)), WARNING, "Not being checked", "Audits get no verdict."),
        (not all(task["agreement"]["audits"] for task in serving), None, "Not yet audited", "It passed its test."),
        (any(map(_is_below, serving)), WARNING, "Too early to tell", "The audits are below it, which may be chance."),
        ("undecided" in verdicts, "good", "No sign of a break", "That is by the audits so far."),
        (True, "good", "Kept", "That is by the audits so far."),
    )
    return next({"level": level, "verdict": verdict, "text": text} for holds, level, verdict, text in cases if holds)


def _headline(status: Json) -> str:
    now, tasks = status["now"], status["tasks"].values()
    if not status["since"]:
        return "No request has come yet"
    if not now["requests"]:
        return f"No request has come {LATELY}"
    share = now["saving"] and now["saving"]["share"]
    if share is not None and share < -0.005:
        return f"The gateway cost {-share:.0%} more than the last model alone {LATELY}"
    if not any(map(_is_serving, tasks)):
        return "No cascade is serving"
    if share is None:
        return "Cascades are serving, and their saving is not yet known"
    return f"The gateway saved {rounded_share(abs(share))} of the bill {LATELY}"

"""`gateway`, and the flags of `serve` that are about a home."""

import os
import re
import textwrap
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from smallfirst.cascade.cascade import Cascade
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.files import StrPath
from smallfirst.core.imports import import_named, is_import_path, require_extra
from smallfirst.core.messages import Json
from smallfirst.core.tabular import Tables, Tabular
from smallfirst.core.text import count, shown, table
from smallfirst.core.when import seconds_in

if TYPE_CHECKING:
    from smallfirst.gateway.home.joining import HomeSettings

DATABASE = "SMALLFIRST_DATABASE"
WEBHOOK = "SMALLFIRST_WEBHOOK"
HIGHEST_KEEP = 0.999


@dataclass(frozen=True, repr=False)
class HomeStatus(Tabular):
    _status: Json

    @property
    def tasks(self) -> dict[str, Json]:
        return dict(self._status["tasks"])

    def to_dict(self) -> Json:
        """What `smallfirst gateway status --json` prints."""
        return self._status

    def _caption(self) -> str:
        from smallfirst.gateway.home.page import amount, saved

        status = self._status
        unit = status["saving"]["unit"]
        gain = saved(status["saving"])
        than = "than the last model alone would have"
        words = f"The gateway's calls cost {amount(status['cost'], unit)}."
        if gain is not None and status["requests"]:
            more_or_less = "more" if round(gain, 9) < 0 else "less"
            words += (
                f" Its {count(status['requests'], 'request')} cost {amount(abs(gain), unit)} {more_or_less} {than}."
            )
        if (monthly := status["monthly_saving"]) is not None:
            words += f" At the recent rate it saves {amount(monthly, unit)} a month."
        if status["calls_without_a_cost"]:
            words += f" This leaves out {count(status['calls_without_a_cost'], 'call')} with no usage or no price."
        return f"{words} Replicas running: {status['replicas']}."

    def _rows(self) -> list[Json]:
        return [
            {"task": name, "state": task["state"], "requests": task["requests"], "errors": task["errors"]}
            | {"cost": task["cost"], "saved": task["saving"]["share"]}
            | {"agreement": task["agreement"]["mean"], "waits for": task["waits_for"]}
            for name, task in self.tasks.items()
        ]

    def _tables(self) -> Tables:
        return {"tasks": self._rows}

    def __repr__(self) -> str:
        from smallfirst.gateway.home.page import amount

        measures = {task["agreement"]["measure"] for task in self.tasks.values() if task["agreement"]["audits"]}
        header = ["task", "state", "waits for", "requests", "errors", "cost", "saved"]
        header.append(" or ".join(sorted(measures)) or "agreement")
        rows = [
            [
                *(row[name] for name in header[:3]),
                f"{row['requests']:,}",
                f"{row['errors']:,}",
                amount(row["cost"], self._status["saving"]["unit"]),
                shown(row["saved"], ".0%"),
                shown(row["agreement"], ".1%"),
            ]
            for row in self._rows()
        ]
        return textwrap.fill(self._caption(), 100) + (f"\n\n{table(header, rows, left=3)}" if rows else "")


class Home:
    """The home of gateways that may be running. Each change reaches all of them within a few seconds."""

    def __init__(self, path: StrPath, database: str | None = None) -> None:
        require_extra("serve", "A gateway's home")
        from smallfirst.gateway.home import control, folder, overview

        self._control = control
        self._overview = overview.overview
        self._home = folder.Home.open(Path(path), database or os.environ.get(DATABASE))

    def status(self) -> HomeStatus:
        """Each task's state and figures, over all replicas and restarts."""
        return HomeStatus(self._overview(self._home))

    def promote(self, task: str, cascade: Cascade | StrPath, *, rules: Collection[str] = ()) -> None:
        """Serve this cascade for the task, which may be a new one."""
        loaded = cascade if isinstance(cascade, Cascade) else Cascade.load(cascade, rules=rules)
        self._control.promote(self._home, task, loaded.fitted)

    def rollback(self, task: str) -> None:
        """Go back to what served before: a cascade, or the last model alone."""
        self._control.roll_back(self._home, task)

    def pause(self, task: str) -> None:
        """Send the task to the last model, and record nothing of it."""
        self._control.pause(self._home, task)

    def resume(self, task: str) -> None:
        """Undo `pause`, or try a task again that did not pay."""
        self._control.resume(self._home, task)


def home_settings(
    home: StrPath | None,
    database: str | None,
    auto: bool,
    keep: float | None,
    confidence: float | None,
    student: str | None,
    audit: float | None,
    retain: str | None,
    redact: str | Callable[[str], str] | None,
    webhook: str | None,
    rules: Collection[str],
) -> "HomeSettings | None":
    from smallfirst.gateway.home.joining import HomeSettings
    from smallfirst.gateway.home.life import Goal

    of_auto = {"keep": keep, "confidence": confidence, "student": student}
    of_a_home = {"database": database, "auto": auto or None, "retain": retain, "redact": redact, "webhook": webhook}
    for flags, needed, has_it in ((of_a_home, "--home DIR", home), (of_auto, "--home DIR --auto", auto)):
        if not has_it and (given := [name for name, value in flags.items() if value is not None]):
            raise SmallfirstError(f"--{given[0]} needs {needed}.")
    if not home:
        return None
    goal = Goal(
        auto=auto,
        audit=audit,
        keep=0.95 if keep is None else keep,
        confidence=0.9 if confidence is None else confidence,
    )
    if not 0 < goal.keep <= HIGHEST_KEEP or not 0 < goal.confidence < 1:
        raise SmallfirstError(
            f"Give --keep above 0 and up to {HIGHEST_KEEP}, such as 0.95, and --confidence below 1, such as 0.9."
        )
    if audit == 0:
        raise SmallfirstError("A home watches its promises through audits, and --audit is 0. Raise it, or drop it.")
    seconds = None if retain is None else seconds_in(retain)
    if retain is not None and not seconds:
        raise SmallfirstError(f"Cannot read --retain {retain}. Give an age such as 36h, 30d or 8w.")
    if isinstance(redact, str) and not is_import_path(redact):
        raise SmallfirstError(f"--redact is {redact}. Name a function as package.module:function.")
    function = import_named(redact) if isinstance(redact, str) else redact
    if function is not None and not callable(function):
        raise SmallfirstError("--redact must be a function that takes a text and gives a text.")
    webhook = webhook or os.environ.get(WEBHOOK)
    if webhook and not re.fullmatch(r"https?://[^\s/]+\S*", webhook):
        raise SmallfirstError("--webhook must be an address that starts with https:// or http://.")
    url = database or os.environ.get(DATABASE)
    return HomeSettings(Path(home), url, goal, seconds, function, webhook, student or "auto", rules)

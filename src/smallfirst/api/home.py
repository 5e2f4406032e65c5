"""`gateway`."""

import os
import textwrap
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from smallfirst.cascade.cascade import Cascade
from smallfirst.core.files import StrPath
from smallfirst.core.formatting import count, shown, table
from smallfirst.core.lazy_imports import require_extra
from smallfirst.core.messages import Json
from smallfirst.core.tabular import Tables, Tabular

DATABASE = "SMALLFIRST_DATABASE"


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
        from smallfirst.gateway.home.status_page import amount, saved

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
            {
                "task": name,
                "model": task["model"],
                "state": task["state"],
                "requests": task["requests"],
                "errors": task["errors"],
            }
            | {"cost": task["cost"], "saved": task["saving"]["share"]}
            | {"agreement": task["agreement"]["mean"], "waits for": task["waits_for"]}
            for name, task in self.tasks.items()
        ]

    def _tables(self) -> Tables:
        return {"tasks": self._rows}

    def __repr__(self) -> str:
        from smallfirst.gateway.home.status_page import amount

        measures = {task["agreement"]["measure"] for task in self.tasks.values() if task["agreement"]["audits"]}
        several = len({task["model"] for task in self.tasks.values()}) > 1
        words = ["task", *["model"] * several, "state", "waits for"]
        header = [*words, "requests", "errors", "cost", "saved"]
        header.append("audited" if len(measures) > 1 else min(measures, default="agreement"))
        rows = [
            [
                *(row[name] for name in words),
                f"{row['requests']:,}",
                f"{row['errors']:,}",
                amount(row["cost"], self._status["saving"]["unit"]),
                shown(row["saved"], ".0%"),
                shown(row["agreement"], ".1%"),
            ]
            for row in self._rows()
        ]
        return textwrap.fill(self._caption(), 100) + (f"\n\n{table(header, rows, left=len(words))}" if rows else "")


class Home:
    """The home of gateways that may be running. Each change reaches all of them within a few seconds."""

    def __init__(self, path: StrPath, database: str | None = None) -> None:
        require_extra("serve", "A gateway's home")
        from smallfirst.gateway.home import home_status, home_store, operator_commands

        self._control = operator_commands
        self._overview = home_status.overview
        self._home = home_store.HomeStore.open(Path(path), database or os.environ.get(DATABASE))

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

    def remove(self, task: str) -> None:
        """Delete the task, with its recording and cascades. Its costs stay in the totals."""
        self._control.remove(self._home, task)

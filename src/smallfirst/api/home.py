"""`gateway`."""

import os
import textwrap
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from smallfirst.cascade.cascade import Cascade
from smallfirst.core.errors import unknown
from smallfirst.core.files import StrPath
from smallfirst.core.formatting import count, shown, table
from smallfirst.core.lazy_imports import require_extra
from smallfirst.core.messages import Json
from smallfirst.core.money_formatting import format_spent
from smallfirst.core.tabular import Tables, Tabular
from smallfirst.core.timestamps import format_moment
from smallfirst.models.model_config import read_config
from smallfirst.task.answer_fields import GivenFieldRules, field_rules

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
        status = self._status
        now, saving = status["now"], status["saving"]
        unit = saving["unit"]
        words = f"{status['headline']}."
        if now["requests"]:
            lately = count(now["requests"], "request")
            words += f" In the last {now['minutes']} minutes, {now['errors']:,} of {lately} failed."
        if status["since"]:
            cost = format_spent(status["cost"], unit)
            words += f" Since {format_moment(status['since'])}, the gateway's calls cost {cost}."
        if (gain := saving["saved"]) is not None and status["requests"]:
            change = f"{format_spent(abs(gain), unit)} {'more' if gain < 0 else 'less'} than"
            change = change if round(gain, 9) else "as much as"
            words += f" Its {count(status['requests'], 'request')} cost {change} the last model alone would have."
        if others := sum(own["requests"] for own in status["other_traffic"].values()):
            words += f" {count(others, 'other request')} passed through or were refused."
        if (monthly := status["monthly_saving"]) is not None:
            words += f" At the recent rate it saves {format_spent(monthly, unit)} a month."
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
            | {"agreement": task["agreement"]["mean"], "audits": task["agreement"]["audits"]}
            | {"waits for": task["waits_for"]}
            for name, task in self.tasks.items()
        ]

    def _tables(self) -> Tables:
        return {"tasks": self._rows}

    def __repr__(self) -> str:
        measures = {task["agreement"]["measure"] for task in self.tasks.values() if task["agreement"]["audits"]}
        several = len({task["model"] for task in self.tasks.values()}) > 1
        words = ["task", *["model"] * several, "state"]
        header = [*words, "requests", "errors", "cost", "saved"]
        header.append("audited" if len(measures) > 1 else min(measures, default="agreement"))
        header.append("audits")
        rows = [
            [
                *(row[name] for name in words),
                f"{row['requests']:,}",
                f"{row['errors']:,}",
                format_spent(row["cost"], self._status["saving"]["unit"]),
                shown(row["saved"], ".0%"),
                shown(row["agreement"], ".1%"),
                f"{row['audits']:,}",
            ]
            for row in self._rows()
        ]
        parts = [_filled(self._caption())]
        parts += [_filled(f"{one['level'].title()}: {one['title']}. {one['text']}") for one in self._status["alerts"]]
        parts += [table(header, rows, left=len(words))] if rows else []
        for name, task in self.tasks.items():
            parts.append(
                _filled(f"{name}: {task['waits_for']}") + (f"\n  {task['command']}" if task["command"] else "")
            )
        return "\n\n".join(parts)


@dataclass(frozen=True, repr=False)
class History(Tabular):
    """A task's events, the latest first."""

    events: list[Json]

    def to_dict(self) -> Json:
        """What `smallfirst gateway history --json` prints."""
        return {"events": self.events}

    def _tables(self) -> Tables:
        return {"events": self.events.copy}

    def __repr__(self) -> str:
        return "\n".join(f"{format_moment(one['time'])}  {one['kind']}: {one['reason']}" for one in self.events)


@dataclass(frozen=True, repr=False)
class TaskFit:
    """`switched` says whether a new cascade serves."""

    switched: bool
    summary: str

    def __repr__(self) -> str:
        return _filled(self.summary)


def _filled(text: str) -> str:
    return textwrap.fill(text, 100, break_on_hyphens=False, break_long_words=False)


class Home:
    """The home of gateways that may be running. Each change reaches all of them within a few seconds."""

    def __init__(self, path: StrPath, database: str | None = None) -> None:
        require_extra("serve", "A gateway's home")
        from smallfirst.gateway.home import home_store, operator_commands
        from smallfirst.gateway.status import home_status

        self._control = operator_commands
        self._overview = home_status.overview
        self._home = home_store.HomeStore.open(Path(path), database or os.environ.get(DATABASE))

    def status(self) -> HomeStatus:
        """Each task's state and figures, over all replicas and restarts."""
        return HomeStatus(self._overview(self._home))

    def history(self, task: str) -> History:
        """All that has happened to the task."""
        from smallfirst.gateway.status.history import events_of

        if not (events := events_of(self._home, task.strip().lower())):
            raise unknown("task", task, self.status().tasks)
        return History(events)

    def fit(
        self,
        task: str,
        *,
        models: Sequence[str] = (),
        max_spend: float | None = None,
        config: StrPath | None = None,
        student: str = "auto",
        fields: GivenFieldRules = None,
    ) -> TaskFit:
        """Look for a cheaper cascade on the task's recent requests, and serve it if it passes the test.

        Args:
            task: A name from `status`.
            models: Cheaper models to try.
            max_spend: Also try the cheaper models at the last model's server, with a judge for open text.
            config: A `models.toml`. By default the one that `serve` was given.
            student: "auto", "none", "ngrams" or an encoder.
            fields: When a field of a structured answer is the same: {"reason": "ignore"}.
        """
        from smallfirst.gateway.home.operator_fit import OperatorFit, fit_task

        named = [models] if isinstance(models, str) else models
        options = OperatorFit(
            named, max_spend, read_config(config or self._home.about.config_file), student, field_rules(fields)
        )
        return TaskFit(*fit_task(self._home, task, options))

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

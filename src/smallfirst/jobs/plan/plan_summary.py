"""A plan, as JSON and in plain words."""

import math
import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path

from smallfirst.core.formatting import count, percent, rounded_share, table
from smallfirst.core.messages import Json
from smallfirst.core.money_formatting import CURRENCY, format_money
from smallfirst.core.tabular import Tables, Tabular
from smallfirst.jobs.plan.plan_file import PlannedTask, SavedPlan, task_folder
from smallfirst.models.engine_registry import public_name


@dataclass(frozen=True, repr=False)
class Plan(Tabular):
    """What each task of a log can save. Print it, or give it to `serve`."""

    path: Path
    saved: SavedPlan
    spent_now: float = 0.0
    errors: int = 0
    first_error: str | None = None

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def cost(self) -> float:
        """Of the whole log."""
        return math.fsum(task.cost for task in self.saved.tasks.values())

    @property
    def planned_cost(self) -> float:
        return math.fsum(task.planned_cost for task in self.saved.tasks.values())

    @property
    def spent(self) -> float:
        """On finding out, over all runs."""
        return math.fsum(self.saved.spent.values())

    @property
    def tasks(self) -> dict[str, Json]:
        """By name, the dearest first."""
        return {
            name: task.model_dump(mode="json", exclude={"has_cascade"})
            | {"cascade": str(task_folder(self.path, name, "cascade")) if task.has_cascade else None}
            for name, task in self.saved.tasks.items()
        }

    def to_dict(self) -> Json:
        """What `smallfirst plan --json` prints."""
        sums = {"cost": self.cost, "planned_cost": self.planned_cost, "spent": self.spent, "spent_now": self.spent_now}
        stated = self.saved.model_dump(include={"keep", "confidence", "skipped_calls"})
        return {"currency": CURRENCY, **sums, **stated, "confidence_is_for": "each task", "tasks": self.tasks}

    def headline(self) -> str:
        calls = count(sum(task.calls for task in self.saved.tasks.values()), "call")
        if self.planned_cost >= self.cost:
            return f"Nothing found here lowers the {format_money(self.cost)} that these {calls} cost."
        return (
            f"These {calls} cost {format_money(self.cost)}. As planned they cost {format_money(self.planned_cost)}, "
            f"which saves {rounded_share(1 - self.planned_cost / self.cost)}."
        )

    def notes(self) -> list[str]:
        tasks = self.saved.tasks.values()
        tested = sum(task.has_cascade and task.stages[0]["model"] not in ("cache", task.model) for task in tasks)
        notes = [f"Finding out cost {format_money(self.spent)}." if self.spent else "No model was paid to find out."]
        if tested:
            sure = f"The {percent(self.saved.confidence)} confidence is for each task alone"
            together = math.ceil(1e4 * (1 - (1 - self.saved.confidence) / tested)) / 1e4
            notes.append(
                f"{sure}." + f" To cover the {tested} promises together, give --confidence {together:g}." * (tested > 1)
            )
            notes.append(
                "Costs are estimates from the log, without the gateway's audits, which add about 3% of the bill."
            )
        if unpriced := sum(task.unpriced_calls for task in tasks):
            notes.append(f"The totals leave out {count(unpriced, 'call')} without a price.")
        if self.saved.skipped_calls:
            notes.append(f"They leave out {count(self.saved.skipped_calls, 'record')} of the log that gave no call.")
        return notes

    @property
    def serve_command(self) -> str | None:
        pays = any(task.has_cascade for task in self.saved.tasks.values())
        return f"smallfirst serve {shlex.quote(str(self.path))} --home home" if pays else None

    def table(self) -> tuple[list[str], list[list[str]]]:
        def figures(calls: int, cost: float, planned: float) -> list[str]:
            if not cost:
                return [f"{calls:,}", "unknown", "unknown", "-"]
            saved = rounded_share(1 - planned / cost) if planned < cost else "-"
            return [f"{calls:,}", format_money(cost), format_money(planned), saved]

        tasks = self.saved.tasks
        rows = [
            [name, task.model or "", answered_by(task), *figures(task.calls, task.cost, task.planned_cost)]
            for name, task in tasks.items()
        ]
        rows.append(["all", "", "", *figures(sum(task.calls for task in tasks.values()), self.cost, self.planned_cost)])
        return ["task", "model", "answers first", "calls", "cost", "planned", "saves"], rows

    def _caption(self) -> str:
        return self.headline()

    def _tables(self) -> Tables:
        shown = ("model", "calls", "cost", "planned_cost", "answer_type", "verdict", "promise", "next")
        return {
            "tasks": lambda: ({"task": name} | {key: task[key] for key in shown} for name, task in self.tasks.items())
        }

    def __repr__(self) -> str:
        parts = [textwrap.fill(" ".join([self.headline(), *self.notes()]), 100), table(*self.table(), left=3)]
        for name, task in self.saved.tasks.items():
            spent = f"Finding out cost {format_money(task.spent)}." if task.spent else None
            said = " ".join(
                filter(None, [task.promise, conversation_costs(task), *task.remarks, tried_models(task), spent])
            )
            lines = textwrap.wrap(said, 100, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)
            parts.append("\n".join([name, *lines, f"  Next: {task.next}"]))
        return "\n\n".join([*parts, *([f"To serve all of it: {self.serve_command}"] if self.serve_command else [])])


def answered_by(task: PlannedTask) -> str:
    names = [public_name(stage["model"]) for stage in task.stages]
    return " > ".join(names[:-1]) if names[-1:] == [task.model] else f"{' > '.join(names)} instead" if names else "-"


def tried_models(task: PlannedTask) -> str | None:
    tried = "; ".join(f"{one.model} scored {one.quality:.0%} at {one.cost:.0%} of the cost" for one in task.tried)
    return f"On a few rows, {tried}." if tried else None


def conversation_costs(task: PlannedTask) -> str | None:
    if not (each := task.per_conversation):
        return None
    planned = f", and {format_money(each.planned_cost)} as planned if it takes no more calls" * task.has_cascade
    return f"A conversation takes {each.calls:.1f} calls and costs {format_money(each.cost)}{planned}."

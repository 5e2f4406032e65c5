"""The report of `plan`: the whole bill first, and then each task, the dearest first."""

import datetime
from pathlib import Path
from typing import Any

from smallfirst.core.formatting import count
from smallfirst.core.money_formatting import format_money
from smallfirst.jobs.plan.plan_file import PlannedTask
from smallfirst.jobs.plan.plan_summary import Plan, answered_by, conversation_costs, tried_models
from smallfirst.report.html_page import write_page

COMMAND = "smallfirst "


def write_plan_report(path: Path, plan: Plan) -> None:
    dearest = max(task.cost for task in plan.saved.tasks.values()) or 1.0
    header, rows = plan.table()
    overview = [header[0], *header[4:]], [[row[0], *row[4:]] for row in rows]
    tasks = [_card(name, task, dearest) for name, task in plan.saved.tasks.items()]
    write_page(path, "plan.html", plan=plan, overview=overview, tasks=tasks, today=datetime.date.today())


def _card(name: str, task: PlannedTask, dearest: float) -> dict[str, Any]:
    costs = f"{format_money(task.cost)} now" + f", {format_money(task.planned_cost)} as planned" * task.has_cascade

    facts = {
        "calls": count(task.calls, "call") + f" to {task.model}" * bool(task.model),
        "answers": task.answer_type,
        "cost": " ".join(filter(None, [f"{costs}.", conversation_costs(task)])),
        "answers first": answered_by(task) if task.has_cascade else None,
        "promise": " ".join(filter(None, [task.promise, *task.remarks])),
        "tried": tried_models(task),
        "spent": task.spent and f"{format_money(task.spent)}, to find this out",
    }
    step, found, command = task.next.partition(f": {COMMAND}")
    return {
        "name": name,
        "figures": task,
        "costs": costs,
        "width": 100 * task.cost / dearest,
        "left": 100 * task.planned_cost / task.cost if task.cost else 100,
        "facts": [(label, value) for label, value in facts.items() if value],
        "step": step + ":" * bool(found),
        "command": found and COMMAND + command,
    }

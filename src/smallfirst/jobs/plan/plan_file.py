"""A plan's saved form: plan.json, beside a folder for each task."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from smallfirst.core.files import Stored, is_own_marker, read_json
from smallfirst.models.model_config import ModelSpec

FILE = "plan.json"


class ConversationCosts(Stored):
    """Means for each conversation. A log cannot tell whether a cheaper model would take more steps."""

    conversations: int
    calls: float
    cost: float
    planned_cost: float


class TriedModel(Stored):
    """On the rows that screened it. `cost` is a share of the last model's."""

    model: str
    quality: float
    cost: float


class PlannedTask(Stored):
    """Costs are of the whole log."""

    model: str | None
    instructions: str = ""
    calls: int
    unpriced_calls: int = 0
    cost: float
    planned_cost: float
    answer_type: str | None = None
    verdict: str
    stages: tuple[dict[str, Any], ...] = ()
    has_cascade: bool = False
    promise: str | None = None
    remarks: tuple[str, ...] = ()
    next: str
    spent: float = 0.0
    tried: tuple[TriedModel, ...] = ()
    per_conversation: ConversationCosts | None = None


class SavedPlan(Stored):
    """`models` are the log's, the dearest first, each with where it was found to run."""

    format_version: int = 1
    keep: float = 0.95
    confidence: float = 0.9
    is_finished: bool = False
    skipped_calls: int = 0
    models: dict[str, ModelSpec | None] = {}
    tasks: dict[Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9.-]{0,63}$")], PlannedTask] = {}
    spent: dict[str, float] = {}  # by task, over all runs


def is_plan(folder: Path) -> bool:
    return is_own_marker(folder / FILE)


def read_plan(folder: Path) -> SavedPlan:
    return read_json(folder / FILE, SavedPlan, "plan", "`smallfirst plan`")


def task_folder(plan: Path, task: str, part: str) -> Path:
    return plan / "tasks" / task / part

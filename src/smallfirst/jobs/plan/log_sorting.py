"""Sorting a log of any size into tasks, each of one model. The calls wait on disk meanwhile."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from smallfirst.core.hashing import digest
from smallfirst.core.output import Output
from smallfirst.core.prices import Prices, output_costs
from smallfirst.core.temp_storage import Spool
from smallfirst.jobs.importing.import_sources import ImportOptions
from smallfirst.logs.import_types import Entry
from smallfirst.logs.logged_models import common_name, undated
from smallfirst.models.list_prices import list_prices_of
from smallfirst.task.task_clustering import TaskRecogniser, Wording, tool_names, with_any_tools

UNSORTED = "other"
MIN_CALLS = 50  # of a task
MAX_TASKS = 60
MAX_ROWS = 20_000  # the latest of a task, which its recording holds
MAX_MODELS = 256
MAX_TOOL_SETS = 50_000


@dataclass
class TaskUsage:
    """Over the whole log."""

    model: str = ""
    instructions: str = ""
    calls: int = 0
    cost: float = 0.0
    unpriced: int = 0

    def add(self, other: "TaskUsage") -> None:
        self.calls += other.calls
        self.cost += other.cost
        self.unpriced += other.unpriced


@dataclass
class LogSorter:
    options: ImportOptions
    tasks: dict[str, TaskUsage] = field(default_factory=dict)  # the dearest first, and last what was not sorted
    models: dict[str, float] = field(default_factory=dict)  # each one's cost, the dearest first

    def sort(self, entries: Iterable[Entry]) -> dict[str, Spool[Entry]]:
        """The latest calls of each task, on disk."""
        calls = Spool[Entry]()
        tool_sets = Counter[str]()
        for entry in entries:
            calls.append(entry)
            if entry.example.tools and (
                (names_key := digest(tool_names(entry.example))) in tool_sets or len(tool_sets) < MAX_TOOL_SETS
            ):
                tool_sets[names_key] += 1
        recogniser = TaskRecogniser()
        wordings: dict[str, Wording] = {}
        usage = defaultdict[tuple[str, str], TaskUsage](TaskUsage)
        snapshots = defaultdict[str, set[str]](set)
        keys = Spool[tuple[str, str]]()
        for entry in calls:
            example = entry.example
            is_rare = example.tools and tool_sets[digest(tool_names(example))] < MIN_CALLS
            wording = recogniser.observe(with_any_tools(example) if is_rare else example)
            logged, output = [*entry.outputs.items()][-1]
            model = undated(logged) if undated(logged) in snapshots or len(snapshots) < MAX_MODELS else UNSORTED
            snapshots[model].add(logged)
            cost = self._cost(logged, output)
            wordings[wording.name] = wording
            usage[wording.name, model].add(TaskUsage(calls=1, cost=cost or 0.0, unpriced=cost is None))
            keys.append((wording.name, model))
        names = {model: common_name(sorted(own), self.options.known_models) for model, own in snapshots.items()}
        task_of = self._name_tasks({key: recogniser.task_of(wordings[key[0]]) for key in usage}, usage, names)
        to_skip = {task: own.calls - MAX_ROWS for task, own in self.tasks.items()}
        by_task = {task: Spool[Entry]() for task in self.tasks if task != UNSORTED}
        for entry, key in zip(calls, keys, strict=True):
            task = task_of[key]
            to_skip[task] -= 1
            if task in by_task and to_skip[task] < 0:
                by_task[task].append(replace(entry, outputs={names[key[1]]: [*entry.outputs.values()][-1]}, scores={}))
        return by_task

    def _cost(self, model: str, output: Output) -> float | None:
        cost = self.options.cost_of(model, output)
        prices: Prices | None = None if cost is not None else list_prices_of(undated(model))
        if prices and None not in (output.input_tokens, output.output_tokens):
            cost = float(output_costs([output], "money", prices)[0])
        return cost

    def _name_tasks(
        self, found: dict[tuple[str, str], Wording], usage: dict[tuple[str, str], TaskUsage], names: dict[str, str]
    ) -> dict[tuple[str, str], str]:
        """For each wording and model."""
        whole: dict[tuple[str, str], TaskUsage] = {}
        costs = defaultdict[str, float](float)
        for key, task in found.items():
            whole.setdefault((task.name, key[1]), TaskUsage(names[key[1]], task.example)).add(usage[key])
            costs[names[key[1]]] += usage[key].cost
        self.models = dict(sorted(costs.items(), key=lambda pair: -pair[1]))
        order = sorted(whole, key=lambda key: (-whole[key].cost, -whole[key].calls, key))
        kept = [key for key in order if whole[key].calls >= MIN_CALLS and UNSORTED not in key][:MAX_TASKS]
        times = Counter(task for task, _ in kept)
        named = {key: _folder_name(key[0] if times[key[0]] == 1 else "-".join(key)) for key in kept}
        self.tasks = {named[key]: whole[key] for key in kept}
        for key in (key for key in order if key not in named):
            self.tasks.setdefault(UNSORTED, TaskUsage()).add(whole[key])
        return {key: named.get((task.name, key[1]), UNSORTED) for key, task in found.items()}


def _folder_name(name: str) -> str:
    plain = re.sub(r"[^a-z0-9.]+", "-", name.casefold()).strip("-.")
    return plain if plain == name and len(name) <= 64 else f"{plain[:55]}-{digest(name)[:4]}".lstrip("-")

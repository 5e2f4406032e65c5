"""A log mixes tasks, models and times. A recording holds one task, and one model for each call."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile
from operator import eq

from smallfirst.core.errors import SmallfirstError, unknown
from smallfirst.core.formatting import count, table
from smallfirst.core.money_formatting import format_money
from smallfirst.core.output import Output
from smallfirst.core.progress import log
from smallfirst.core.temp_storage import Spool
from smallfirst.core.timestamps import format_moment
from smallfirst.logs.import_types import CallFilter, Entry, Skips
from smallfirst.logs.logged_models import common_name, undated
from smallfirst.task.task_clustering import TaskRecogniser, Wording

ALL = "all"
DOMINANT = 0.9  # of the calls; a task with as many is taken unasked
LISTED = 30
SHOWN_CHARACTERS = 70
MAX_MODELS = 256  # in one wording
UNTIMED = "without a time in ISO 8601 or since 1970, which --since needs"

Pricing = Callable[[str, Output], float | None]


def since(entries: Iterable[Entry], start: float | None, skips: Skips) -> Iterator[Entry]:
    for entry in entries:
        if start is None or (entry.example.time or 0) >= start:
            yield entry
        else:
            skips[UNTIMED if entry.example.time is None else f"from before {format_moment(start)}"] += 1


@dataclass
class ModelUsage:
    """Of a wording or a task, by the last model's name."""

    calls: Counter[str] = field(default_factory=Counter)
    cost: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    unpriced: int = 0

    def add(self, other: "ModelUsage") -> None:
        self.calls.update(other.calls)
        for model, cost in other.cost.items():
            self.cost[model] += cost
        self.unpriced += other.unpriced

    def shown_cost(self) -> str:
        if self.unpriced == self.calls.total():
            return "unknown"
        return f"{'over ' if self.unpriced else ''}{format_money(sum(self.cost.values()))}"


class CallSelector:
    """Reads all the entries onto the disk, since only then are the tasks and models known."""

    def __init__(self, choice: CallFilter, pricing: Pricing, known_models: Iterable[str], by_task: bool) -> None:
        self._choice = choice
        self._pricing = pricing
        self._known_models = list(known_models)
        self._by_task = by_task
        self._recogniser = TaskRecogniser()
        self._wordings: dict[str, Wording] = {}
        self._usage: dict[str, ModelUsage] = defaultdict(ModelUsage)

    def of(self, entries: Iterable[Entry], one_model: bool) -> Iterator[Entry]:
        """With `one_model`, each entry has one output, and only one model's are kept."""
        spool = Spool[tuple[str, Entry]]()
        for entry in entries:
            spool.append((self._count(entry), entry))
        if not len(spool):
            return
        wordings = self._chosen_wordings()
        names = self._model_names(wordings) if one_model else None
        for wording, entry in spool:
            if wording in wordings and (names is None or entry.outputs.keys() <= names.keys()):
                yield (
                    replace(entry, outputs={names[model]: output for model, output in entry.outputs.items()})
                    if names
                    else entry
                )

    def _count(self, entry: Entry) -> str:
        wording = self._recogniser.observe(entry.example) if self._by_task else Wording(ALL, "")
        self._wordings[wording.name] = wording
        usage = self._usage[wording.name]
        for model, output in [*entry.outputs.items()][-1:]:
            cost = self._pricing(model, output)
            usage.calls[model] += 1
            usage.cost[model] += cost or 0.0
            usage.unpriced += cost is None
        if len(usage.calls) > MAX_MODELS:
            raise SmallfirstError(f"The calls name over {MAX_MODELS} models. In a table, give --answer MODEL=COLUMN.")
        return wording.name

    def _chosen_wordings(self) -> set[str]:
        task_of = {name: self._recogniser.task_of(wording) for name, wording in self._wordings.items()}
        tasks = {task.name: task for task in task_of.values()}
        usage: dict[str, ModelUsage] = defaultdict(ModelUsage)
        for name, task in task_of.items():
            usage[task.name].add(self._usage[name])
        order = sorted(tasks, key=lambda name: (-sum(usage[name].cost.values()), -usage[name].calls.total(), name))
        listing = _listing([(tasks[name], usage[name]) for name in order])
        chosen = {name for asked in self._choice.tasks for name in _named(asked, [tasks[n] for n in order], listing)}
        total = sum(task.calls.total() for task in usage.values())
        if not chosen:
            chosen = {name for name in order if usage[name].calls.total() >= DOMINANT * total}
            if not chosen:
                raise SmallfirstError(
                    f"The calls belong to {len(tasks):,} tasks, and a cascade serves one best.\n\n{listing}\n\n"
                    f"Pick one, as in --task {order[0]}. Repeat the flag to join some, or give --task {ALL}."
                )
            if len(tasks) > 1:
                log.warning(f"Taking only the task {min(chosen)}. Pick another with --task.\n\n{listing}\n")
        elif len(chosen) < len(tasks):
            calls = sum(usage[name].calls.total() for name in chosen)
            log.info(f"Taking {', '.join(sorted(chosen))}, with {calls:,} of the {count(total, 'call')}.")
        return {name for name, task in task_of.items() if task.name in chosen}

    def _model_names(self, wordings: set[str]) -> dict[str, str]:
        """For each logged name of the chosen model, its name in the recording."""
        usage = ModelUsage()
        for name in wordings:
            usage.add(self._usage[name])
        snapshots: dict[str, list[str]] = defaultdict(list)
        for name in sorted(usage.calls):
            snapshots[undated(name)].append(name)
        weights = usage.calls if usage.unpriced else usage.cost
        asked = self._choice.model
        if asked is None:
            chosen = max(snapshots.values(), key=lambda names: sum(weights[name] for name in names))
        elif asked in snapshots:
            chosen = snapshots[asked]
        elif asked in usage.calls:
            chosen = [asked]
        else:
            raise unknown("model in these calls:", asked, usage.calls)
        name = common_name(chosen, self._known_models)
        if others := [other for other in sorted(usage.calls) if other not in chosen]:
            cure = "" if asked else " Pick another with -m."
            log.warning(f"Taking the calls to {name}, and not those to {_counted(others, usage)}.{cure}")
        if len(chosen) > 1:
            log.warning(
                f"Taking {_counted(chosen, usage)} as one model, {name}. Snapshots can answer differently, so a "
                "promise is about this mix. Narrow it with -m or --since."
            )
        return dict.fromkeys(chosen, name)


def _counted(models: list[str], usage: ModelUsage) -> str:
    return ", ".join(f"{model} ({count(usage.calls[model], 'call')})" for model in models[:LISTED])


def _named(asked: str, tasks: list[Wording], listing: str) -> list[str]:
    """By its name, or by words that only its instructions hold."""
    if asked == ALL:
        return [task.name for task in tasks]
    words = asked.casefold()
    matching = [task.name for task in tasks if task.name == asked]
    matching = matching or [task.name for task in tasks if words in task.name or words in task.example.casefold()]
    if len(matching) != 1:
        problem = f"fits {len(matching)} tasks" if matching else "is none of the tasks"
        raise SmallfirstError(f"--task {asked} {problem}. Give one of these names.\n\n{listing}")
    return matching


def _listing(tasks: list[tuple[Wording, ModelUsage]]) -> str:
    rows = [
        [
            task.name,
            _excerpt(task, [other for other, _ in tasks[:LISTED]]),
            f"{usage.calls.total():,}",
            usage.shown_cost(),
        ]
        for task, usage in tasks[:LISTED]
    ]
    more = f"\nand {len(tasks) - LISTED:,} more" if len(tasks) > LISTED else ""
    return table(["task", "instructions", "calls", "cost"], rows, left=2) + more


def _excerpt(task: Wording, tasks: list[Wording]) -> str:
    """Its start, or where tasks share that, the place at which it departs from them."""
    others = (other.example for other in tasks if other is not task)
    shared = max((_shared_length(task.example, other) for other in others), default=0)
    start = 0 if shared < SHOWN_CHARACTERS - 10 else task.example.rfind(" ", 0, shared - 20) + 1
    end = start + SHOWN_CHARACTERS
    text = "".join(character for character in task.example[start:end] if character.isprintable())
    return "…" * (start > 0) + text + "…" * (end < len(task.example))


def _shared_length(text: str, other: str) -> int:
    return sum(takewhile(bool, map(eq, text, other)))

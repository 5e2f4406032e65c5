"""`plan`, from a log to a cascade for each task that can save."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from smallfirst.cascade import cascade_file
from smallfirst.cascade.target import Target
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.files import only_writer, require_own_folder, write_json
from smallfirst.core.formatting import count
from smallfirst.core.hashing import digest
from smallfirst.core.model_signature import Signature
from smallfirst.core.money_formatting import format_money
from smallfirst.core.progress import log, progress, silenced
from smallfirst.core.spending import Spending
from smallfirst.data.failed_rows import FailedRows
from smallfirst.fitting.fit_cascade import FitOptions
from smallfirst.fitting.student_stage import StudentOptions
from smallfirst.jobs.importing.import_sources import ImportOptions, ImportSources, Source
from smallfirst.jobs.importing.importer import Importer
from smallfirst.jobs.plan.log_sorting import UNSORTED, LogSorter, TaskUsage
from smallfirst.jobs.plan.model_trials import JUDGE_COST, MAX_DRAWS, MAX_JUDGED_DRAWS
from smallfirst.jobs.plan.plan_advice import Advice
from smallfirst.jobs.plan.plan_file import FILE, SavedPlan, is_plan, read_plan, task_folder
from smallfirst.jobs.plan.task_search import TaskSearch, TrialMeans, with_rules_that_apply
from smallfirst.metrics.rescoring import scored_replay
from smallfirst.models import engine_registry
from smallfirst.models.engine import Hardware
from smallfirst.models.hosted_models import AS_IT_CAME, CHEAPER, locate
from smallfirst.models.model_config import TaskSettings, names_task
from smallfirst.recording.writer import building_aside

SAVED_EVERY = 0.25  # seconds, what has been spent
USUAL_PRICE = CHEAPER / 3  # of the last model's, for the estimate


@dataclass(frozen=True)
class PlanOptions:
    target: Target
    reading: ImportOptions
    command: str  # which made it, to repeat with more flags
    models: Sequence[str] = ()
    max_spend: float | None = None
    student: StudentOptions | None = None
    settings: TaskSettings = field(default_factory=TaskSettings)
    by_task: Mapping[str, TaskSettings] = field(default_factory=dict)
    hardware: Hardware = field(default_factory=Hardware)
    seed: int = 0


class Planner:
    def __init__(self, out: Path, options: PlanOptions) -> None:
        require_own_folder(out, FILE, "plan")
        self.out = out
        self.options = options
        self.failures = FailedRows()
        self.spent_now = 0.0
        self._plan = read_plan(out) if is_plan(out) else SavedPlan()
        self._spent = dict(self._plan.spent)
        self._saved_at = 0.0

    def run(self, sources: Sequence[Source]) -> SavedPlan:
        options = self.options
        read = ImportSources(sources, options.reading)
        sorter = LogSorter(options.reading)
        with progress("Sorting the log", None, quiet=True) as advance:
            by_task = sorter.sort(read.calls(self.failures, advance))
        if not sorter.tasks:
            why = self.failures.first or (f"It has {read.skips}." if read.skips else "It is empty.")
            raise SmallfirstError(f"{read.name} has no call to plan for. {why}")
        for name in (name for name in options.by_task if not any(names_task(name, task) for task in sorter.tasks)):
            log.warning(f"[tasks.{name}] is not used, since the log's tasks are: {', '.join(sorter.tasks)}.")
        if read.skips:
            log.warning(f"Skipped {read.skips}.")
        skipped = read.skips.total() + len(self.failures)
        read.skips.clear()
        read.is_log = True
        with only_writer(self.out / ".lock", self.out):
            self._save(is_finished=False)
            searches = {}
            for task, entries in by_task.items():
                log.info(f"{task}: trying the cache and a student on {count(sorter.tasks[task].calls, 'call')}.")
                with building_aside(task_folder(self.out, task, "recording"), lambda _: None) as writer, silenced():
                    importer = Importer(writer, read, replace(options.reading, metric=None))
                    importer.add(iter(entries))
                    importer.finish()
                    writer.update(imported_from=digest(task))
                if search := self._search(task, sorter.tasks[task].model):
                    searches[task] = search
                    search.without_calls()
            try:
                self._try_models(searches, sorter.tasks)
            finally:
                self._save()
            return self._finish(searches, sorter, skipped)

    def _settings(self, task: str) -> tuple[TaskSettings, Target]:
        settings = self.options.settings.for_task(task, self.options.by_task)
        return settings, self.options.target.model_copy(update={"value": settings.keep or self.options.target.value})

    def _search(self, task: str, model: str) -> TaskSearch | None:
        """None for a task whose cost is unknown."""
        options = self.options
        settings, target = self._settings(task)
        with silenced():
            rows = scored_replay(task_folder(self.out, task, "recording"))
        if rows.unit != "money" or not rows.cost[-1].any():
            return None
        rows = with_rules_that_apply(rows, settings.fields)
        fit = FitOptions(target, seed=options.seed, student=options.student, always_defer=settings.always_defer)
        may_try = self._means(task, model).has_candidates(rows)
        if options.max_spend and not may_try:
            log.warning(
                f"{task}: its server lists no model that is known to be cheaper than {model}. Name one with -m."
            )
        return TaskSearch(rows, fit, may_try)

    def _means(self, task: str, model: str) -> TrialMeans:
        options = self.options
        settings, _ = self._settings(task)
        spending = Spending(options.max_spend, sum(self._spent.values()), on_spend=partial(self._note, task))
        last = self._last_model(model) if options.max_spend else None
        named = [name for name in options.models if engine_registry.public_name(name) != model]
        return TrialMeans(
            last, named, options.reading.config, spending, options.hardware, settings.metric, settings.fields
        )

    def _try_models(self, searches: Mapping[str, TaskSearch], usage: Mapping[str, TaskUsage]) -> None:
        """Where most of the bill is left first. Each task's part of the budget is by that, with what others left."""
        options = self.options
        left = {
            task: usage[task].cost * one.relative_cost
            for task, one in searches.items()
            if one.may_try and one.is_worth_trials
        }
        if not left:
            return
        estimate = min(sum(map(self._estimate, (searches[task] for task in left))), options.max_spend or math.inf)
        log.info(
            f"Trying cheaper models on {count(len(left), 'task')}, for roughly {format_money(estimate)}. "
            "You can stop this and repeat it: nothing is paid twice."
        )
        budget = options.max_spend or math.inf
        for task in sorted(left, key=lambda task: -left[task]):
            share = budget * left[task] / sum(left.values())
            del left[task]
            search = searches[task]
            means = self._means(task, usage[task].model)
            sample = digest(search.rows.examples["id"].to_pylist(), search.rows.ties.tolist())[:8]
            log.info(f"{task}: trying cheaper models.")
            search.with_cheaper_models(
                means, task_folder(self.out, task, f"trials-{sample}"), search.rows.random, share
            )
            budget -= min(self._spent.get(task, 0.0), budget) if options.max_spend else 0.0

    def _estimate(self, search: TaskSearch) -> float:
        answer_type = search.rows.manifest.scoring.answer_type
        is_judged = bool(self.options.max_spend and answer_type and answer_type.kind == "text")
        draws = int(search.rows.clusters.max()) + 1
        share = min((MAX_JUDGED_DRAWS / 2 if is_judged else MAX_DRAWS) / draws, 1)
        return float(np.sum(search.rows.cost[-1])) * share * (USUAL_PRICE + JUDGE_COST * is_judged)

    def _last_model(self, name: str) -> Signature | None:
        if not (spec := locate(name, self.options.reading.config)) or spec.engine not in engine_registry.SERVERS:
            log.warning(f'Nothing is tried beside {name}, since its server is unknown. Add [models."{name}"] to -c.')
            return None
        try:
            return engine_registry.sign(spec, AS_IT_CAME, self.options.hardware)
        except SmallfirstError as error:
            log.warning(f"Nothing is tried beside {name}. {error}")
            return None

    def _note(self, task: str, cost: float) -> None:
        self._spent[task] = self._spent.get(task, 0.0) + cost
        self.spent_now += cost
        if time.monotonic() > self._saved_at + SAVED_EVERY:
            self._save()

    def _save(self, **changes: object) -> None:
        self._plan = self._plan.model_copy(update={"spent": dict(self._spent), **changes})
        write_json(self.out / FILE, self._plan)
        self._saved_at = time.monotonic()

    def _finish(self, searches: Mapping[str, TaskSearch], sorter: LogSorter, skipped: int) -> SavedPlan:
        options = self.options
        tasks = {}
        for task, usage in sorter.tasks.items():
            search = searches.get(task)
            fitted = search.fitted(self._settings(task)[1]) if search else None
            if fitted:
                cascade_file.save(fitted, task_folder(self.out, task, "cascade"))
            advice = Advice(task, usage, search, fitted, self.out, options.command, options.max_spend)
            tasks[task] = advice.planned(self._spent.get(task, 0.0))
        self._save(
            is_finished=True,
            keep=options.target.value,
            confidence=options.target.confidence,
            skipped_calls=skipped,
            models={name: locate(name, options.reading.config) for name in sorter.models if name != UNSORTED},
            tasks=tasks,
        )
        self.failures.write(self.out)
        return self._plan

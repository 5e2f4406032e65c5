"""`plan`."""

import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from smallfirst.api.import_export import sources_of
from smallfirst.cascade.target import Target
from smallfirst.core.errors import require_seed
from smallfirst.core.files import StrPath
from smallfirst.core.progress import log
from smallfirst.core.spending import Spending
from smallfirst.core.timestamps import When, parse_when
from smallfirst.fitting.student_stage import StudentOptions
from smallfirst.jobs.importing.import_sources import ImportOptions
from smallfirst.jobs.plan.plan_job import Planner, PlanOptions
from smallfirst.jobs.plan.plan_summary import Plan
from smallfirst.logs.import_types import CallFilter
from smallfirst.metrics.metric_registry import make_metric, metric_for_fields
from smallfirst.models import engine_registry
from smallfirst.models.engine import Hardware
from smallfirst.models.hosted_models import AS_IT_CAME
from smallfirst.models.model_arguments import Models, listed, model_names
from smallfirst.models.model_config import TaskSettings, read_config, read_task_settings
from smallfirst.report.html_page import report_at
from smallfirst.report.plan_report import write_plan_report
from smallfirst.task.answer_fields import GivenFieldRules, field_rules


def plan(
    logs: StrPath | Sequence[StrPath] | Iterable[Mapping[str, Any]],
    out: StrPath,
    *,
    models: Models = (),
    keep: float = 0.95,
    confidence: float = 0.9,
    max_spend: float | None = None,
    since: When | None = None,
    metric: str | None = None,
    fields: GivenFieldRules = None,
    student: str | None = None,
    report: StrPath | None = None,
    config: StrPath | None = None,
    device: str | None = None,
    seed: int = 0,
    encoding: str | None = None,
) -> Plan:
    """Sort a log into tasks, and find the cheapest way to answer each. Calling it again pays for nothing twice.

    Args:
        logs: Past calls: one file, several, a folder or a list of dicts.
        out: The plan's folder, for `serve`.
        models: Cheaper models to try on every task. With none, and no `max_spend`, nothing is called.
        keep: The agreement with each task's own model to promise.
        confidence: The chance that a task's promise is true.
        max_spend: Also try cheaper models at each model's own server, and a judge for open text, for at most this.
        since: Take the calls from a date, or an age such as "14d", on.
        metric: What scores cheaper models, such as "judge:MODEL". By default open text is judged by its own model.
        fields: When a field of a structured answer is the same: {"reason": "ignore", "total": "within:0.01"}.
        student: "auto", "none", "ngrams" or an encoder.
        report: The HTML file to write. By default report.html in the plan's folder.
        config: A `models.toml`, with models' names, addresses and prices, and settings by task.
        device: "cpu", "cuda", "cuda:N" or "mps". By default an NVIDIA GPU, if there is one.
        seed: Seeds the split into training set and test set.
        encoding: The files' encoding, where it is not UTF-8.

    Returns:
        `cost`, `planned_cost`, `spent` and `tasks`. Print it for the summary.
    """
    target = Target.of(keep, None, None, None, confidence)
    named, hardware, rules = read_config(config), Hardware(device), field_rules(fields)
    names = model_names(models) if listed(models) else []
    # Every mistake that can be found is found before the log is read.
    spending = Spending(max_spend)
    for spec in (engine_registry.find_spec(name, named) for name in names):
        if spec.engine in engine_registry.SERVERS:
            engine_registry.sign(spec, AS_IT_CAME, hardware)
    if metric_for_fields(metric, rules) and metric:
        make_metric(metric, device=device, config=named, spending=spending)
    if report:
        report_at(Path(report)).check()
    given = [logs] if isinstance(logs, str | os.PathLike) else list(logs) if isinstance(logs, list | tuple) else []
    files = [os.fspath(one) for one in given if isinstance(one, str | os.PathLike)] or ["LOG"]
    flags: dict[str, object] = {"-o": out, "-c": config, "--since": since, "--metric": metric, "--student": student}
    flags |= {"--keep": keep != 0.95 and keep, "--confidence": confidence != 0.9 and confidence}
    repeated = [*(("-m", name) for name in names), *(("--field", f"{name}={rule}") for name, rule in rules.items())]
    words = [str(word) for pair in (*flags.items(), *repeated) if pair[1] for word in pair]
    reading = ImportOptions(
        config=named, encoding=encoding, choice=CallFilter(since=None if since is None else parse_when(since))
    )
    options = PlanOptions(
        target,
        reading,
        shlex.join(["smallfirst", "plan", *files, *words]),
        names,
        max_spend,
        StudentOptions.of(student, False, None, None),
        TaskSettings(metric=metric, fields=rules),
        read_task_settings(config),
        hardware,
        require_seed(seed),
    )
    planner = Planner(Path(out), options)
    saved = planner.run(sources_of(logs))
    result = Plan(Path(out), saved, planner.spent_now, len(planner.failures), planner.failures.first)
    planner.failures.warn(Path(out))
    write_plan_report(page := Path(report) if report else Path(out, "report.html"), result)
    log.info(f"The report is {page}.")
    return result

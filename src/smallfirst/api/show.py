"""`show`."""

import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from smallfirst.cascade import cascade_file
from smallfirst.cascade.cascade import Cascade
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.files import StrPath, read_json
from smallfirst.core.formatting import count, shown, table
from smallfirst.core.messages import Json
from smallfirst.core.money_formatting import format_cost
from smallfirst.core.output_table import COSTED, Outputs
from smallfirst.core.prices import CostUnit
from smallfirst.core.tabular import Tables, Tabular
from smallfirst.data import failed_rows
from smallfirst.jobs.plan import plan_file
from smallfirst.jobs.plan.plan_summary import Plan
from smallfirst.models.python_functions import PYTHON
from smallfirst.proxies import proxy_file
from smallfirst.recording.manifest import MANIFEST, RecordedModel
from smallfirst.recording.parquet_parts import aligned
from smallfirst.recording.reader import RecordingReader
from smallfirst.task.answer_types import measure_in_words, measure_name

UNITS: dict[str, CostUnit] = {"cost": "money", "seconds": "seconds"}


@dataclass(frozen=True, repr=False)
class Description(Tabular):
    """Print it. `kind` is "recording", "cascade", "proxy" or "plan", and `next` the command to run next."""

    kind: str
    next: str
    _text: str
    _facts: Json
    _rows: list[Json]

    def to_dict(self) -> Json:
        return {"kind": self.kind, **self._facts, "next": self.next}

    def _caption(self) -> str:
        return f"A {self.kind}. Next: {self.next}"

    def _tables(self) -> Tables:
        return {self.kind: self._rows.copy}

    def __repr__(self) -> str:
        return f"{self._text}\n\nNext: {self.next}"


def show(path: StrPath) -> Description:
    """Describe a recording, a cascade, a proxy or a plan. It runs no model, and imports none of a user's code."""
    folder = Path(path)
    kinds = {MANIFEST: _recording, cascade_file.FILE: _cascade, proxy_file.FILE: _proxy, plan_file.FILE: _plan}
    for marker, describe in kinds.items():
        if (folder / marker).is_file():
            return describe(folder)
    problem = "is no recording, cascade or proxy" if folder.exists() else "does not exist"
    raise SmallfirstError(f"{folder} {problem}. Name a folder that record, import, fit or proxy fit made.")


def _cascade(folder: Path) -> Description:
    cascade = Cascade(cascade_file.load(folder, (), unloaded_rules=True))
    flags = ""
    for stage in cascade.fitted.stages:
        if stage.signature and stage.signature.engine == PYTHON:
            flags += f" --allow {PYTHON}:{stage.signature.model}"
        elif not stage.signature and "models.toml" not in flags:
            flags += " -c models.toml"
    command = {
        "needs-review": "fill in the review, and repeat `smallfirst fit`",
        "too-few-rows": "record more rows, and repeat `smallfirst fit`",
        "does-not-pay": "repeat `smallfirst fit` with a lower --keep, or record another small model",
        "out-of-reach": "repeat `smallfirst fit` with a lower --min-recall or --min-precision",
    }.get(cascade.verdict, f"smallfirst run {shlex.quote(str(folder))} DATA -o answers.csv{flags}")
    stages = [share.model_dump() for share in cascade.expected.stages]
    return Description("cascade", command, str(cascade), cascade.to_dict(), stages)


def _plan(folder: Path) -> Description:
    plan = Plan(folder, plan_file.read_plan(folder))
    command = plan.serve_command or "follow the next step of its most expensive task"
    rows = [{"task": name} | task for name, task in plan.tasks.items()]
    if not plan.saved.is_finished:
        command = "repeat `smallfirst plan`, which is unfinished"
    return Description("plan", command, str(plan), plan.to_dict(), rows)


def _proxy(folder: Path) -> Description:
    saved = read_json(folder / proxy_file.FILE, proxy_file.SavedProxy, "proxy", "`smallfirst proxy fit`")
    command = f"smallfirst proxy score {shlex.quote(str(folder))} DATA -o scores.csv"
    targets = [{"target": name} | head.model_dump() for name, head in saved.targets.items()]
    return Description("proxy", command, str(saved), saved.to_dict(), targets)


def _recording(folder: Path) -> Description:
    reader = RecordingReader(folder)
    scoring = reader.manifest.scoring
    examples = reader.table("examples", ["key", "case"])
    models = [_model(reader, model, examples) for model in reader.manifest.models]
    failed = sum(1 for _ in failed_rows.listed_in(folder))
    measure = measure_name(scoring.metric, scoring.agreement_with)
    rows = [
        [model["model"], f"{model['outputs']:,}", f"{model['errors']:,}", shown(model["quality"])]
        + ["-" if model[key] is None else format_cost(model[key], unit) for key, unit in UNITS.items()]
        for model in models
    ]
    scored = f" Its measure is {measure_in_words(scoring.metric, scoring.agreement_with)}."
    if scoring.is_outdated:
        scored += f" These scores are outdated. To make them again: smallfirst record {shlex.quote(str(folder))}"
    parts = [
        textwrap.fill(f"{folder} is a recording of {count(len(examples), 'example')}.{scored}", 100),
        table(["model", "outputs", "errors", measure, "cost", "time"], rows),
        *([f"{count(failed, 'row')} failed, which {folder / failed_rows.FILE} lists."] if failed else []),
    ]
    command = f"smallfirst fit {shlex.quote(str(folder))} --keep 0.95 -o {shlex.quote(f'{folder}.cascade')}"
    if not models or any(model["outputs"] + model["errors"] < len(examples) for model in models):
        is_own = not reader.manifest.imported_from and reader.manifest.traffic is None
        command = "repeat `smallfirst record`, which is unfinished" if is_own else command
    facts = {
        "rows": len(examples),
        "errors": failed,
        "metric": scoring.metric,
        "agreement_with": scoring.agreement_with,
    }
    return Description("recording", command, "\n\n".join(parts), facts | {"models": models}, models)


def _model(reader: RecordingReader, model: RecordedModel, examples: Any) -> Json:
    """Means for each example."""
    outputs = Outputs(aligned(reader.table(model.outputs, ["key", *COSTED]), "key", examples["key"]))
    outputs = outputs.take(outputs.has("key"))
    errors = int(outputs.has("error").sum())
    figures = {key: outputs.costs(unit, model.prices) for key, unit in UNITS.items()}
    figures["quality"] = reader.qualities(model, examples)["quality"].to_numpy()
    present = {key: values[~np.isnan(values)] for key, values in figures.items()}
    known = {key: float(values.mean()) if len(values) else None for key, values in present.items()}
    return {"model": model.name, "outputs": len(outputs) - errors, "errors": errors, **known}

"""`plan`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import smallfirst as sf
from smallfirst.cli import options as o
from smallfirst.cli.printing import show


def plan(
    logs: Annotated[list[Path], Argument(metavar="LOG...", help="Logs of LiteLLM, Langfuse or OpenTelemetry.")],
    out: Annotated[Path, Option("-o", "--out", metavar="PLAN", help="The plan's folder.")],
    models: Annotated[list[str] | None, Option("-m", "--model", help="A cheaper model to try on every task.")] = None,
    keep: Annotated[float, Option(help="Promise this agreement with each task's own model.")] = 0.95,
    confidence: Annotated[float, Option(help="How sure each task's promise is.")] = 0.9,
    max_spend: Annotated[
        float | None, Option(help="Also try cheaper models at the same server, and a judge, for at most this.")
    ] = None,
    since: Annotated[str | None, Option(metavar="WHEN", help="Only calls from a date, or an age such as 14d.")] = None,
    metric: o.Metric = None,
    fields: o.Fields = None,
    student: Annotated[str | None, Option(help="auto, none, ngrams or an encoder.")] = None,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="By default PLAN/report.html.")] = None,
    as_json: o.Json = False,
    config: o.Config = None,
    device: o.Device = None,
    seed: o.Seed = 0,
    encoding: o.Encoding = None,
) -> None:
    """Say what each task in a log can save. Repeat it to finish."""
    show(sf.plan(**o.as_arguments(locals())), as_json)

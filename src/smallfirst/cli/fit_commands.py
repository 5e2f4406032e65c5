"""`compare`, `fit` and `check`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import smallfirst as sf
from smallfirst.cli import options as o
from smallfirst.cli.printing import show


def compare(
    recording: o.RecordingPath,
    models: Annotated[list[str] | None, Option("-m", "--model", help="The small model, then the large one.")] = None,
    rules: Annotated[list[str] | None, Option("--rule", help="A rule to judge. Repeat it for several.")] = None,
    runs: Annotated[int, Option(help="How often each learned rule is trained.")] = 5,
    recipe: o.Recipe = "fast",
    proxy: Annotated[Path | None, Option(help="Also judge this proxy, on the rows outside its training set.")] = None,
    report: o.Report = None,
    as_json: o.Json = False,
    seed: o.Seed = 0,
    group: o.Group = None,
) -> None:
    """Judge the deferral rules on a recording."""
    result = sf.compare(**o.as_arguments(locals()))
    show(result, as_json)


def fit(
    recording: o.RecordingPath,
    out: Annotated[Path, Option("-o", "--out", metavar="CASCADE", help="The cascade's folder.")],
    keep: Annotated[float | None, Option(help="Promise this share of the last model's quality. Default: 0.95.")] = None,
    max_drop: Annotated[float | None, Option(help="Promise to lose at most this much quality.")] = None,
    budget: Annotated[float | None, Option(help="Spend at most this share of the last model's cost.")] = None,
    defer: Annotated[float | None, Option(help="Defer at most this share of the inputs.")] = None,
    confidence: Annotated[float, Option(help="How sure a promise is.")] = 0.9,
    rule: Annotated[str, Option(help="The deferral rule.")] = "auto",
    recipe: o.Recipe = "fast",
    proxy: Annotated[Path | None, Option(help="Let inputs skip the model that this proxy imitates.")] = None,
    proxy_cost: Annotated[float | None, Option(help="The proxy's price for one input, where costs are money.")] = None,
    models: Annotated[list[str] | None, Option("-m", "--model", help="Choose among these models only.")] = None,
    as_json: o.Json = False,
    seed: o.Seed = 0,
    group: o.Group = None,
    distinct: Annotated[bool, Option("--distinct", help="Keep one row for each input, if repeats are copies.")] = False,
    student: Annotated[
        str | None, Option(help="auto, none, ngrams or an encoder. By default auto, where answers repeat.")
    ] = None,
    tune: Annotated[
        bool | None,
        Option(help="Fine-tune the student's encoder, with torch. By default where that is quick and pays."),
    ] = None,
    student_latency: Annotated[
        float | None, Option(metavar="MS", help="The most that the student's encoder may take for a usual input.")
    ] = None,
    student_price: Annotated[float | None, Option(help="An hour of this machine. Default: 0.05 a core.")] = None,
    since: Annotated[str | None, Option(metavar="WHEN", help="Only rows from a date, or an age such as 14d.")] = None,
    min_recall: o.MinRecall = None,
    min_precision: Annotated[list[str] | None, Option(metavar="LABEL=0.9", help="The same for precision.")] = None,
    fields: o.Fields = None,
    always_defer: o.AlwaysDefer = None,
    learn_from: Annotated[
        list[Path] | None, Option(metavar="RECORDING", help="More rows for the training set, as from before an edit.")
    ] = None,
    cache: o.Cache = True,
    review: Annotated[
        Path | None, Option(metavar="FILE", help="With --max-drop: a sheet in which you judge the rows that differ.")
    ] = None,
    volume: Annotated[int | None, Option(metavar="N", help="Inputs a month, to show money a month.")] = None,
    report: o.Report = None,
) -> None:
    """Find the cheapest cascade that keeps a stated quality."""
    arguments = o.as_arguments(locals())
    show(sf.fit(**arguments), as_json)


def check(
    cascade: o.CascadePath,
    recording: o.RecordingPath,
    split: Annotated[str | None, Option(help="train, test or all. By default the test rows, if there are any.")] = None,
    as_json: o.Json = False,
    rules: o.OwnRules = None,
) -> None:
    """Replay a cascade on a recording, without running a model."""
    show(sf.check(cascade, recording, split=split, rules=rules or ()), as_json)

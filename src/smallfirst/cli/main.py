"""The command line. Each command is one call into the library, which is imported only then."""

import io
import logging
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import smallfirst as sf
from smallfirst.cli import options as o
from smallfirst.cli import proxy as proxy_commands
from smallfirst.cli.printing import require_no_errors, show, show_job
from smallfirst.cli.serve import serve

app = typer.Typer(
    help="Model cascades: a small model answers first, and only the hard inputs reach a large one.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


app.add_typer(proxy_commands.app, name="proxy")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"smallfirst {version('smallfirst')}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[bool, Option("--version", callback=_print_version, is_eager=True, help="Show it.")] = False,
) -> None:
    pass


@app.command()
def demo(
    out: Annotated[Path, Option("-o", "--out", metavar="DIR", help="Where its files go.")] = Path("smallfirst-demo"),
    device: o.Device = None,
) -> None:
    """Record, compare, fit and run two small models on a bundled task."""
    sf.demo(out, device=device)


@app.command()
def record(
    data: o.Data,
    models: Annotated[
        list[str],
        Option("-m", "--model", help="[ENGINE:]NAME, openai:NAME@URL or a folder. Repeat it, cheapest first."),
    ],
    out: o.NewRecording,
    task: Annotated[str | None, Option(help="A preset, such as mnli, triviaqa or wmt-de-fr.")] = None,
    template: Annotated[str | None, Option(help=r"The prompt, with columns in braces: 'Q: {question}\nA:'.")] = None,
    reference: Annotated[str | None, Option(metavar="COLUMN", help="The column of right answers.")] = None,
    metric: o.Metric = None,
    shots: Annotated[int | None, Option(help="Show this many solved rows before each prompt.")] = None,
    choices: Annotated[str | None, Option(metavar="A,B,C", help="Answer with the most probable of these.")] = None,
    limit: Annotated[int | None, Option(help="Record a seeded sample of this many rows.")] = None,
    max_new_tokens: Annotated[int | None, Option(help="The longest output. By default 128, or the task's.")] = None,
    beams: Annotated[int, Option(help="The width of the beam search.")] = 1,
    precision: Annotated[str | None, Option(help="int8, float32, bfloat16 or float16.")] = None,
    language: Annotated[str | None, Option(help="The language of speech, such as en. By default detected.")] = None,
    embeddings: Annotated[bool, Option("--embeddings", help="Keep the states that post-hoc-embed rules read.")] = False,
    teacher_force: Annotated[bool, Option("--teacher-force", help="Keep uncertainty along the references.")] = False,
    ensemble: Annotated[list[str] | None, Option(metavar="MODEL", help="A member for mutual information.")] = None,
    max_spend: Annotated[
        float | None, Option(help="Stop before this command spends more, at models.toml's prices.")
    ] = None,
    ray: o.Ray = False,
    config: o.Config = None,
    device: o.Device = None,
    batch_size: o.BatchSize = None,
    seed: o.Seed = 0,
    group: o.Group = None,
    encoding: o.Encoding = None,
) -> None:
    """Run each model once over the data. Repeat it to finish or to add a model."""
    recording = sf.record(
        data,
        models,
        out,
        task=task,
        template=template and template.replace("\\n", "\n"),
        reference=reference,
        metric=metric,
        shots=shots,
        choices=None if choices is None else choices.split(","),
        limit=limit,
        max_new_tokens=max_new_tokens,
        beams=beams,
        precision=precision,
        language=language,
        embeddings=embeddings,
        teacher_force=teacher_force,
        ensemble=ensemble or (),
        max_spend=max_spend,
        ray=ray,
        config=config,
        device=device,
        batch_size=batch_size,
        seed=seed,
        group=group,
        encoding=encoding,
    )
    _describe(recording)


def _describe(recording: "sf.Recording") -> None:
    print(f"{recording.path} has {len(recording):,} examples, with outputs from {', '.join(recording.models)}.")
    require_no_errors(recording)


@app.command("import")
def import_(
    files: Annotated[list[Path], Argument(metavar="FILE...", help="The exchange format, or OpenAI Batch files.")],
    out: o.NewRecording,
    metric: o.Metric = None,
    cost: Annotated[list[str] | None, Option(metavar="MODEL=X", help="The cost of an output that has none.")] = None,
    config: o.Config = None,
    group: o.Group = None,
    encoding: o.Encoding = None,
) -> None:
    """Make a recording from outputs that you already have."""
    from smallfirst.data.row import as_number

    costs = {}
    for given in cost or ():
        model, _, amount = given.rpartition("=")
        try:
            costs[model] = float(as_number(amount))
        except ValueError:
            raise sf.SmallfirstError(f"Cannot read --cost {given}. Write it as MODEL=0.002.") from None
    _describe(sf.import_(files, out, metric=metric, costs=costs, config=config, group=group, encoding=encoding))


@app.command()
def export(
    recording: o.RecordingPath,
    out: Annotated[Path, Option("-o", "--out", metavar="FILE.jsonl", help="The file to write.")],
    no_inputs: Annotated[bool, Option("--no-inputs", help="Leave out prompts and references.")] = False,
) -> None:
    """Write a recording in the exchange format."""
    sf.export(recording, out, inputs=not no_inputs)


@app.command()
def compare(
    recording: o.RecordingPath,
    models: Annotated[list[str] | None, Option("-m", "--model", help="The small model, then the large one.")] = None,
    rules: Annotated[list[str] | None, Option("--rule", help="A rule to judge. Repeat it for several.")] = None,
    runs: Annotated[int, Option(help="How often each learned rule is trained.")] = 5,
    recipe: o.Recipe = "fast",
    proxy: Annotated[Path | None, Option(help="Also judge this proxy, on the rows that it never learned from.")] = None,
    report: o.Report = None,
    as_json: o.Json = False,
    seed: o.Seed = 0,
    group: o.Group = None,
) -> None:
    """Judge the deferral rules on a recording."""
    result = sf.compare(
        recording,
        models=models,
        rules=rules,
        runs=runs,
        recipe=recipe,
        proxy=proxy,
        report=report,
        seed=seed,
        group=group,
    )
    show(result, as_json)


@app.command()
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
) -> None:
    """Find the cheapest cascade that keeps a stated quality."""
    cascade = sf.fit(
        recording,
        keep=keep,
        max_drop=max_drop,
        budget=budget,
        defer=defer,
        confidence=confidence,
        rule=rule,
        recipe=recipe,
        proxy=proxy,
        proxy_cost=proxy_cost,
        models=models,
        seed=seed,
        group=group,
    )
    cascade.save(out)
    show(cascade, as_json)


@app.command()
def check(
    cascade: o.CascadePath,
    recording: o.RecordingPath,
    split: Annotated[str | None, Option(help="train, test or all. By default the test rows, if there are any.")] = None,
    as_json: o.Json = False,
    rules: o.OwnRules = None,
) -> None:
    """Replay a cascade on a recording, without running a model."""
    show(sf.check(cascade, recording, split=split, rules=rules or ()), as_json)


@app.command()
def run(
    cascade: o.CascadePath,
    data: o.Data,
    out: o.Lines,
    carry: Annotated[bool, Option("--carry", help="Carry the input's columns along.")] = False,
    ray: o.Ray = False,
    config: o.Config = None,
    device: o.Device = None,
    batch_size: o.BatchSize = None,
    encoding: o.Encoding = None,
    rules: o.OwnRules = None,
) -> None:
    """Answer each input with a cascade. Repeat it to finish."""
    summary = sf.run(
        cascade,
        data,
        out,
        carry=carry,
        ray=ray,
        config=config,
        device=device,
        batch_size=batch_size,
        encoding=encoding,
        rules=rules or (),
    )
    show_job(summary)


app.command()(serve)


class _ToStandardError(logging.Handler):
    """Looks the stream up each time, because a progress bar swaps it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage(), file=sys.stderr)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal that lacks a character still gets its table
    log = logging.getLogger("smallfirst")
    log.handlers, log.propagate = [_ToStandardError()], False
    log.setLevel(logging.INFO)
    try:
        app(prog_name="smallfirst")
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        _fail(f"{error.strerror or error}{place}. Mend that and repeat the command: finished work is kept.")
    except Exception as error:
        if not isinstance(error, sf.SmallfirstError):
            raise
        _fail(str(error))


def _fail(message: str) -> None:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(2)

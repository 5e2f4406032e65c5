"""`serve` and `gateway`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import smallfirst as sf
from smallfirst.cli import options as o
from smallfirst.cli import printing

app = typer.Typer(help="See and steer the tasks of a gateway's home.", no_args_is_help=True)

Task = Annotated[str, Argument(metavar="TASK", help="A name from `gateway status`.")]
Folder = Annotated[Path, Option("--home", metavar="DIR", help="As given to serve.")]


def serve(
    cascades: Annotated[
        list[str] | None,
        Argument(metavar="[PLAN | CASCADE | TASK=CASCADE]...", help="A folder from plan, or from fit."),
    ] = None,
    models: Annotated[
        list[str] | None, Option("-m", "--model", help="For requests without a cascade. The last answers.")
    ] = None,
    host: Annotated[str, Option(help="Any but loopback needs a key, in SMALLFIRST_API_KEY or --keys.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes a free one.")] = 8000,
    audit: Annotated[
        float | None, Option(help="Run every model on this share. With --record-to: 1 under -m, else 0.02.")
    ] = None,
    record_to: Annotated[
        Path | None, Option(metavar="RECORDING", help="Write the audited requests here, in a folder for each task.")
    ] = None,
    metric: o.Metric = None,
    timeout: Annotated[float, Option(help="Seconds after which a model that is not the last defers.")] = 30,
    max_requests: Annotated[int, Option(help="Answer 429 while this many are running or waiting.")] = 512,
    max_new_tokens: Annotated[int | None, Option(help="Under -m, the longest output. Locally 224 by default.")] = None,
    config: o.Config = None,
    device: o.Device = None,
    batch_size: o.BatchSize = None,
    rules: o.OwnRules = None,
    allow: o.Allowed = None,
    pass_through: Annotated[
        list[str] | None, Option(metavar="ROUTE", help="Also pass this on with the last model's key, as in /v1/files.")
    ] = None,
    home: Annotated[Path | None, Option(metavar="DIR", help="Keep tasks, cascades and figures here.")] = None,
    database: o.Database = None,
    auto: Annotated[bool, Option("--auto", help="Train, test and switch on cascades, with no step by hand.")] = False,
    keep: Annotated[float | None, Option(help="The agreement that --auto promises. By default 0.95.")] = None,
    confidence: Annotated[float | None, Option(help="In that, over all attempts. By default 0.9.")] = None,
    max_spend: Annotated[float | None, Option(help="What --auto may spend a day on cheaper models and judges.")] = None,
    fields: o.Fields = None,
    cache: Annotated[bool, Option(help="Answer repeats from memory, under --auto or where a cascade does.")] = True,
    student: Annotated[str | None, Option(help="For --auto: auto, none, ngrams or an encoder.")] = None,
    retain: Annotated[str | None, Option(metavar="AGE", help="Delete the home's texts at an age such as 30d.")] = None,
    redact: Annotated[
        str | None, Option(metavar="MODULE:FUNCTION", help="Rewrites each text before it is stored.")
    ] = None,
    webhook: Annotated[
        str | None, Option(metavar="URL", help="Is sent each change. Or set SMALLFIRST_WEBHOOK.")
    ] = None,
    max_size: Annotated[
        float | None, Option(metavar="GB", help="The home stops recording here. By default 20.")
    ] = None,
    keys: Annotated[
        Path | None, Option(metavar="keys.toml", help="Named keys for clients. It is read again when it changes.")
    ] = None,
    forward_keys: Annotated[
        bool, Option("--forward-keys", help="Call the provider with each client's own key and project.")
    ] = False,
    drain: Annotated[
        int | None,
        Option(
            metavar="SECONDS",
            help="Keep the port open after SIGTERM. By default 15, if /readyz is probed or --host is not loopback.",
        ),
    ] = None,
) -> None:
    """Answer OpenAI's and Anthropic's APIs with cascades, or collect traffic to fit one."""
    sf.serve(_by_task(cascades or []), **o.as_arguments(locals(), "cascades"))


def _by_task(arguments: list[str]) -> Path | dict[str, Path] | None:
    """Among several, a cascade without a task's name gives it its own."""
    bare = [argument for argument in arguments if "=" not in argument or Path(argument).exists()]
    if len(arguments) == len(bare) <= 1:
        return Path(bare[0]) if bare else None
    by_task: dict[str, Path] = {}
    for argument in arguments:
        task, path = (Path(argument).stem, argument) if argument in bare else argument.split("=", 1)
        if task in by_task:
            raise sf.SmallfirstError(f"The name {task} is given twice. Name each task, as in tickets=a.cascade.")
        by_task[task] = Path(path).expanduser()  # which a shell does not do after =
    return by_task


@app.command()
def status(home: Folder, database: o.Database = None, as_json: o.Json = False) -> None:
    """Show each task's state and figures."""
    printing.show(sf.Home(home, database).status(), as_json)


@app.command()
def history(task: Task, home: Folder, database: o.Database = None, as_json: o.Json = False) -> None:
    """Show everything that has happened to a task."""
    printing.show(sf.Home(home, database).history(task), as_json)


@app.command()
def fit(
    task: Task,
    home: Folder,
    models: Annotated[list[str] | None, Option("-m", "--model", help="A cheaper model to try.")] = None,
    max_spend: Annotated[float | None, Option(help="Also look for cheaper models, and spend at most this.")] = None,
    config: o.Config = None,
    student: Annotated[str, Option(help="auto, none, ngrams or an encoder.")] = "auto",
    fields: o.Fields = None,
    database: o.Database = None,
) -> None:
    """Look for a cheaper cascade for a task now, and serve it if it passes the test."""
    arguments = o.as_arguments(locals(), "home", "database")
    print(sf.Home(home, database).fit(**arguments))


@app.command()
def promote(
    task: Task,
    cascade: Annotated[Path, Argument(metavar="CASCADE", help="A folder from fit.")],
    home: Folder,
    database: o.Database = None,
    rules: o.OwnRules = None,
) -> None:
    """Serve a cascade for a task."""
    sf.Home(home, database).promote(task, cascade, rules=rules or ())
    print(f"{task} has its new cascade. If a replica cannot load it, it is withdrawn, and the log says why.")


@app.command()
def rollback(task: Task, home: Folder, database: o.Database = None) -> None:
    """Go back to what served a task before."""
    sf.Home(home, database).rollback(task)
    print(f"{task} is rolled back.")


@app.command()
def pause(task: Task, home: Folder, database: o.Database = None) -> None:
    """Send a task to the last model, and record nothing of it."""
    sf.Home(home, database).pause(task)
    print(f"{task} is paused.")


@app.command()
def resume(task: Task, home: Folder, database: o.Database = None) -> None:
    """Undo pause, or try a task again that did not pay."""
    sf.Home(home, database).resume(task)
    print(f"{task} is resumed.")


@app.command()
def remove(task: Task, home: Folder, database: o.Database = None) -> None:
    """Delete a task, with its recording and cascades."""
    sf.Home(home, database).remove(task)
    print(f"{task} is removed. If its requests go on, it is found again.")

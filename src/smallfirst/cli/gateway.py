"""`smallfirst gateway`."""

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


@app.command()
def status(home: Folder, database: o.Database = None, as_json: o.Json = False) -> None:
    """Show each task's state and figures."""
    printing.show(sf.Home(home, database).status(), as_json)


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

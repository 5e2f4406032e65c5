"""The command line. Each command is one call into the library, which is imported only then."""

import gc
import io
import logging
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import smallfirst as sf
from smallfirst.cli import gateway_commands, printing, proxy_commands
from smallfirst.cli import options as o
from smallfirst.cli.fit_commands import check, compare, fit
from smallfirst.cli.gateway_commands import serve
from smallfirst.cli.job_commands import answer, export, import_, record, run
from smallfirst.cli.plan_command import plan

app = typer.Typer(
    help="Model cascades: a small model answers first, and only the hard inputs reach a large one.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


app.add_typer(proxy_commands.app, name="proxy")
app.add_typer(gateway_commands.app, name="gateway")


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
    """Train a student in front of a local model, on a bundled task."""
    sf.demo(out, device=device)


@app.command()
def show(
    path: Annotated[Path, Argument(metavar="FOLDER", help="A recording, a cascade or a proxy.")],
    as_json: o.Json = False,
) -> None:
    """Describe a recording, a cascade or a proxy, and name the command to run next."""
    printing.show(sf.show(path), as_json)


app.command()(plan)
app.command()(answer)
app.command()(record)
app.command("import")(import_)
for command in (export, compare, fit, check, run, serve):
    app.command()(command)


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
    # By default the collector walks the same live rows and requests again and again. A gateway needs short pauses.
    gc.set_threshold(20_000 if sys.argv[1:2] == ["serve"] else 200_000)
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

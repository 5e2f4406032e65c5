"""`import` and `export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import smallfirst as sf
from smallfirst.cli import options as o
from smallfirst.cli.printing import show_recording


def import_(
    files: Annotated[
        list[Path],
        Argument(
            metavar="FILE...",
            help="Logs of LiteLLM, Langfuse or OpenTelemetry, fine-tuning or Batch files, a table with --answer, or "
            "the exchange format.",
        ),
    ],
    out: o.NewRecording,
    answer: Annotated[
        list[str] | None, Option(metavar="[MODEL=]COLUMN", help="A table's answers. Repeat it, cheapest first.")
    ] = None,
    template: Annotated[str | None, Option(help="The prompt that a table's rows got, with columns in braces.")] = None,
    reference: Annotated[str | None, Option(metavar="COLUMN", help="The right answers, if there are any.")] = None,
    task: Annotated[
        list[str] | None, Option(metavar="NAME", help="The task to take, where a log mixes them, or all.")
    ] = None,
    model: Annotated[str | None, Option("-m", "--model", help="The model to take, where a log mixes them.")] = None,
    since: Annotated[str | None, Option(metavar="WHEN", help="Take calls from a date, or an age such as 14d.")] = None,
    metric: o.Metric = None,
    cost: Annotated[list[str] | None, Option(metavar="MODEL=X", help="The cost of an output that has none.")] = None,
    config: o.Config = None,
    group: o.Group = None,
    encoding: o.Encoding = None,
) -> None:
    """Make a recording from logs, or other outputs that you already have."""
    arguments = o.as_arguments(locals(), "files", "cost")
    from smallfirst.data.row import as_number

    costs = {}
    for given in cost or ():
        name, _, amount = given.rpartition("=")
        try:
            costs[name] = float(as_number(amount))
        except ValueError:
            raise sf.SmallfirstError(f"Cannot read --cost {given}. Write it as MODEL=0.002.") from None
    show_recording(sf.import_(files, costs=costs, **arguments))


def export(
    recording: o.RecordingPath,
    out: Annotated[Path, Option("-o", "--out", metavar="FILE.jsonl", help="The file to write.")],
    no_inputs: Annotated[bool, Option("--no-inputs", help="Leave out prompts and references.")] = False,
) -> None:
    """Write a recording in the exchange format."""
    sf.export(recording, out, inputs=not no_inputs)

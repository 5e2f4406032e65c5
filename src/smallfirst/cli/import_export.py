"""`import` and `export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import smallfirst as sf
from smallfirst.cli import options as o
from smallfirst.cli.printing import show_recording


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
    show_recording(sf.import_(files, out, metric=metric, costs=costs, config=config, group=group, encoding=encoding))


def export(
    recording: o.RecordingPath,
    out: Annotated[Path, Option("-o", "--out", metavar="FILE.jsonl", help="The file to write.")],
    no_inputs: Annotated[bool, Option("--no-inputs", help="Leave out prompts and references.")] = False,
) -> None:
    """Write a recording in the exchange format."""
    sf.export(recording, out, inputs=not no_inputs)

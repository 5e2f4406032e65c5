"""`run`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import smallfirst as sf
from smallfirst.cli import options as o
from smallfirst.cli.printing import show_job


def run(
    cascade: o.CascadePath,
    data: o.Data,
    out: Annotated[
        Path,
        Option("-o", "--out", metavar="OUT", help="A .jsonl, .csv, .tsv, .parquet, .xlsx, .srt, .vtt, folder or -."),
    ],
    carry: Annotated[bool, Option("--carry", help="Carry the input's columns along.")] = False,
    ray: o.Ray = False,
    config: o.Config = None,
    device: o.Device = None,
    batch_size: o.BatchSize = None,
    encoding: o.Encoding = None,
    header: o.Header = None,
    rules: o.OwnRules = None,
    allow: o.Allowed = None,
) -> None:
    """Answer each input with a cascade. Repeat it to finish."""
    show_job(sf.run(**o.as_arguments(locals(), "allow"), models=allow or ()))

"""`answer`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import smallfirst as sf
from smallfirst.cli import options as o
from smallfirst.cli.printing import require_no_errors, show


def answer(
    data: o.Data,
    models: Annotated[
        list[str], Option("-m", "--model", help="The model whose answers you want, after any cheaper ones.")
    ],
    out: Annotated[
        Path | None, Option("-o", "--out", metavar="OUT", help="A .csv, .tsv, .xlsx, .parquet or .jsonl file.")
    ] = None,
    template: o.Template = None,
    choices: Annotated[str | None, Option(metavar="A,B,C", help="The labels to choose from.")] = None,
    keep: Annotated[float, Option(help="Promise that this share of the rows get the last model's answer.")] = 0.95,
    confidence: Annotated[float, Option(help="How sure the promise is.")] = 0.9,
    min_recall: o.MinRecall = None,
    max_spend: o.MaxSpend = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only estimate what the last model alone would cost.")] = False,
    student: Annotated[str, Option(help="auto, none, ngrams or an encoder.")] = "auto",
    max_new_tokens: Annotated[int | None, Option(help="The longest answer. Locally 128 by default.")] = None,
    as_json: o.Json = False,
    config: o.Config = None,
    device: o.Device = None,
    batch_size: o.BatchSize = None,
    seed: o.Seed = 0,
    encoding: o.Encoding = None,
    header: o.Header = None,
    ray: o.Ray = False,
) -> None:
    """Label a table with as few calls to a large model as it takes. Repeat it to finish."""
    if out is None and not dry_run:
        raise sf.SmallfirstError("Name the file to write with -o, such as -o labelled.csv.")
    result = sf.answer(**o.as_arguments(locals()))
    show(result, as_json)
    require_no_errors(result)

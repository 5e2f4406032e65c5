"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Data = Annotated[
    str,
    Argument(
        metavar="DATA",
        help="A .jsonl, .json, .csv, .tsv, .parquet, .xlsx or .txt file, audio, a folder, hf:NAME or -.",
    ),
]
RecordingPath = Annotated[Path, Argument(metavar="RECORDING", help="A folder from record or import.")]
CascadePath = Annotated[Path, Argument(metavar="CASCADE", help="A folder from fit.")]
NewRecording = Annotated[Path, Option("-o", "--out", metavar="RECORDING", help="The recording's folder.")]

Config = Annotated[
    Path | None, Option("-c", "--config", metavar="models.toml", help="Models' names, addresses, prices and prompts.")
]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:N or mps. By default an NVIDIA GPU, if there is one.")]
BatchSize = Annotated[int | None, Option(help="The most examples in one batch.")]
Seed = Annotated[int, Option(help="Seeds every random choice.")]
Group = Annotated[
    str | None, Option(metavar="COLUMN", help="Rows that share this value are never split between training and test.")
]
Encoding = Annotated[str | None, Option(help="The file's encoding, where it is not UTF-8.")]
Header = Annotated[int | None, Option(metavar="LINE", help="The header's line, where a table is ambiguous.")]
Ray = Annotated[bool, Option("--ray", help="Run on the Ray cluster at RAY_ADDRESS, or else on a local one.")]
Lines = Annotated[
    Path, Option("-o", "--out", metavar="OUT", help="A .jsonl, .csv, .tsv, .parquet or .xlsx file, or -.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Report = Annotated[Path | None, Option(metavar="FILE.html", help="Also write a report with figures.")]
Metric = Annotated[
    str | None,
    Option(
        help="exact, f1, choice, number, json, chrf, wer, bertscore, bleurt:MODEL, judge:MODEL "
        "or package.module:function."
    ),
]
Fields = Annotated[
    list[str] | None,
    Option("--field", metavar="NAME=RULE", help="When a field is the same: exact, within:X, judge or ignore."),
]
AlwaysDefer = Annotated[
    list[str] | None, Option(metavar="ANSWER", help="A label or a tool that only the last model may give.")
]
Cache = Annotated[bool, Option(help="Answer an identical request from memory, unless it asks for variety.")]
Recipe = Annotated[str, Option(help="How post-hoc rules train: fast, or paper for the paper's own recipe.")]
OwnRules = Annotated[
    list[str] | None, Option("--rule", metavar="package.module:Class", help="Allow the cascade to import this rule.")
]
Allowed = Annotated[
    list[str] | None, Option("--allow", metavar="python:package.module:name", help="Allow the cascade to import this.")
]
MinRecall = Annotated[
    list[str] | None, Option(metavar="LABEL=0.9", help="Also promise this recall of a label. Repeat it for several.")
]
Template = Annotated[str | None, Option(help=r"The prompt, with columns in braces: 'Q: {question}\nA:'.")]
MaxSpend = Annotated[float | None, Option(help="Stop before this command spends more, at models.toml's prices.")]
Database = Annotated[
    str | None, Option(metavar="URL", help="PostgreSQL in place of SQLite, for replicas. Or set SMALLFIRST_DATABASE.")
]


def as_arguments(flags: dict[str, Any], *others: str) -> dict[str, Any]:
    """A command's flags for the library's call, which has the same names. The `others` are the command's own."""
    given = {name: value for name, value in flags.items() if value is not None and name not in ("as_json", *others)}
    if "template" in given:
        given["template"] = given["template"].replace("\\n", "\n")
    if "choices" in given:
        given["choices"] = given["choices"].split(",")
    return given

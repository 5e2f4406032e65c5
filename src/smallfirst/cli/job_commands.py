"""`answer`, `record`, `run`, `import` and `export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import smallfirst as sf
from smallfirst.cli import options as o
from smallfirst.cli.printing import require_no_errors, show, show_job, show_recording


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
    system: Annotated[str | None, Option(metavar="TEXT", help="A system prompt for every row.")] = None,
    schema: Annotated[
        Path | None, Option(metavar="FILE.json", help="A JSON schema for the answers. Each field gets a column.")
    ] = None,
    fields: o.Fields = None,
    limit: Annotated[int | None, Option(metavar="N", help="Only the first N rows, to try a prompt.")] = None,
    recording: Annotated[
        Path | None, Option(metavar="DIR", help="Keep the paid answers here, and start from those that it holds.")
    ] = None,
    keep: Annotated[float, Option(help="Promise that this share of the rows get the last model's answer.")] = 0.95,
    confidence: Annotated[float, Option(help="How sure the promise is.")] = 0.9,
    min_recall: o.MinRecall = None,
    max_spend: o.MaxSpend = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show a prompt, and what the last model would cost.")] = False,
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


def record(
    data: o.Data,
    models: Annotated[
        list[str] | None,
        Option("-m", "--model", help="[ENGINE:]NAME, openai:NAME@URL or a folder. Repeat it, cheapest first."),
    ] = None,
    out: Annotated[
        Path | None, Option("-o", "--out", metavar="RECORDING", help="The recording's folder, unless DATA is one.")
    ] = None,
    task: Annotated[str | None, Option(help="A preset, such as mnli, triviaqa or wmt-de-fr.")] = None,
    template: o.Template = None,
    reference: Annotated[str | None, Option(metavar="COLUMN", help="The column of right answers.")] = None,
    metric: o.Metric = None,
    fields: o.Fields = None,
    shots: Annotated[int | None, Option(help="Show this many solved rows before each prompt.")] = None,
    choices: Annotated[str | None, Option(metavar="A,B,C", help="Answer with the most probable of these.")] = None,
    limit: Annotated[int | None, Option(help="Record a seeded sample of this many rows.")] = None,
    max_new_tokens: Annotated[int | None, Option(help="The longest output. By default 128, or the task's.")] = None,
    beams: Annotated[int, Option(help="The width of the beam search.")] = 1,
    precision: Annotated[str | None, Option(help="int8, float32, bfloat16 or float16.")] = None,
    language: Annotated[str | None, Option(help="That of speech, such as en, or SOURCE:TARGET to translate.")] = None,
    embeddings: Annotated[bool, Option("--embeddings", help="Keep the states that post-hoc-embed rules read.")] = False,
    teacher_force: Annotated[bool, Option("--teacher-force", help="Keep uncertainty along the references.")] = False,
    ensemble: Annotated[list[str] | None, Option(metavar="MODEL", help="A member for mutual information.")] = None,
    max_spend: o.MaxSpend = None,
    ray: o.Ray = False,
    config: o.Config = None,
    device: o.Device = None,
    batch_size: o.BatchSize = None,
    seed: o.Seed = 0,
    group: o.Group = None,
    encoding: o.Encoding = None,
    samples: Annotated[int | None, Option(help="Draw this many further answers, for the rule consistency.")] = None,
    verifier: Annotated[
        str | None, Option(metavar="MODEL", help="Ask this model whether each answer is right.")
    ] = None,
    segment: Annotated[bool, Option("--segment", help="Cut long audio at its pauses into examples.")] = False,
    timestamps: Annotated[bool, Option("--timestamps", help="Give each phrase of speech its time.")] = False,
) -> None:
    """Run each model once over the data. Repeat it to finish. A recording as DATA gains models, or new scores."""
    show_recording(sf.record(**o.as_arguments(locals())))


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
    fields: o.Fields = None,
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

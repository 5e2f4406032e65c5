"""`record`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import smallfirst as sf
from smallfirst.cli import options as o
from smallfirst.cli.printing import show_recording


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

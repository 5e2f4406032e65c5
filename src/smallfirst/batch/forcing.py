"""`record --teacher-force` and `--ensemble`."""

from dataclasses import asdict

import pyarrow as pa

from smallfirst.core.progress import progress
from smallfirst.engines.base import Hardware
from smallfirst.recording.manifest import Model
from smallfirst.recording.tables import SCHEMAS, aligned, examples_of
from smallfirst.recording.writer import Writer


def force_model(writer: Writer, model: Model, hardware: Hardware) -> None:
    """Store the model's uncertainty along each reference or, without --teacher-force, along its own output."""
    from smallfirst.engines.transformers.forcing import teacher_force

    assert model.forcing
    examples = writer.table("examples")
    if model.forcing.along == "reference":
        answers = [several[0] if several else None for several in examples["references"].to_pylist()]
    else:
        answers = writer.outputs(model, examples).values("text")
    done = aligned(writer.table(model.uncertainty), "case", examples["case"])["case"].is_valid().to_pylist()
    rows = [row for row, answer in enumerate(answers) if answer is not None and not done[row]]
    if not rows:
        return
    missing = examples.take(rows)
    cases = missing["case"].to_pylist()
    batches = teacher_force(
        model.forcing.members, list(examples_of(missing)), [answers[row] or "" for row in rows], hardware
    )
    with progress(f"Teacher forcing {model.name}", len(rows)) as advance:
        for batch in batches:
            found = [{"case": cases[position], **asdict(values)} for position, values in batch]
            writer.append(model.uncertainty, pa.Table.from_pylist(found, schema=SCHEMAS["uncertainty"]))
            advance(len(batch))
    writer.merge(model.uncertainty)

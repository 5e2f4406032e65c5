"""`record --teacher-force` and `--ensemble`."""

from dataclasses import asdict

import pyarrow as pa

from smallfirst.core.progress import progress
from smallfirst.engines.base import Hardware
from smallfirst.recording.lookup import lookup
from smallfirst.recording.manifest import Model
from smallfirst.recording.parts import SCHEMAS, examples_of
from smallfirst.recording.writer import Writer

CHUNK = 16384  # examples for which the models are loaded once


def force_model(writer: Writer, model: Model, hardware: Hardware) -> None:
    """Store the model's uncertainty along each reference or, without --teacher-force, along its own output."""
    from smallfirst.engines.forcing import teacher_force

    assert model.forcing
    done = lookup(writer, model.uncertainty, ["case"], lambda: True)
    texts = (
        lookup(writer, model.outputs, ["key", "text"], lambda text: text) if model.forcing.along == "output" else None
    )
    for examples in writer.chunks("examples", rows=CHUNK):
        references = [several[0] if several else None for several in examples["references"].to_pylist()]
        answers, cases = texts.get(examples["key"].to_pylist()) if texts else references, examples["case"].to_pylist()
        if not (rows := [row for row, known in enumerate(done.get(cases)) if answers[row] is not None and not known]):
            continue
        missing = list(examples_of(examples.take(rows)))
        with progress(f"Teacher forcing {model.name}", len(rows)) as advance:
            for batch in teacher_force(model.forcing.members, missing, [answers[row] or "" for row in rows], hardware):
                forced = [{"case": cases[rows[position]], **asdict(values)} for position, values in batch]
                writer.append(model.uncertainty, pa.Table.from_pylist(forced, schema=SCHEMAS["uncertainty"]))
                advance(len(batch))
    writer.merge(model.uncertainty)

"""`record --teacher-force` and `--ensemble`."""

from dataclasses import asdict
from itertools import islice

import pyarrow as pa

from smallfirst.core.progress import progress
from smallfirst.engines.base import Hardware
from smallfirst.recording.beside import Beside
from smallfirst.recording.manifest import Model
from smallfirst.recording.parts import SCHEMAS, examples_of
from smallfirst.recording.writer import Writer

CHUNK = 16384  # examples for which the models are loaded once


def force_model(writer: Writer, model: Model, hardware: Hardware) -> None:
    """Store the model's uncertainty along each reference or, without --teacher-force, along its own output."""
    from smallfirst.engines.forcing import teacher_force

    assert model.forcing
    done = Beside(writer, model.uncertainty, ["case"]).rows("case")
    texts = Beside(writer, model.outputs, ["key", "text"]).rows("text") if model.forcing.along == "output" else None
    for examples in writer.chunks("examples", rows=CHUNK):
        size = len(examples)
        given = islice(texts, size) if texts else examples["references"].to_pylist()
        answers = [several[0] if several else None for several in given]
        cases = examples["case"].to_pylist()
        rows = [row for row, (known,) in enumerate(islice(done, size)) if answers[row] is not None and not known]
        if not rows:
            continue
        missing = list(examples_of(examples.take(rows)))
        with progress(f"Teacher forcing {model.name}", len(rows)) as advance:
            for batch in teacher_force(model.forcing.members, missing, [answers[row] or "" for row in rows], hardware):
                forced = [{"case": cases[rows[position]], **asdict(values)} for position, values in batch]
                writer.append(model.uncertainty, pa.Table.from_pylist(forced, schema=SCHEMAS["uncertainty"]))
                advance(len(batch))
    writer.merge(model.uncertainty)

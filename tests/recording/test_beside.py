"""Reading a recording a chunk at a time."""

import numpy as np
import pytest

from smallfirst.core import disk_sort
from smallfirst.core.example import Example
from smallfirst.core.output import Output
from smallfirst.recording.aligned_tables import AlignedTable
from smallfirst.recording.missing_outputs import MissingOutputs
from smallfirst.recording.parquet_parts import examples_table, outputs_table
from smallfirst.recording.writer import new_model, writing


@pytest.mark.parametrize("run_bytes", [2000, 2**20])
def test_each_example_meets_its_latest_output_and_the_rest_are_missing_once(tmp_path, monkeypatch, run_bytes):
    monkeypatch.setattr(disk_sort, "RUN_BYTES", run_bytes)
    random = np.random.default_rng(0)
    examples = [Example(id=str(row), prompt=str(number)) for row, number in enumerate(random.integers(0, 200, 400))]
    answered = [examples[row] for row in random.integers(0, 400, 150)]
    latest = {example.prompt: str(turn) for turn, example in enumerate(answered)}
    model = new_model("m", 0)
    with writing(tmp_path / "r") as writer:
        for start in range(0, 400, 50):
            writer.append("examples", examples_table(examples[start : start + 50]))
        for start in range(0, 150, 30):
            turns = range(start, start + 30)
            keys = [answered[turn].key for turn in turns]
            writer.append(model.outputs, outputs_table(keys, [Output(str(turn)) for turn in turns]))
        texts = [text for (text,) in AlignedTable(writer, model.outputs, ["key", "text"]).rows("text")]
        missing = MissingOutputs(writer, model, embeddings=False)
        prompts = [example.prompt for example in missing]
    assert texts == [latest.get(example.prompt) for example in examples]
    assert sorted(prompts) == sorted({example.prompt for example in examples} - latest.keys())
    assert len(missing) == len(prompts)

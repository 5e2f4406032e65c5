"""Lines that are imported many at once give the recording that they give one by one."""

import json
import random

import pytest

import smallfirst as sf
from smallfirst.batch import import_sources
from smallfirst.recording.recording import Reader
from tests.support.helpers import write_lines

OF_A_LINE = {
    "id": ["x", " y ", "", 5, None, "2"],
    "prompt": ["é\u2028", " ", "", 3, None],
    "split": ["test", "Test.", None],
    "group": ["g", " ", 1],
    "references": [["a", "b"], [" "], [], None, "a"],
    "input_hash": ["0" * 32, "0" * 32 + "\n"],
    "metric": ["exact"],
    "note": ["n"],
}
OF_AN_OUTPUT = {
    "text": ["", None, 7],
    "logprobs": [[], [-9999], [1e-7], [0.5], [0], None],
    "tokens": [["a"], ["a", "b"], []],
    "entropies": [[0.1], [-1]],
    "quality": [0.5, 2, None, True],
    "value": [40, 1],
    "weight": [3, 0],
    "cost": [0, None, -1, "0,5"],
    "input_tokens": [3, 2.0, -1],
    "error": ["down"],
}


def lines_with_oddities(draw):
    """Two keys get an odd value, each in one line or in all."""
    lines = [
        {"id": f"q{n}", "prompt": f"p{n}", "outputs": {"m": {"text": "a", "logprobs": [-n], "quality": n % 2}}}
        for n in range(9)
    ]
    for _ in range(2):
        odd = draw.choice([OF_A_LINE, OF_AN_OUTPUT])
        key = draw.choice(list(odd))
        value = draw.choice(odd[key])
        for line in draw.choice([lines, [draw.choice(lines)]]):
            (line if odd is OF_A_LINE else line["outputs"]["m"])[key] = value
    return lines


def outcome(file, out):
    try:
        recording = sf.import_(file, out, costs={"m": 2})
    except sf.SmallfirstError as error:
        return str(error)
    reader = Reader(out)
    tables = {name: reader.table(name).to_pylist() for name in reader.manifest.tables}
    for row in tables["examples"]:
        row["columns"] = json.loads(row["columns"])
    return tables, reader.manifest.scoring, recording.errors, recording.first_error


@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 200), marks=pytest.mark.slow)])
def test_both_ways_agree(tmp_path, monkeypatch, seeds):
    monkeypatch.setattr(import_sources, "BLOCK_CHARACTERS", 600)
    regular_block = import_sources.regular_block
    blocks = []
    for seed in seeds:
        file = write_lines(tmp_path / f"{seed}.jsonl", lines_with_oddities(random.Random(seed)))
        monkeypatch.setattr(import_sources, "regular_block", lambda *_: None)
        expected = outcome(file, tmp_path / f"slow{seed}")
        monkeypatch.setattr(
            import_sources, "regular_block", lambda *given: blocks.append(regular_block(*given)) or blocks[-1]
        )
        assert outcome(file, tmp_path / f"quick{seed}") == expected, seed
    assert 0.15 < sum(map(bool, blocks)) / len(blocks) < 0.85

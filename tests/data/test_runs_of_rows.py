"""Rows are read many at a time, and give what they would one by one."""

import json
import random

import pytest

from smallfirst.data import row_to_example, text_files
from smallfirst.data.presets import Preset
from smallfirst.data.row_to_example import BadRow, stream_rows
from smallfirst.data.template import Shot, Template

ODD_FIELDS = [
    {"prompt": " "},
    {"prompt": 3.5, "topic": ["a", 1]},
    {"prompt": None, "messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]},
    {"prompt": "%s {topic} \U0001f600"},
    {"topic": None},
    {"id": "row 1"},
    {"id": " "},
    {"Split": "Test."},
    {"reference": {"a": 1}},
    {"reference": ["a", "b"]},
]
ODD_LINES = [
    "",
    "[1]",
    '{"prompt": "cut',
    '{"prompt": NaN}',
    '{"prompt": "\\ud800", "topic": "a"}',
    '{"prompt": "\\udc00", "topic": "a"}',
    '\ufeff{"prompt": "joined", "topic": "a"}',
    '{"prompt": "\0"}',
    '{"prompt": "a", "topic": ' + "[" * 65 + "]" * 65 + "}",
    json.dumps({"prompt": "long " * 100, "topic": "a"}),
]
TEMPLATES = [
    Template(),
    Template(text="{Topic}: {prompt} %s", shots=(Shot(prompt="Why?", answer="So."),)),
    Template(text="{start}", cut_last_word="prompt"),
]


def drawn_line(numbers, number):
    row = {"id": f"row {number}", "prompt": f"Is {number} odd?", "topic": "abc"[number % 3]}
    if number and numbers.random() < 0.01:
        return numbers.choice(ODD_LINES)
    return json.dumps(row | (numbers.choice(ODD_FIELDS) if numbers.random() < 0.02 else {}))


def read(path, template, task, group):
    return [
        (row.where, example, None if isinstance(example, BadRow) else example.input_hash)
        for row, example in stream_rows(path, template, task, group)
    ]


@pytest.mark.parametrize("template", TEMPLATES)
def test_both_ways_agree(tmp_path, monkeypatch, template):
    monkeypatch.setattr(text_files, "MAX_ROW_SIZE", 400)
    monkeypatch.setattr(row_to_example, "TOGETHER", 40)
    path = tmp_path / "rows.jsonl"
    bad = 0
    for seed in range(12):
        numbers = random.Random(seed)
        path.write_text("\n".join(drawn_line(numbers, number) for number in range(300)))
        asked = (path, template, *numbers.choice([(None, None), (Preset(), "topic")]))
        together = read(*asked)
        with monkeypatch.context() as alone:
            alone.setattr(row_to_example, "TOGETHER", 1)
            alone.setattr(Template, "prompts", lambda *_: None)
            assert together == read(*asked), seed
        bad += sum(isinstance(example, BadRow) for _, example, _ in together)
    assert 20 < bad < 100


def test_a_long_line_costs_only_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_ROW_SIZE", 10)
    path = tmp_path / "lines.txt"
    path.write_bytes(b"a\r\n" + b"b" * 50 + b"\n123456789\n1234567890\nc\x0cd\n" + b"e" * 11)
    lines = list(text_files.checked_lines(path, None))
    assert [text for _, text, _ in lines] == ["a\n", "", "123456789\n", "", "c\x0cd\n", ""]
    assert [where for where, _, problem in lines if problem] == [f"{path}, line {number}" for number in (2, 4, 6)]

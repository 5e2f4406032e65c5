"""Files as people save them give the same examples as clean ones."""

import json

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from smallfirst import SmallfirstError
from smallfirst.data.presets import Preset, preset, presets
from smallfirst.data.row_to_example import add_shots, pick_shots, read_examples, sample
from smallfirst.data.template import Template
from tests.support.helpers import SHARED, needs_shared_data, write_lines

EXPECTED = [("a", 'Say "hi", {name}\nnow', ("007",)), ("b", "Café; or tea?", ("3.00",)), ("c", "Missing?", ("NA",))]
RECORDS = [{"id": id, "prompt": prompt, "reference": reference} for id, prompt, (reference,) in EXPECTED]
CSV = 'id,prompt,reference\na,"Say ""hi"", {name}\nnow",007\nb,Café; or tea?,3.00\nc,Missing?,NA\n'
SEMICOLONS = 'id;prompt;reference\na;"Say ""hi"", {name}\nnow";007\nb;"Café; or tea?";3.00\nc;Missing?;NA\n'


def read(data, template=None, reference=None, encoding=None):
    examples = read_examples(data, Template(text=template), Preset(reference=reference), encoding=encoding)
    return [(example.id, example.prompt, example.references) for example in examples]


def saved(tmp_path, name, text, encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return tmp_path / name


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("clean.csv", CSV),
        ("windows.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("semicolons.csv", SEMICOLONS),
        ("excel-hint.csv", "sep=;\n" + SEMICOLONS),
        ("tabs.tsv", SEMICOLONS.replace(";", "\t").replace("Café\t", "Café;")),
        ("title.csv", "Prompt\nExported on 3 May, 2026\n,,\n" + CSV),
        ("header.csv", CSV.replace("id,prompt,reference", " ID , Prompt,REFERENCE ")),
        ("empty-rows.csv", CSV.replace("\nb", "\n\n,,\nb") + "\n\n"),
        ("spaces.csv", CSV.replace("c,Missing?,", 'c, "Missing?" , ')),
        ("lines.jsonl", "\n\n".join(map(json.dumps, RECORDS)).replace('"3.00"', "3.00")),
        ("list.json", json.dumps(RECORDS, indent=1)),
        ("wrapped.json", json.dumps({"version": 1, "data": RECORDS})),
    ],
)
def test_every_spelling_reads_alike(tmp_path, name, text):
    assert read(saved(tmp_path, name, text)) == EXPECTED


def test_parquet_xlsx_and_python_values(tmp_path):
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "a.parquet")
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    for row in [["Tickets"], [], ["Id", "Prompt", "Reference"], *(record.values() for record in RECORDS)]:
        sheet.append(list(row))
    sheet["C4"], sheet["C5"] = 7, 3
    sheet["C4"].number_format, sheet["C5"].number_format = "000", "0.00"
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.parquet") == read(tmp_path / "a.xlsx") == read(RECORDS) == EXPECTED


def test_commas_and_quotes_are_text_where_they_cannot_be_syntax(tmp_path):
    prompts = ["Hello, you", '"Hi" she said', "Thanks", "Be kind, prompt, brief"]
    lines = "\n".join(prompts)
    for name, text in [("a.txt", lines), ("a.csv", f"prompt\n{lines}"), ("a.tsv", f"prompt\tx\n{lines}")]:
        assert [prompt for _, prompt, _ in read(saved(tmp_path, name, text))] == prompts


def test_another_encoding_is_named_and_then_read(tmp_path):
    path = saved(tmp_path, "a.csv", CSV, "cp1252")
    with pytest.raises(SmallfirstError, match="--encoding"):
        read(path)
    assert read(path, encoding="cp1252") == EXPECTED


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("Q: {Q text} {meta.lang}", "Q: {meta} fr"),
        ('{q_text} as {"a": {"b": 1}}', '{meta} as {"a": {"b": 1}}'),
        ("{{q_text}} {q_text}", "{q_text} {meta}"),
    ],
)
def test_templates(template, prompt):
    row = {"q_text": "{meta}", "meta": {"lang": "fr"}, "answers": [{"text": "x"}, {"text": "y"}]}
    assert read([row], template, "answers.text") == [("1", prompt, ("x", "y"))]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": \n', "a.jsonl, line 2: this is not valid JSON"),
        ("a.jsonl", '{"question": "a"}', "line 1: there is no column 'prompt'.*'question'.*--template"),
        ("a.jsonl", '{"id": 1, "prompt": "a"}\n{"id": "1", "prompt": "b"}', "line 2: duplicate id '1'"),
        ("a.jsonl", '{"prompt": " "}', "line 1: the prompt is empty"),
        ("a.jsonl", '{"prompt": "\\ud83d"}', "half of a character"),
        ("a.jsonl", '{"messages": "hello"}', "'messages' is not a JSON list"),
        ("a.jsonl", '{"prompt": ' + "[" * 70 + "]" * 70 + "}", "nested more than 64"),
        ("a.jsonl", "[" * 100_000, "nested more than 64"),
        ("a.jsonl", "\n\n", "is empty"),
        ("a.csv", "", "is empty"),
        ("a.csv", "question,answer\na,b\n", "no column 'prompt'.*'question', 'answer'"),
        ("a.csv", "prompt,reference\na,b\nc,d,e\n", "line 3: it has 3 cells and the header has 2"),
        ("a.csv", 'prompt,reference\n"a,b\nc,d\n', "line 2: a quote opens here"),
        ("a.csv", "prompt,Prompt\na,b\n", "two columns are named 'prompt'"),
        ("a.xlsx", "prompt", "not an xlsx workbook"),
        ("a.parquet", "prompt", "not a whole Parquet file"),
        ("a.doc", "prompt", "Cannot tell the format"),
    ],
    ids=range(17),
)
def test_bad_files_name_the_place_and_the_cause(tmp_path, name, text, message):
    with pytest.raises(SmallfirstError, match=message):
        read(saved(tmp_path, name, text))


def test_a_line_past_the_limit_is_refused(tmp_path):
    with pytest.raises(SmallfirstError, match="line 1: it has over 16,777,216 characters"):
        read(saved(tmp_path, "a.txt", "x" * (2**24 + 1)))


def test_a_sample_is_seeded_and_grows_by_adding():
    examples = read_examples([f"prompt {number}" for number in range(200)], Template(), Preset())
    few, more = sample(examples, 10, 0), sample(examples, 50, 0)
    assert {one.id for one in few} < {one.id for one in more}
    assert examples[:10] != few != sample(examples, 10, 1)


def test_shots_come_from_train_rows_and_are_never_scored():
    rows = [
        {"prompt": f"p{n % 10}", "reference": f"r{n % 10}", "split": " Test." if n % 10 > 1 else ""} for n in range(20)
    ]
    examples = read_examples(rows[:10], Template(), Preset())
    template = Template(shots=pick_shots(examples, 2, 0))
    shown = list(add_shots(read_examples(rows, Template(), Preset()), template))
    assert [example.prompt for example in shown] == [f"p0 r0\n\np1 r1\n\np{n}" for n in range(2, 10)] * 2


def with_preset(name, data):
    task = preset(name)
    return read_examples(data, Template(text=task.template, cut_last_word=task.cut_last_word), task)


@needs_shared_data
@pytest.mark.parametrize("name", presets())
def test_each_preset_reads_its_data_set(name, tmp_path):
    files = {"wmt-de-fr": "wmt19_de_fr", "wmt-en-fr": "wmt14_fr_en", "wmt-fr-en": "wmt14_fr_en"}
    lines = (SHARED / f"{files.get(name, name.replace('-', '_'))}.jsonl").read_bytes().splitlines(True)[:100]
    (tmp_path / "rows.jsonl").write_bytes(b"".join(lines))
    examples = with_preset(name, tmp_path / "rows.jsonl")
    assert len(presets()) == 18
    assert len(examples) == 100
    assert all(example.references for example in examples)
    if preset(name).labels:
        assert all(f"- {example.references[0]}" in example.prompt for example in examples)


def test_presets_derive_answers_and_pick_a_language():
    [lambada] = with_preset("lambada", [{"text": "She fed the cat"}])
    assert (lambada.prompt.splitlines()[0], lambada.references) == ("She fed the _", ("cat",))
    rows = [
        {"id": id, "context": "c", "question": "q", "answers": {"text": ["a"]}} for id in ("finnish-1", "swahili-1")
    ]
    assert [example.id for example in with_preset("tydiqa-sw", rows)] == ["swahili-1"]


@pytest.mark.slow
def test_hub_data_sets_keep_their_splits(tmp_path):
    (tmp_path / "set").mkdir()
    for split, label in (("train", 0), ("validation", 2), ("test", -1)):
        write_lines(tmp_path / "set" / f"{split}.jsonl", [{"premise": split, "hypothesis": "h", "label": label}])
    both = with_preset("mnli", f"hf:{tmp_path / 'set'}")
    assert [(one.split, one.references) for one in both] == [("train", ("yes",)), ("test", ("no",))]
    assert [one.references for one in with_preset("mnli", f"hf:{tmp_path / 'set'}@test")] == [()]


def test_several_references_in_an_array_or_a_cell():
    for references in (np.array(["Paris", "Lutetia"]), '["Paris", "Lutetia"]'):
        assert read([{"prompt": "p", "references": references}])[0][2] == ("Paris", "Lutetia")
    with pytest.raises(SmallfirstError, match=r"'aliases'.*--reference answer.FIELD"):
        read([{"prompt": "p", "answer": {"aliases": ["a"]}}], reference="answer")

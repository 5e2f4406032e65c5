"""Whatever a file holds, a reader gives rows or a message and no other exception, and what is sound is read."""

import io
import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import smallfirst as sf
from smallfirst.data.failed_rows import FailedRows
from smallfirst.data.presets import Preset
from smallfirst.jobs.record.record_inputs import RecordInputs
from smallfirst.recording.exchange_reader import ExchangeOutput
from smallfirst.recording.parquet_parts import examples_table
from tests.support.helpers import read_lines

# FUZZ=50 tries fifty times as many, and other ones each time.
TIMES = int(os.environ.get("FUZZ", 1))
fuzz = settings(max_examples=60 * TIMES, deadline=None, derandomize=TIMES == 1, database=None)
FORMATS = Path(__file__).parents[1] / "formats" / "1"
ROWS = [{"id": "1", "prompt": 'a, "b"\nc', "reference": "007"}, {"id": "2", "prompt": "é {x}", "reference": "NA"}]
KEYS = ["id", "prompt", "messages", "audio", "tools", "response_format", "reference", "references", "split", "group"]
OTHER_KEYS = ["role", "content", "path", "function", "name", "arguments", "body", "model", "choices", "message"]

plain = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=5)
    | st.sampled_from([10**400, "0,5", "\ud800", "user"])
)
values = st.recursive(
    plain,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(OTHER_KEYS), inner, max_size=3),
    max_leaves=6,
)
edits = st.lists(
    st.tuples(
        st.floats(0, 1), st.integers(0, 4), st.binary(max_size=3) | st.sampled_from([b'"', b"\r", b"\n", b";", b"\\"])
    ),
    max_size=4,
)


def edited(content, changes):
    for place, removed, added in changes:
        at = int(place * len(content))
        content = content[:at] + added + content[at + removed :]
    return content


def sample(suffix):
    file = io.BytesIO()
    if suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(ROWS), file)
    elif suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in ([*ROWS[0]], *(list(row.values()) for row in ROWS)):
            book.active.append(row)
        book.save(file)
    texts = {".csv": 'id,prompt,reference\n1,"a, ""b""\nc",007\n2,é,NA\n', ".json": json.dumps(ROWS), ".txt": "a\nb\n"}
    return file.getvalue() or texts.get(suffix, "\n".join(map(json.dumps, ROWS))).encode()


def prompts_in(name, content):
    """None where the file is refused."""
    with tempfile.TemporaryDirectory() as folder, suppress(sf.SmallfirstError):
        (Path(folder) / name).write_bytes(content)
        examples = RecordInputs(Path(folder) / name, Preset(), None, None, None, FailedRows())
        return examples_table(list(examples))["prompt"].to_pylist()
    return None


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".json", ".txt", ".parquet", ".xlsx"])
@fuzz
@given(edits)
@example([])
def test_a_damaged_file(suffix, changes):
    whole = sample(suffix)
    prompts = prompts_in(f"data{suffix}", damaged := edited(whole, changes))
    assert prompts != []
    if damaged == whole:
        assert prompts == {".txt": ["a", "b"], ".csv": [ROWS[0]["prompt"], "é"]}.get(
            suffix, [r["prompt"] for r in ROWS]
        )


@pytest.mark.slow
@fuzz
@given(st.lists(st.dictionaries(st.sampled_from(KEYS), values, max_size=4), max_size=3))
def test_rows_of_any_shape_cost_only_themselves(rows):
    lines = [{"id": "the first", "prompt": "sound"}, *rows, {"id": "the last", "prompt": "sound too"}]
    first, *_, last = prompts_in("data.jsonl", "\n".join(map(json.dumps, lines)).encode())
    assert (first, last) == ("sound", "sound too")


outputs = st.dictionaries(st.sampled_from(list(ExchangeOutput.model_fields)), values, max_size=2)
extras = st.dictionaries(
    st.sampled_from([*KEYS, "metric", "agreement_with", "input_hash", "custom_id", "response"]), values, max_size=2
)


@pytest.mark.slow
@fuzz
@given(st.lists(st.tuples(extras, outputs, st.text(max_size=2)), min_size=1, max_size=3))
def test_an_import_of_any_shape(lines):
    sound = {"id": "sound", "references": ["b"], "outputs": {"l": {"text": "b"}}}
    rows = [more | {"outputs": {name: {"text": "a"} | output, "l": {"text": "b"}}} for more, output, name in lines]
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder) / "in.jsonl").write_text("\n".join(map(json.dumps, [sound, *rows])))
        recording = sf.import_(file, Path(folder) / "r")
        sf.export(recording, out := Path(folder) / "out.jsonl")
        exported = read_lines(out)
        assert (exported[0]["id"], len(exported), len(recording) + recording.errors) == (
            "sound",
            len(recording),
            1 + len(rows),
        )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["recording", "cascade"])
@fuzz
@given(st.floats(0, 1, exclude_max=True), edits)
@example(0, [])
def test_a_damaged_stored_folder_is_refused_or_decides_as_before(kind, which, changes):
    expected = json.loads((FORMATS / "expected.json").read_text())["deferred"]
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(FORMATS, Path(folder) / "copy")
        files = sorted(path for path in (copy / kind).rglob("*") if path.is_file())
        file = files[int(which * len(files))]
        whole = file.read_bytes()
        file.write_bytes(edited(whole, changes))
        with suppress(*[sf.SmallfirstError] * (file.read_bytes() != whole)):
            assert sf.check(copy / "cascade", copy / "recording").deferred == expected

"""Whatever a file holds, a reader gives rows or a message, and no other exception."""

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
from hypothesis import given, settings
from hypothesis import strategies as st

import smallfirst as sf
from smallfirst.batch.intake import Intake
from smallfirst.data.failures import Failures
from smallfirst.data.presets import Preset
from smallfirst.recording.exchange import Exchanged
from smallfirst.recording.parts import examples_table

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


def read(name, content):
    with tempfile.TemporaryDirectory() as folder, suppress(sf.SmallfirstError):
        (Path(folder) / name).write_bytes(content)
        examples = Intake(Path(folder) / name, Preset(), None, None, None, Failures())
        assert examples_table(list(examples))


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".json", ".txt", ".parquet", ".xlsx"])
@fuzz
@given(edits)
def test_a_damaged_file(suffix, changes):
    read(f"data{suffix}", edited(sample(suffix), changes))


@pytest.mark.slow
@fuzz
@given(st.lists(st.dictionaries(st.sampled_from(KEYS), values, max_size=4), max_size=3))
def test_rows_of_any_shape(rows):
    read("data.jsonl", "\n".join(map(json.dumps, rows)).encode())


outputs = st.dictionaries(st.sampled_from(list(Exchanged.model_fields)), values, max_size=2)
extras = st.dictionaries(
    st.sampled_from([*KEYS, "metric", "agreement_with", "input_hash", "custom_id", "response"]), values, max_size=2
)


@pytest.mark.slow
@fuzz
@given(st.lists(st.tuples(extras, outputs, st.text(max_size=2)), min_size=1, max_size=3))
def test_an_import_of_any_shape(lines):
    with tempfile.TemporaryDirectory() as folder, suppress(sf.SmallfirstError):
        file = Path(folder) / "in.jsonl"
        rows = (more | {"outputs": {name: {"text": "a"} | output, "l": {"text": "b"}}} for more, output, name in lines)
        file.write_text("\n".join(map(json.dumps, rows)))
        recording = sf.import_(file, Path(folder) / "r")
        sf.export(recording, file)
        assert len(file.read_bytes().splitlines()) == len(recording)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["recording", "cascade"])
@fuzz
@given(st.floats(0, 1, exclude_max=True), edits)
def test_a_damaged_stored_folder(kind, which, changes):
    with tempfile.TemporaryDirectory() as folder, suppress(sf.SmallfirstError):
        copy = shutil.copytree(FORMATS, Path(folder) / "copy")
        files = sorted(path for path in (copy / kind).rglob("*") if path.is_file())
        file = files[int(which * len(files))]
        file.write_bytes(edited(file.read_bytes(), changes))
        assert sf.check(copy / "cascade", copy / "recording").quality <= 1

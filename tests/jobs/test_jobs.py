"""Long jobs: tables, pipes, kills and full disks."""

import csv
import json
import resource
import signal
import subprocess
from functools import partial

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import smallfirst as sf
from smallfirst.recording import writer
from smallfirst.recording.parquet_parts import SCHEMAS
from smallfirst.recording.reader import RecordingReader
from smallfirst.recording.replay import load_replay
from tests.support.fake_engine import sums
from tests.support.helpers import cli, eventually, read_lines, write_lines
from tests.support.jobs import INSTANT, instant_cascade, killed_runs, write_prompts
from tests.support.serving import sums_cascade

pytestmark = pytest.mark.slow

NOTES = ["=1+1", "+A1", "@SUM(1)", "-2+3", " =x", "-5", "007", 'a,"b"\nc', "bell\a _x0041_", "é"]


@pytest.fixture
def cascade(tmp_path, fake):
    return sf.fit(sf.record(sums(300), ["fake:small", "fake:large"], tmp_path / "r"), keep=0.9)


@pytest.fixture(scope="module")
def instant(tmp_path_factory):
    return instant_cascade(tmp_path_factory.mktemp("instant"))


def table(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    if path.suffix == ".xlsx":
        header, *rows = openpyxl.load_workbook(path).active.iter_rows()
        assert not [cell for row in (header, *rows) for cell in row if cell.data_type == "f"]
        values = (
            [openpyxl.utils.escape.unescape(c.value) if c.data_type == "s" else c.value for c in row] for row in rows
        )
        return [dict(zip((cell.value for cell in header), row, strict=True)) for row in values]
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter="," if path.suffix == ".csv" else "\t"))


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".parquet", ".xlsx"])
def test_a_table_carries_the_columns_and_holds_no_formula(tmp_path, cascade, fake, suffix):
    rows = [{"prompt": f"{n} + 1", "text": note, "=head": 1} for n, note in enumerate(NOTES)] + [{"prompt": ""}]
    expected = read_lines(sf.run(cascade, rows, tmp_path / "out.jsonl", carry=True).path)
    assert (sf.run(cascade, rows, tmp_path / f"out{suffix}", carry=True).errors, expected[0]["text"]) == (
        1,
        "=1+1",
    )
    *found, failed = table(tmp_path / f"out{suffix}")
    quoted = 5 * (suffix in (".csv", ".tsv"))
    assert [row["text"] for row in found] == [f"'{one}" for one in NOTES[:quoted]] + NOTES[quoted:]
    assert [(row["answer"], float(row["score"])) for row in found] == [
        (one["answer"], pytest.approx(one["score"])) for one in expected[:-1]
    ]
    assert "the prompt is empty" in failed["error"]
    fake.calls.clear()
    sf.run(cascade, rows, tmp_path / f"out{suffix}", carry=True)
    assert not fake.calls
    with pytest.raises(sf.SmallfirstError, match="other flags"):
        sf.run(cascade, rows, tmp_path / f"out{suffix}")
    (tmp_path / f"out{suffix}").unlink()
    assert sf.run(cascade, rows[:2], tmp_path / f"out{suffix}").rows == 2


def test_a_table_never_replaces_a_users_file_or_cuts_a_text(tmp_path, cascade):
    (tmp_path / "mine.csv").write_text("mine")
    with pytest.raises(sf.SmallfirstError, match="no earlier run made it"):
        sf.run(cascade, ["1"], tmp_path / "mine.csv")
    with pytest.raises(sf.SmallfirstError, match="row 2, which has a text of over 32,767"):
        sf.run(cascade, [{"prompt": "1", "note": "x" * 40_000}], tmp_path / "out.xlsx", carry=True)
    assert len(table(tmp_path / "out.xlsx.csv")[0]["note"]) == 40_000
    sf.run(cascade, ["1"], tmp_path / "out.csv").path.write_text("my notes")
    with pytest.raises(sf.SmallfirstError, match="has been edited"):
        sf.run(cascade, ["1", "2"], tmp_path / "out.csv")


def test_carried_numbers_keep_their_spelling(tmp_path, cascade):
    (tmp_path / "in.jsonl").write_text('{"prompt": "1", "a": [3.00, 1.5, NaN], "b": {"c": 7}}')
    [line] = read_lines(sf.run(cascade, tmp_path / "in.jsonl", tmp_path / "out.jsonl", carry=True).path)
    assert (line["a"], line["b"]) == (["3.00", 1.5, None], {"c": 7})


def test_a_stop_while_failed_rows_are_tried_again_keeps_those_that_were_done(tmp_path, cascade, fake):
    sf.run(cascade, ["1", *["refuse"] * 1500], tmp_path / "out.jsonl")
    mended = [f"{n}" for n in range(1, 1502)]
    fake.calls.clear()
    fake.fail_after = 1300  # within the second window
    with pytest.raises(KeyboardInterrupt):
        sf.run(cascade, mended, tmp_path / "out.jsonl")
    fake.calls, fake.fail_after = [], None
    assert sf.run(cascade, mended, tmp_path / "out.jsonl").errors == 0
    assert sum(model == "small" for model, _ in fake.calls) == 1500 - 1024
    assert read_lines(tmp_path / "out.jsonl") == read_lines(sf.run(cascade, mended, tmp_path / "whole.jsonl").path)


def test_run_stops_when_a_server_stays_down(tmp_path, upstream):
    cascade = sums_cascade(tmp_path, upstream.url)
    with pytest.raises(sf.SmallfirstError, match="384 failures in a row"):
        sf.run(cascade, [f"{n} small:500" for n in range(1000)], tmp_path / "out.jsonl")
    assert len(read_lines(tmp_path / "out.jsonl")) == 384


def test_small_appends_do_not_copy_the_large_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "TIERS", (8, 512))
    monkeypatch.setattr(writer, "MERGE_AT", 4)
    copied, write = [], writer._write_part
    monkeypatch.setattr(writer, "_write_part", lambda *given: copied.append(write(*given)) or copied[-1])
    with writer.writing(tmp_path / "r") as recording:
        for number in range(100):
            recording.append("quality/m", pa.Table.from_pylist([{"case": str(number)}], SCHEMAS["quality"]))
    assert (recording.table("quality/m")["case"].to_pylist(), sum(copied) < 600) == ([*map(str, range(100))], True)


def test_importing_again_removes_nothing_but_the_same_import(tmp_path):
    lines = [{"outputs": {"s": {"quality": 1}}}, {}]
    sf.import_(write_lines(tmp_path / "january.jsonl", lines), tmp_path / "r")
    with pytest.raises(sf.SmallfirstError, match="another recording"):
        sf.import_(write_lines(tmp_path / "february.jsonl", lines[:1]), tmp_path / "r")
    (tmp_path / "r" / "report.html").touch()
    assert len(sf.import_(tmp_path / "january.jsonl", tmp_path / "r")) == 1
    assert (tmp_path / "r" / "report.html").exists()


def test_a_pipe_answers_each_line_as_it_comes(instant):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*INSTANT, "run", instant, "-", "-o", "-"], text=True, **pipes) as process:
        for line, key in (('{"prompt": "1 + 2"}', "answer"), ("{", "error"), ('{"prompt": "3"}', "answer")):
            print(line, file=process.stdin, flush=True)
            assert key in json.loads(process.stdout.readline())
        out, err = process.communicate()
    assert (process.returncode, out, "has 3 rows" in err) == (2, "", True)


def test_kills_ctrl_c_and_a_full_disk_lose_and_repeat_no_row(instant, tmp_path):
    data, out = write_prompts(tmp_path / "in.jsonl", 30_000), tmp_path / "out.jsonl"
    command = [*INSTANT, "run", instant, data, "-o", out]
    full = subprocess.run(
        command,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)),
    )
    assert (full.returncode, out.stat().st_size, "repeat the command" in full.stderr) == (2, 50_000, True)
    # A test run in the background inherits an ignored Ctrl-C.
    hears = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=hears) as process:
        eventually(lambda: out.stat().st_size > 50_000)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[1]
    assert killed_runs(instant, data, out, kills=3) > 0
    subprocess.run([*command[:-1], tmp_path / "whole.jsonl"], check=True, capture_output=True)
    assert out.read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


def test_record_goes_on_without_bad_rows_and_takes_them_once_mended(tmp_path, fake):
    rows = [*sums(5), {"id": "a", "prompt": ""}, {"id": "b", "prompt": "refuse"}, {"id": "c", "prompt": "1 large only"}]
    command = ["record", tmp_path / "in.jsonl", "-m", "fake:small", "-m", "fake:large", "-o", tmp_path / "r"]
    write_lines(tmp_path / "in.jsonl", rows)
    result = cli(*command)
    assert (result.status, "2 of the rows failed" in result.err, "line 6" in result.err) == (2, True, True)
    assert [line["id"] for line in read_lines(tmp_path / "r" / "errors.jsonl")] == ["a", "b"]
    write_lines(tmp_path / "in.jsonl", [*sums(5), {"id": "a", "prompt": "2"}, {"id": "b", "prompt": "3"}])
    assert (cli(*command).status, (tmp_path / "r" / "errors.jsonl").exists()) == (0, False)


def test_a_line_that_is_too_long_is_only_that_rows_error(tmp_path, cascade):
    (tmp_path / "in.txt").write_text("1\n" + "x" * (2**25 + 5) + "\n2\0\n3\n")
    lines = read_lines(sf.run(cascade, tmp_path / "in.txt", tmp_path / "out.jsonl").path)
    assert [("answer" in line, "line 2" in line.get("error", "")) for line in lines] == [(1, 0), (0, 1), (0, 0), (1, 0)]


def test_chunks_and_merged_parts_change_nothing(tmp_path, fake, monkeypatch):
    rows = [{"prompt": f"{n % 700} + 1"} for n in range(900)]
    sf.export(sf.record(rows, ["fake:small", "fake:large"], tmp_path / "whole"), tmp_path / "whole.jsonl")
    chunks = RecordingReader.chunks
    monkeypatch.setattr(
        RecordingReader, "chunks", lambda self, name, columns=None, rows=0: chunks(self, name, columns, 37)
    )
    monkeypatch.setattr(writer, "TIERS", (20, 200))
    monkeypatch.setattr(writer, "MERGE_AT", 3)
    fake.calls.clear()
    for some in (rows[:300], rows):
        recording = sf.record(some, ["fake:small", "fake:large"], tmp_path / "r")
    sf.export(recording, tmp_path / "r.jsonl")
    assert (len(fake.calls), len(load_replay(recording))) == (1400, 900)
    assert (tmp_path / "r.jsonl").read_bytes() == (tmp_path / "whole.jsonl").read_bytes()

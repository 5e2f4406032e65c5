"""No command replaces or removes its input, or a file that smallfirst did not write."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import smallfirst as sf
from smallfirst.api.demo import _write_tables
from smallfirst.core.destination_file import DestinationFile
from smallfirst.recording.writer import RecordingWriter
from tests.support.fake_engine import sums
from tests.support.helpers import cli, imported, read_lines, simulated, write_lines

MODELS = ["fake:small", "fake:large"]
STORED = Path(__file__).parents[1] / "formats" / "1"


def plant(folder, *names, text="mine"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return [folder / name for name in names]


def intact(paths, text="mine"):
    return [path.read_text() for path in paths] == [text] * len(paths)


def write(destination, content):
    with destination.check().replacing() as file:
        file.write(content)


@pytest.fixture
def cascade(tmp_path, fake):
    return sf.fit(sf.record(sums(40), MODELS, tmp_path / "fitted-on"), defer=0.3, rule="chow-sum")


def test_only_an_unedited_output_of_the_same_kind_is_replaced(tmp_path):
    report = DestinationFile(tmp_path / "out", "report")
    report.path.touch()
    write(report, b"first")
    write(report, b"second")
    with pytest.raises(sf.SmallfirstError, match="is no export that smallfirst wrote"):
        DestinationFile(report.path, "export").check()
    with pytest.raises(sf.SmallfirstError, match="has been edited"), report.check().replacing():
        report.path.write_text("mine")  # during the work
    assert intact([report.path])
    assert sorted(path.name for path in tmp_path.iterdir()) == [".out.smallfirst", "out"]


@pytest.mark.parametrize("step", [1, 2, 3])
def test_a_stop_at_any_step_leaves_a_file_that_may_be_replaced(tmp_path, monkeypatch, step):
    report = DestinationFile(tmp_path / "out", "report")
    write(report, b"first")
    steps = iter(range(1, 4))
    rename = Path.replace

    def stopping(source, target):
        if next(steps) == step:
            raise KeyboardInterrupt
        return rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", stopping)
        with pytest.raises(KeyboardInterrupt):
            write(report, b"second")
    write(report, b"third")
    assert report.path.read_bytes() == b"third"


def test_a_link_stays_and_stands_for_its_file(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "file")
    write(DestinationFile(tmp_path / "link", "report"), b"first")
    write(DestinationFile(tmp_path / "file", "report"), b"second")
    assert ((tmp_path / "link").is_symlink(), (tmp_path / "link").read_bytes()) == (True, b"second")


def test_import_keeps_what_the_folder_holds(tmp_path):
    folder = tmp_path / "recording"
    planted = plant(folder, ".env", ".git/HEAD", ".manifest.json.partial")
    planted += plant(tmp_path, ".recording.importing/notes", ".recording.replaced/notes")
    imported(tmp_path, simulated(5))
    planted += plant(folder, "notes.md", "examples/notes.md", "examples/part-000004.parquet")
    assert len(imported(tmp_path, simulated(5))) == 5
    assert intact(planted)
    assert len(list((folder / "outputs").rglob("*.parquet"))) == 2


def test_an_import_that_stops_while_it_moves_in_leaves_the_earlier_one_whole(tmp_path, monkeypatch):
    recording = imported(tmp_path, simulated(5))
    before = sf.compare(recording, rules=["random"]).to_dict()
    update = RecordingWriter.update

    def stopping(writer, **fields):
        if writer.path == recording.path and "tables" in fields:
            raise KeyboardInterrupt
        update(writer, **fields)

    with monkeypatch.context() as patch:
        patch.setattr(RecordingWriter, "update", stopping)
        with pytest.raises(KeyboardInterrupt):
            imported(tmp_path, simulated(5))
    assert sf.compare(recording, rules=["random"]).to_dict() == before
    imported(tmp_path, simulated(5))
    assert len(pq.read_table(recording.path / "examples")) == 5


def test_export_and_report_refuse_the_input_and_other_files(tmp_path):
    recording = imported(tmp_path, simulated(5))
    source = tmp_path / "recording.jsonl"
    [page] = plant(tmp_path, "page.html", text="<!doctype html><p>mine")
    for path in (source, page, recording.path / "manifest.json"):
        before = path.read_bytes()
        assert cli("export", recording.path, "-o", path).status == 2
        assert "--report" in cli("compare", recording.path, "--report", path).err
        assert path.read_bytes() == before


@pytest.mark.slow
def test_a_report_is_replaced_and_an_edited_one_is_not(tmp_path):
    recording = imported(tmp_path, simulated(50))
    page = tmp_path / "page.html"
    sf.compare(recording, rules=["random"], report=page)
    sf.compare(recording, rules=["chow-sum"], report=page)
    assert "chow-sum" in page.read_text()
    page.write_text(page.read_text() + "my notes")
    with pytest.raises(sf.SmallfirstError, match="has been edited"):
        sf.compare(recording, report=page)


@pytest.mark.slow
@pytest.mark.parametrize("content", ['{"name": "mine"}', '{"format_version": 1}', "mine"])
def test_another_programs_file_is_no_marker(tmp_path, cascade, content):
    planted = plant(tmp_path, "c/cascade.json", "r/manifest.json", text=content)
    with pytest.raises(sf.SmallfirstError, match="is not a cascade"):
        cascade.save(tmp_path / "c")
    with pytest.raises(sf.SmallfirstError, match="is not a recording"):
        sf.record(sums(2), MODELS, tmp_path / "r")
    with pytest.raises(sf.SmallfirstError, match="is not a recording"):
        imported(tmp_path, simulated(2), "r")
    planted += plant(tmp_path, "p/proxy.json", text=content)
    assert "is not a proxy" in cli("proxy", "fit", "absent", "-m", "m", "--target", "gain", "-o", tmp_path / "p").err
    assert intact(planted, content)


def test_saving_again_sweeps_only_our_arrays_and_mends_a_damaged_cascade(tmp_path, cascade):
    folder = shutil.copytree(STORED / "cascade", tmp_path / "c")
    [earlier] = folder.glob("arrays-*")
    planted = plant(folder, "arrays-mine.safetensors", f"arrays-{'0' * 16}.safetensors")
    (folder / "cascade.json").write_bytes((folder / "cascade.json").read_bytes()[:60])
    cascade.save(folder)
    assert (intact(planted), earlier.exists(), sf.Cascade.load(folder).verdict) == (True, False, cascade.verdict)


def test_record_sweeps_only_our_stray_parts(tmp_path, fake):
    folder = sf.record(sums(5), MODELS, tmp_path / "r").path
    [part] = (folder / "examples").iterdir()
    next_part = f"part-{json.loads((folder / 'manifest.json').read_text())['parts_written']:06d}.parquet"
    stray = shutil.copy(part, part.with_name("part-000001.parquet"))
    copies = [shutil.copy(part, part.with_name(name)) for name in (f"{part.name}.bak", "my-part-1.parquet")]
    pq.write_table(pa.table({"mine": [1]}), part.with_name(next_part))
    assert len(sf.record(sums(9), MODELS, folder)) == 9
    assert [path.exists() for path in (stray, *copies)] == [False, True, True]
    assert pq.read_schema(part.with_name(next_part)).names == ["mine"]


def test_record_keeps_a_users_errors_file_lock_and_input(tmp_path, fake):
    folder = sf.record([*sums(5), {"prompt": ""}], MODELS, tmp_path / "r").path
    with pytest.raises(sf.SmallfirstError, match="would be lost"):
        sf.record(next((folder / "examples").iterdir()), MODELS, folder)
    for name in ("errors.jsonl", ".lock"):
        planted = plant(folder, name, text='{"id": "1", "error": "x", "note": "mine"}\n')
        with pytest.raises(sf.SmallfirstError, match=name):
            sf.record(sums(5), MODELS, folder)
        assert "mine" in planted[0].read_text()
        planted[0].unlink()


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_run_refuses_a_link_to_its_input(tmp_path, cascade, link):
    data = write_lines(tmp_path / "in.jsonl", sums(3))
    getattr(tmp_path / "out.jsonl", link)(data)
    with pytest.raises(sf.SmallfirstError, match="is the input"):
        sf.run(cascade, data, tmp_path / "out.jsonl")


@pytest.mark.slow
@pytest.mark.parametrize("text", ["mine", '{"id": "s0", "note": "mine"}', '{"name": "mine'])
def test_run_does_not_cut_a_file_that_took_its_outputs_place(tmp_path, cascade, text):
    sf.run(cascade, sums(3), tmp_path / "out.jsonl")
    planted = plant(tmp_path, "out.jsonl", text=text)
    with pytest.raises(sf.SmallfirstError, match="has been edited at line 1"):
        sf.run(cascade, sums(3), tmp_path / "out.jsonl")
    assert intact(planted, text)


def test_run_goes_on_after_a_last_line_without_its_line_end(tmp_path, cascade):
    out = sf.run(cascade, sums(3), tmp_path / "out.jsonl").path
    out.write_text(out.read_text().rstrip()[:-1] + ', "note": "mine"}')
    sf.run(cascade, sums(4), out)
    assert [line.get("note") for line in read_lines(out)] == [None, None, "mine", None]


@pytest.mark.slow
@pytest.mark.parametrize("name", [".out.jsonl.journal", ".out.jsonl.redone", ".out.jsonl.lock"])
def test_run_keeps_hidden_files_that_are_not_its_own(tmp_path, cascade, name):
    planted = plant(tmp_path, name)
    with pytest.raises(sf.SmallfirstError, match="is in the way"):
        sf.run(cascade, sums(3), tmp_path / "out.jsonl")
    assert intact(planted)


def test_a_table_that_appeared_after_a_stop_and_a_file_under_the_overflows_name_stay(tmp_path, cascade, fake):
    fake.calls, fake.fail_after = [], 0
    with pytest.raises(KeyboardInterrupt):
        sf.run(cascade, sums(3), tmp_path / "out.csv")
    fake.fail_after = None
    planted = plant(tmp_path, "out.csv", "out.xlsx.csv")
    with pytest.raises(sf.SmallfirstError, match="no table of answers that smallfirst wrote"):
        sf.run(cascade, sums(3), tmp_path / "out.csv")
    with pytest.raises(sf.SmallfirstError, match=r"out\.xlsx\.csv is taken"):
        sf.run(cascade, [{"prompt": "1", "note": "x" * 40_000}], tmp_path / "out.xlsx", carry=True)
    assert intact(planted)


@pytest.mark.parametrize("name", ["tickets.csv", "new-tickets.csv", "answers.jsonl", "report.html"])
def test_the_demo_stops_before_it_replaces_a_users_file(tmp_path, name):
    _write_tables(tmp_path)
    planted = plant(tmp_path, name)
    with pytest.raises(sf.SmallfirstError, match=r"that smallfirst wrote|has been edited"):
        sf.demo(tmp_path)
    assert intact(planted)


@pytest.mark.slow
def test_filter_replaces_only_its_own_rows(tmp_path):
    proxy = sf.Proxy.load(STORED / "proxy")
    rows = [{"a": number} for number in range(10)]
    planted = plant(tmp_path, "mine.jsonl")
    with pytest.raises(sf.SmallfirstError, match="that smallfirst wrote"):
        proxy.filter(rows, planted[0], keep_best=0.5)
    proxy.filter(rows, tmp_path / "kept.jsonl", keep_best=0.5)
    for share in (0.5, 0.2):
        proxy.filter(rows, tmp_path / "kept.jsonl", keep_best=share)
    assert (intact(planted), len(read_lines(tmp_path / "kept.jsonl"))) == (True, 2)

"""Folders that were written at each format version. They stay as they are, and every later version opens them."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import smallfirst as sf
from tests.support.helpers import read_lines

FORMATS = sorted((Path(__file__).parent / "formats").iterdir())
CASCADES = [path.parent for folder in FORMATS for path in sorted(folder.rglob("expected.json"))]


@pytest.mark.slow
@pytest.mark.parametrize("folder", CASCADES, ids=lambda folder: folder.name)
def test_a_stored_recording_and_cascade_give_what_they_gave(folder, tmp_path):
    expected = json.loads((folder / "expected.json").read_text())
    sf.export(folder / "recording", tmp_path / "lines.jsonl")
    assert read_lines(tmp_path / "lines.jsonl")[:3] == expected["lines"]
    checked = sf.check(folder / "cascade", folder / "recording")
    tolerance = 0.2 if folder.name == "student" else 1e-6  # whose seconds are measured afresh
    assert (checked.deferred, checked.cost) == (expected["deferred"], pytest.approx(expected["cost"], rel=tolerance))


@pytest.mark.slow
def test_a_stored_proxy_gives_what_it_gave():
    expected = json.loads((FORMATS[0] / "expected.json").read_text())
    proxy = sf.Proxy.load(FORMATS[0] / "proxy")
    assert proxy(expected["lines"][0]["prompt"]) == pytest.approx(expected["proxy"], abs=1e-3)


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_a_stored_recording_is_finished_and_needs_no_model(folder, tmp_path, monkeypatch, upstream):
    monkeypatch.setenv("OPENAI_BASE_URL", upstream.url)
    rows = [{"id": f"q{n}", "a": n, "reference": f"It is {n + 7}"} for n in range(160)]
    copy = shutil.copytree(folder / "recording", tmp_path / "r")
    recording = sf.record(rows, ["openai:small", "openai:large"], copy, template="{a} + 7")
    assert (len(recording), recording.errors, upstream.requests) == (160, 0, [])


@pytest.mark.slow
def test_a_damaged_proxy_gets_a_message(tmp_path):
    copy = shutil.copytree(FORMATS[0] / "proxy", tmp_path / "p")
    (copy / "proxy.json").write_text((copy / "proxy.json").read_text().replace('"width": 384', '"width": 8'))
    with pytest.raises(sf.SmallfirstError, match="does not match its weights"):
        sf.Proxy.load(copy)
    [arrays] = copy.glob("*.safetensors")
    arrays.write_bytes(arrays.read_bytes()[:-9])
    with pytest.raises(sf.SmallfirstError, match="missing or damaged"):
        sf.Proxy.load(copy)


@pytest.mark.slow
def test_a_stored_home_has_its_figures_recording_and_cascade(tmp_path):
    copy = shutil.copytree(Path(__file__).parent / "gateway" / "home-1", tmp_path / "home")
    with closing(sqlite3.connect(copy / "home.sqlite")) as database:
        database.executescript((copy / "home.sql").read_text())
    task = sf.Home(copy).status().tasks["sums"]
    assert (task["state"], task["requests"], task["large_calls"]) == ("serving", 12, 12)
    assert task["disagreements"][0]["conversation"] == [{"role": "last message", "text": "4 + 5"}]
    cascade = copy / "tasks" / "sums" / "cascades" / task["cascade"][:16]
    assert (sf.Cascade.load(cascade).verdict, len(sf.Recording(copy / "tasks" / "sums" / "recording"))) == (
        "cascade",
        12,
    )
    sf.Home(copy).rollback("sums")
    assert sf.Home(copy).status().tasks["sums"]["cascade"] is None

import re
import subprocess
import sys
from collections import Counter
from importlib import import_module
from pathlib import Path

import pytest

import smallfirst as sf
from tests.support.helpers import WITHOUT_EXTRAS, cli, read_lines, simulated, write_lines


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)


def test_importing_does_no_work():
    loaded = python("-c", "import sys, smallfirst.cli.main; print(*sys.modules)").stdout.split()
    assert "smallfirst" in loaded
    assert not {"numpy", "pyarrow", "pydantic", "torch"} & set(loaded)
    assert all(callable(getattr(sf, name)) for name in sf.__all__)


@pytest.mark.slow
def test_replaying_needs_no_extra_and_gives_the_same_result(tmp_path):
    recording = sf.import_(write_lines(tmp_path / "in.jsonl", simulated(600)), tmp_path / "r").path
    for command in (["compare", recording, "--runs", "1"], ["fit", recording, "-o", tmp_path / "c", "--json"]):
        assert python("-c", WITHOUT_EXTRAS, *command).stdout == cli(*command).out != ""


def test_no_name_of_a_file_or_a_class_is_used_twice():
    files = [path for path in Path(sf.__file__).parent.rglob("*.py") if path.stem != "__init__"]
    classes = [name for path in files for name in re.findall(r"^class (\w+)", path.read_text("utf-8"), re.MULTILINE)]
    assert [name for name, times in Counter([*classes, *(path.name for path in files)]).items() if times > 1] == []


def test_a_missing_extra_names_its_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    result = cli("record", write_lines(tmp_path / "in.jsonl", [{"prompt": "a"}]), "-m", "any", "-o", tmp_path / "r")
    assert (result.status, 'pip install ".[local]"' in result.err) == (2, True)


@pytest.mark.slow
def test_the_demo_saves_on_real_models(tmp_path, monkeypatch):
    demo = import_module("smallfirst.api.demo")
    monkeypatch.setattr(demo, "TRAIN_ROWS", 700)
    monkeypatch.setattr(demo, "TEST_ROWS", 100)
    result = cli("demo", "-o", tmp_path / "demo")
    assert result.status == 0, result.err
    assert re.search(r"Verdict: cascade\nThe cascade keeps at least 95%", result.out)
    checked = sf.check(tmp_path / "demo" / "cascade", tmp_path / "demo" / "recording")
    assert checked.quality >= 0.92 * checked.large_quality
    # The demo runs at int8, whose rounding depends on the batch on some CPUs. test_run.py holds the exact agreement.
    live = {line["id"] for line in read_lines(tmp_path / "demo" / "answers.jsonl") if line["deferred"]}
    assert len(live ^ set(checked.deferred)) <= 2 < len(live)

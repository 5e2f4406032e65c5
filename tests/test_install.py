"""The base install, from a wheel and from a git URL, in an empty folder."""

import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support.helpers import read_lines
from tests.support.serving import write_config

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def call(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    venv.create(folder, with_pip=True)
    return folder / "bin"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job_runs_without_the_checkout_or_torch(programs, source, tmp_path, upstream, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    if source == "wheel":
        call(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path / "dist", ROOT)
        [package] = (tmp_path / "dist").iterdir()
        files = (path for path in (ROOT / "src").rglob("*") if path.is_file() and path.suffix != ".pyc")
        assert {path.relative_to(ROOT / "src").as_posix() for path in files} <= set(zipfile.ZipFile(package).namelist())
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    call(programs / "pip", "uninstall", "--yes", "smallfirst")
    call(programs / "pip", "install", "--no-compile", package)
    assert "torch" not in call(programs / "pip", "list")
    (folder := tmp_path / "empty").mkdir()
    write_config(folder / "models.toml", upstream.url, "concurrency = 64")
    (folder / "in.csv").write_text("prompt\n" + "".join(f"{n} + 7\n" for n in range(400)))
    for command in (
        "record in.csv -m small -m large -c models.toml -o r",
        "compare r --rule chow-sum --report r.html",
        "fit r -o c",
        "run c in.csv -o out.jsonl",
    ):
        call(programs / "smallfirst", *command.split(), cwd=folder)
    assert {line["model"] for line in read_lines(folder / "out.jsonl")} == {"small", "large"}

"""The manual's commands, settings and links."""

import inspect
import re
import shlex
from pathlib import Path

import pytest
import typer

import smallfirst as sf
from smallfirst.cli.main import app
from smallfirst.models.model_config import read_config, read_task_settings

ROOT = Path(__file__).parents[1]
pages = pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))], ids=lambda page: page.name
)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pages
def test_commands_parse_and_settings_load(page, tmp_path):
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        for piece in (one for one in line.split(" | ") if one.startswith("smallfirst ")):
            words, command = shlex.split(piece, comments=True)[1:], typer.main.get_command(app)
            while hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            assert command.make_context("smallfirst", words).params
    for block in blocks(page, "toml"):
        (tmp_path / "models.toml").write_text(block)
        assert read_config(tmp_path / "models.toml") or read_task_settings(tmp_path / "models.toml")


@pages
def test_links_lead_somewhere(page):
    for file, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((\S+?)\)", page.read_text(encoding="utf-8"))
    ):
        target = page.parent / (file or page.name)
        assert target.is_file()
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]


def test_the_reference_has_every_public_name_and_argument():
    listed = re.findall(
        r"^::: smallfirst\.(\w+)", (ROOT / "docs" / "reference" / "python.md").read_text(), re.MULTILINE
    )
    assert sorted(listed) == sorted(sf.__all__)
    for call in (
        sf.answer,
        sf.check,
        sf.compare,
        sf.fit,
        sf.import_,
        sf.plan,
        sf.record,
        sf.run,
        sf.serve,
        sf.Proxy.fit,
    ):
        described = re.findall(r"^    (\w+): ", inspect.getdoc(call), re.MULTILINE)
        assert described == list(inspect.signature(call).parameters)

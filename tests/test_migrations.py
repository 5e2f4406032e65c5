"""Cascades and recordings that an older version fitted unsafely. `formats/2/unsafe` is as that version wrote it."""

import json
import shutil
from pathlib import Path

import pytest

import smallfirst as sf
from tests.support.bank import Computed, asking
from tests.support.serving import write_config

FORMAT_2 = Path(__file__).parent / "formats" / "2"
UNSAFE = {
    "personal": "system prompts that varied",
    "copied": "answers hold names or numbers",
    "partial-credit": "by chrf",
    "signs": "<5 and >5",
}


@pytest.mark.parametrize("name", UNSAFE)
def test_a_cascade_that_cannot_be_made_safe_defers_and_says_how_to_refit(name, caplog):
    folder = FORMAT_2 / "unsafe" / name
    assert sf.check(folder / "cascade", folder / "recording").deferral_rate == 1
    assert UNSAFE[name] in caplog.text
    assert "run `smallfirst fit`" in str(sf.Cascade.load(folder / "cascade"))


def test_an_old_recording_is_fitted_by_todays_agreement_without_being_rewritten():
    folder = FORMAT_2 / "unsafe" / "signs" / "recording"
    before = (folder / "manifest.json").read_bytes()
    assert sf.compare(folder, rules=["random"]).models["small"].quality == 0.5
    assert sf.fit(folder).verdict == "does-not-pay"
    assert sf.fit(folder.parents[1] / "partial-credit" / "recording").expected.metric == "same"
    assert (folder / "manifest.json").read_bytes() == before


def test_an_old_student_answers_only_its_own_prompt_and_can_be_saved_again(tmp_path):
    old = sf.Cascade.load(FORMAT_2 / "kinds" / "student" / "cascade")
    old.save(shutil.copytree(FORMAT_2 / "kinds" / "student" / "cascade", tmp_path / "c"))
    known = next(iter(sf.Recording(FORMAT_2 / "kinds" / "student" / "recording").to_frame()["input"])).split("user: ")[
        1
    ]
    with Computed() as server:
        cascade = sf.Cascade.load(tmp_path / "c", config=write_config(tmp_path / "m.toml", server.url))
        systems = ["Name the team for this ticket.", "Name the team for this ticket. Answer in French words."]
        assert [cascade(asking(system, known)).model for system in systems] == ["student", "large"]


@pytest.mark.parametrize("version", "12")
def test_an_edited_old_cascade_is_still_refused(version, tmp_path):
    file = shutil.copytree(FORMAT_2.with_name(version) / "cascade", tmp_path / "c") / "cascade.json"
    file.write_text(file.read_text().replace('"tie": 0.0', '"tie": 0.5', 1))
    with pytest.raises(sf.SmallfirstError, match="edited"):
        sf.Cascade.load(tmp_path / "c")


@pytest.mark.parametrize("metric", ["judge:large", "bertscore"])
def test_outdated_scores_that_need_a_model_are_refused_with_the_cure(metric, tmp_path):
    file = shutil.copytree(FORMAT_2.with_name("1") / "recording", tmp_path / "r") / "manifest.json"
    manifest = json.loads(file.read_text())
    file.write_text(json.dumps(manifest | {"scoring": manifest["scoring"] | {"metric": metric, "picked": False}}))
    with pytest.raises(sf.SmallfirstError, match=f"smallfirst record .* --metric {metric}"):
        sf.fit(file.parent)

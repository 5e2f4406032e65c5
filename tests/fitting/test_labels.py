"""Recall and precision by label, promises about them, and `--review`."""

import csv
from functools import partial

import numpy as np
import pytest
from sklearn.metrics import precision_recall_fscore_support

import smallfirst as sf
from tests.support.helpers import cli, imported

fit_without_a_student = partial(sf.fit, student="none")


def spam(rows, seed=0, references=True, large_errors=0.0):
    """A tenth are spam. The small model states true probabilities, and mostly says no."""
    random = np.random.default_rng(seed)
    lines = []
    for number, chance in enumerate(random.beta(0.25, 2.25, rows).tolist()):
        truth = "yes" if random.random() < chance else "no"
        small = {"text": "Yes." if chance > 0.5 else "no", "logprobs": [np.log(max(chance, 1 - chance))], "cost": 0.02}
        large = {"text": {"yes": "no", "no": "yes"}[truth] if random.random() < large_errors else truth, "cost": 1}
        lines.append({"id": f"q{number}", "prompt": f"={seed} {number}", "outputs": {"small": small, "large": large}})
        lines[-1] |= {"reference": truth} if references else {"truth": truth}
    return lines


def test_a_rare_label_is_not_given_up_for_the_mean(tmp_path, caplog):
    cascade = fit_without_a_student(imported(tmp_path, spam(1500)), keep=0.88)
    assert "the labels' mean recall would fall below 76%" in " ".join(str(cascade).split())
    assert np.mean([figures.recall for figures in cascade.expected.labels.values()]) > 0.74
    assert "Always answering 'no'" in caplog.text
    lines = spam(600, seed=1)
    checked = sf.check(cascade, imported(tmp_path, lines, "new"))
    given = [line["outputs"]["large" if line["id"] in checked.deferred else "small"]["text"] for line in lines]
    truth, given = [line["reference"] for line in lines], [text.strip(".").lower() for text in given]
    precision, recall, _, rows = precision_recall_fscore_support(truth, given, labels=["no", "yes"])
    expected = zip(rows, recall, precision, [1, 1], [1, 1], strict=True)
    assert [tuple(figures.values()) for figures in checked.to_dict()["labels"].values()] == [
        *map(pytest.approx, expected)
    ]
    assert "recall" in str(cascade)
    assert list(checked.to_frame("labels", backend="polars")["label"]) == ["no", "yes"]


@pytest.mark.slow
def test_a_floor_is_kept_with_a_threshold_for_its_label(tmp_path):
    recording = imported(tmp_path, spam(4000))
    fitted = cli(
        "fit",
        recording.path,
        "--keep",
        0.9,
        "--min-recall",
        "YES=0.8",
        "--student",
        "none",
        "-o",
        tmp_path / "c",
        "--json",
    ).json
    assert (fitted["verdict"], fitted["target"]["floors"][0]["label"]) == ("cascade", "yes")
    assert fitted["stages"][0]["thresholds"]["yes."] < fitted["stages"][0]["threshold"]
    unseen = imported(tmp_path, spam(3000, seed=1), "new")
    checked = sf.check(tmp_path / "c", unseen)
    assert (checked.labels["yes"].recall > 0.78, checked.cost < 0.4) == (True, True)
    assert (
        sf.check(fit_without_a_student(recording, keep=0.9, min_precision={"yes": 0.9}), unseen).labels["yes"].precision
        > 0.88
    )


def test_a_floor_that_cannot_be_met_or_read_is_explained(tmp_path):
    recording = imported(tmp_path, spam(900, large_errors=0.2))
    assert fit_without_a_student(recording, min_recall={"yes": 0.95}).verdict == "out-of-reach"
    for floor, message in (("maybe=0.9", "Unknown label 'maybe'"), ("yes=90", "between 0 and 1"), ("yes", "a label")):
        with pytest.raises(sf.SmallfirstError, match=message):
            fit_without_a_student(recording, min_recall=[floor])


def rewritten(path, change, **dialect):
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file, delimiter=";" if ";" in path.read_text()[:30] else ","))
    rows = change(rows)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return rows


@pytest.mark.slow
def test_a_review_of_the_rows_that_differ_gives_a_promise_against_the_truth(tmp_path):
    lines = spam(1200, references=False, large_errors=0.08)
    truth = {"'" + line["prompt"]: line["truth"] for line in lines}
    recording, sheet = imported(tmp_path, lines), tmp_path / "todo.csv"
    by_agreement = fit_without_a_student(recording, max_drop=0.02)

    def fit():
        return fit_without_a_student(recording, max_drop=0.02, review=sheet)

    asking = fit()
    rows = rewritten(sheet, lambda rows: rows)
    assert (asking.verdict, len(asking.fitted.stages), len(rows) < 150) == ("needs-review", 1, True)
    assert 0.3 < np.mean([row["answer_1"] == "no" for row in rows]) < 0.7

    filled = [row | {"reference": truth[row["input"]].upper(), "note": "seen"} for row in rows]
    rewritten(sheet, lambda _: filled[:0:-1], delimiter=";")
    assert fit().to_dict()["review"]["unfilled"] == 1
    kept = rewritten(sheet, lambda rows: rows)
    assert [row["note"] for row in kept] == ["seen"] * (len(rows) - 1) + [""]
    rewritten(sheet, lambda rows: [*rows[:-1], rows[-1] | {"reference": "yse"}])
    with pytest.raises(sf.SmallfirstError, match="'yse' is no answer"):
        fit()

    rewritten(sheet, lambda rows: [*rows[:-1], rows[-1] | {"reference": "?"}])
    reviewed = fit()
    assert reviewed.expected.cost < by_agreement.expected.cost - 0.02
    assert reviewed.fitted.summary.promised_agreement is None
    rewritten(sheet, lambda rows: [row | {"reference": "?"} for row in rows])
    assert fit().expected.cost == pytest.approx(by_agreement.expected.cost)


def test_a_review_never_replaces_another_file(tmp_path):
    (tmp_path / "mine.csv").write_text("a,b\n1,2\n")
    with pytest.raises(sf.SmallfirstError):
        fit_without_a_student(
            imported(tmp_path, spam(60, references=False)), max_drop=0.02, review=tmp_path / "mine.csv"
        )
    assert (tmp_path / "mine.csv").read_text() == "a,b\n1,2\n"

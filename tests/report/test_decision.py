"""What the report tells whoever approves a cascade."""

import datetime
import html
import re

import pytest

import smallfirst as sf
from tests.support.helpers import cli, imported, simulated
from tests.support.topics import tickets

pytestmark = pytest.mark.slow


def words(page):
    text = re.sub(r"<style>.*?</style>|<[^>]*>", " ", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    return " ".join(html.unescape(text).split())


def test_compare_opens_with_what_fit_finds_among_all_the_models(tmp_path):
    lines = simulated(600, skill=4)
    for line, better in zip(lines, simulated(600, seed=1, skill=0.2, small_cost=0.15), strict=True):
        outputs = line["outputs"]
        line["outputs"] = {"small": outputs["small"], "middle": better["outputs"]["small"], "large": outputs["large"]}
    recording = imported(tmp_path, lines)
    sf.compare(recording, rules=["chow-sum"], runs=1, report=tmp_path / "report.html")
    cascade = sf.fit(recording)
    assert "middle" in repr(cascade)
    assert f"saves {1 - cascade.expected.relative_cost:.0%}" in words(tmp_path / "report.html")[:200]


def test_a_students_report_has_the_money_the_labels_and_what_gets_worse(tmp_path):
    rows = tickets(1200, clarity=0.5)
    lines = [{"prompt": row["text"], "outputs": {"large": {"text": row["topic"], "cost": 0.01}}} for row in rows]
    recording = imported(tmp_path, lines)
    flags = ["--student", "ngrams", "--volume", "200000", "--report", tmp_path / "report.html", "--json"]
    fitted = cli("fit", recording.path, "-o", tmp_path / "c", *flags).json
    page = words(tmp_path / "report.html")
    cost = 200_000 * fitted["expected"]["cost"]
    assert fitted["monthly"] == pytest.approx({"volume": 2e5, "cost": cost, "large_cost": 2000, "saving": 2000 - cost})
    assert "in place of $2,000" in page
    differing = round((1 - fitted["expected"]["quality"]) * fitted["expected"]["rows"])
    assert f"differs from the last model's on {differing} of the {fitted['expected']['rows']} test rows" in page
    headings = [
        "The next step",
        "What another promise",
        "Would more rows",
        "Which labels",
        "Latency",
        "What gets worse",
        "For research",
    ]
    assert sorted(headings, key=page.index) == headings
    topics = {row["text"]: row["topic"] for row in rows}
    examples = re.findall(r"input ([a-z ]+\d+) large (\w+) student (\w+)", page)
    assert examples
    assert all(topics[text] == large != student for text, large, student in examples)


def test_a_student_whose_costs_are_seconds_has_a_summary_and_latencies(tmp_path):
    rows = tickets(600, clarity=0.8)
    lines = [{"prompt": row["text"], "outputs": {"large": {"text": row["topic"], "seconds": 2}}} for row in rows]
    cascade = sf.fit(imported(tmp_path, lines), student="ngrams", volume=3600, report=tmp_path / "report.html")
    assert "in place of 2.00 hours" in str(cascade)
    assert "with n-grams." in " ".join(str(cascade).split())
    assert "large alone 2 s 2 s 2 s" in words(tmp_path / "report.html")


def test_it_opens_with_the_decision_the_warnings_and_a_command(tmp_path):
    rows = [
        row | {"topic": row["topic"] if n % 25 == 0 else "other"} for n, row in enumerate(tickets(900, clarity=0.9))
    ]
    lines = [{"prompt": row["text"], "outputs": {"large": {"text": row["topic"], "cost": 3.61e-9}}} for row in rows]
    recording = imported(tmp_path, lines)
    flags = ["--student", "ngrams", "--student-price", 0, "--defer", 0.2, "--report", tmp_path / "report.html"]
    result = cli("fit", recording.path, "-o", tmp_path / "my cascade", *flags)
    page = words(tmp_path / "report.html")
    assert page.count(f"{tmp_path.name}, {datetime.date.today()}") == 1
    assert re.search(
        r"Read on before you switch: .* 1,000 inputs cost \$0.0000+\d+ in place of \$0.0000036", page[:400]
    )
    assert "of the answers change" in page[:500]
    warnings = re.findall(r"^Warning: (.*)", result.err, re.MULTILINE)
    assert warnings
    assert all(" ".join(warning.split()) in page[: page.index("The next step")] for warning in warnings)
    assert f"smallfirst serve '{tmp_path / 'my cascade'}'" in page
    assert not re.search(r"1,000,000|\de-\d", page)
    assert all(term in page for term in ("called a cascade", "a student, which is", "Agreement is the share"))

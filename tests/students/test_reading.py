"""Pairs, long inputs, negation, and the rows of an earlier prompt."""

import random
import string

import numpy as np
import pytest

import smallfirst as sf
from smallfirst.students.reader_choice import ReaderChooser, StudentBudget
from smallfirst.students.student_training import train_student
from tests.support.documents import as_lines
from tests.support.helpers import chat, imported
from tests.support.topics import tickets

pytestmark = pytest.mark.slow


def word(draw):
    return "".join(draw.choices(string.ascii_lowercase, k=6))


def later_check(folder, make, rows, **options):
    cascade = sf.fit(imported(folder, as_lines(make(rows))), student="ngrams", **options)
    return sf.check(cascade, imported(folder, as_lines(make(300)), "later"))


def test_two_slots_are_compared(tmp_path):
    draw = random.Random(0)
    known = [word(draw) for _ in range(300)]

    def offers(rows):
        pairs = [(draw.sample(known, 5), draw.random() < 0.5) for _ in range(rows)]
        form = "First offer: {}\nSecond offer: {}\nAre they one?"
        return {
            form.format(" ".join(own), " ".join(draw.sample(own if same else known, 4))): "yes" if same else "no"
            for own, same in pairs
        }

    result = later_check(tmp_path, offers, 900)
    assert (result.quality >= 0.95, result.deferral_rate < 0.1) == (True, True)


def test_the_middle_of_a_long_document_is_read(tmp_path):
    draw = random.Random(0)
    known = [word(draw) for _ in range(50)]

    def contracts(rows):
        clauses = draw.choices(["renews by itself", "ends without notice"], k=rows)
        return {
            f" {clause} ".join(" ".join(draw.choices(known, k=900)) for _ in "ab"): clause.split()[0]
            for clause in clauses
        }

    result = later_check(tmp_path, contracts, 500)
    assert (result.quality >= 0.95, result.deferral_rate < 0.2) == (True, True)


def test_a_negation_that_the_student_never_saw_is_doubted():
    draw = random.Random(0)
    ways = {"up": ["higher", "gains", "climbs"], "down": ["lower", "falls", "slips"]}
    answers = draw.choices(list(ways), k=400)
    texts = [
        f"{draw.choice(['gold', 'silver'])} {draw.choice(ways[way])} in {draw.choice(['asia', 'early', 'late'])} trade"
        for way in answers
    ]
    student = train_student(texts, answers, chooser=ReaderChooser("ngrams")).student
    assert student.predict(["gold higher in asia trade", "gold not higher in asia trade"]).must_defer.tolist() == [
        False,
        True,
    ]


@pytest.mark.parametrize(
    "budget", [StudentBudget(call_seconds=1e-4), StudentBudget(latency=1e-6)], ids=["cheap", "capped"]
)
def test_no_encoder_is_taken_that_costs_more_than_it_saves_or_is_too_slow(budget):
    rows = tickets(300, clarity=0.4)
    chooser = ReaderChooser("auto", budget)
    assert (
        train_student(
            [row["text"] for row in rows], [row["topic"] for row in rows], chooser=chooser
        ).student.reader.encoder
        is None
    )


@pytest.mark.parametrize("swapped", [False, True])
def test_an_earlier_prompt_teaches_unless_its_labels_mean_something_else(tmp_path, swapped):
    draw = random.Random(0)
    meanings = {word(draw): f"kind {string.ascii_lowercase[at % 20]}" for at in range(500)}
    fillers = [word(draw) for _ in range(30)]

    def recording(name, verb, rows, renamed):
        lines = []
        for telling in draw.choices(list(meanings), k=rows):
            messages = [
                {"role": "system", "content": f"Label it, and {verb} nothing."},
                *chat(" ".join(draw.sample([telling, *draw.sample(fillers, 3)], 4))),
            ]
            answer = renamed.get(meanings[telling], meanings[telling])
            lines.append({"messages": messages, "outputs": {"large": {"text": answer, "cost": 0.001}}})
        return imported(tmp_path, lines, name)

    renamed = {"kind a": "kind b", "kind b": "kind a"} if swapped else {}
    old, new = recording("old", "explain", 3000, {}), recording("new", "justify", 450, renamed)
    later = recording("later", "justify", 1000, renamed)
    alone = sf.check(sf.fit(new, student="ngrams"), later)
    heir = sf.fit(new, student="ngrams", learn_from=[old.path])
    taught = sf.check(heir, later)
    assert taught.deferral_rate < alone.deferral_rate - 0.2
    assert taught.quality > 0.97  # stale answers would be a tenth
    assert np.isclose(sf.check(heir, recording("stale", "explain", 50, {})).deferral_rate, 1)

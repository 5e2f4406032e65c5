import dataclasses
import string
import sys

import numpy as np
import pytest
import safetensors.numpy

import smallfirst as sf
from smallfirst.core.errors import SmallfirstError
from smallfirst.encoders.encoder_choice import ENGLISH, REVISIONS
from smallfirst.models.checkpoints import NotOnTheHub
from smallfirst.students.learnable_labels import NothingToLearn, OpenText
from smallfirst.students.reader_choice import ReaderChooser
from smallfirst.students.saved_student import SavedStudent
from smallfirst.students.student import Student
from smallfirst.students.student_training import train_student
from tests.support.documents import as_lines
from tests.support.helpers import imported
from tests.support.tiny_encoder import tiny_encoder

TOPICS = {"theft": ["stolen", "lost", "card"], "billing": ["refund", "money"], "delivery": ["late", "where", "when"]}
FILLERS = ["the", "my", "is", "was", "please", "what", "have", "this", "that", "with", "from", "help"]


def tickets(rows, seed=0, noise=0.0):
    """Texts with one telling word. `noise` is the share of answers that are drawn afresh."""
    random = np.random.default_rng(seed)
    topics = random.choice(list(TOPICS), rows)
    texts = [" ".join(random.permutation([random.choice(TOPICS[t]), *random.choice(FILLERS, 4)])) for t in topics]
    return texts, np.where(random.random(rows) < noise, random.choice(list(TOPICS), rows), topics).tolist()


def gibberish(rows, seed=0):
    letters = np.random.default_rng(seed).choice(list(string.ascii_lowercase), (rows, 3, 5))
    return [" ".join("".join(word) for word in text) for text in letters]


def accuracy(predictions, answers):
    return np.mean(np.array(predictions.labels) == answers)


def assert_identical(first, second):
    np.testing.assert_equal(dataclasses.asdict(first), dataclasses.asdict(second))


def stored_and_restored(student):
    saved = SavedStudent.model_validate_json(student.saved.model_dump_json())
    return Student.restore(saved, safetensors.numpy.load(safetensors.numpy.save(student.arrays())), student.graph)


def train(*rows, encoder="auto", **options):
    return train_student(*rows, chooser=ReaderChooser(encoder), **options)


@pytest.fixture(scope="module", params=["ngrams", "encoder"])
def trained(request):
    return train(*tickets(800, noise=0.3), encoder=tiny_encoder() if request.param == "encoder" else "ngrams")


@pytest.mark.slow
def test_out_of_fold_predictions_are_like_those_on_unseen_rows(trained):
    texts, answers = tickets(2000, seed=1, noise=0.3)
    unseen = trained.student.predict(texts)
    assert trained.rows.tolist() == list(range(800))
    assert accuracy(unseen, answers) > 0.74  # 0.8 is the most that the noise allows
    assert accuracy(trained.out_of_fold, tickets(800, noise=0.3)[1]) == pytest.approx(
        accuracy(unseen, answers), abs=0.04
    )
    assert unseen.probability.mean() == pytest.approx(accuracy(unseen, answers), abs=0.04)
    assert unseen.margin.mean() == pytest.approx(trained.out_of_fold.margin.mean(), abs=0.03)
    assert unseen.novel.mean() < 0.03


def test_a_restored_student_gives_identical_predictions(trained):
    texts = [*tickets(50, seed=2)[0], "", "\ud83d", "late " * 2000]
    predictions = trained.student.predict(texts)
    assert_identical(stored_and_restored(trained.student).predict(texts), predictions)
    assert np.flatnonzero(predictions.overlong).tolist() == [52]
    assert len(trained.student.predict([])) == 0


def test_a_prediction_does_not_depend_on_its_batch(trained):
    texts = [*tickets(1100, seed=3)[0], "late", "my card is lost and the refund is late"]
    together = trained.student.predict(texts)
    for row in [*range(0, 1100, 50), 1100, 1101]:
        alone = trained.student.predict([texts[row]])
        assert (alone.labels[0], alone.margin[0]) == (together.labels[row], together.margin[row])


@pytest.mark.parametrize("encoder", ["ngrams", pytest.param("auto", marks=pytest.mark.slow)])
def test_foreign_inputs_must_defer(encoder):
    student = train(*tickets(100), encoder=encoder).student
    assert student.predict([*gibberish(20), "Gold futures settle higher", "我的卡丢了"]).must_defer.all()


def test_another_students_arrays_are_refused(trained):
    with pytest.raises(SmallfirstError, match="not its own"):
        Student.restore(trained.student.saved, trained.student.arrays() | {"intercepts": np.zeros(2)})


def test_copies_inform_each_other_unless_they_share_a_group():
    texts = gibberish(150) * 2
    answers = np.random.default_rng(0).choice(["yes", "no"], 150).tolist() * 2
    assert accuracy(train(texts, answers, encoder="ngrams").out_of_fold, answers) > 0.95
    groups = np.tile(np.arange(150), 2)
    assert accuracy(train(texts, answers, groups, encoder="ngrams").out_of_fold, answers) < 0.62


def test_inputs_whose_answers_never_repeat_must_defer():
    texts, answers = tickets(300)
    answers = [f"parcel {row}" if answer == "delivery" else answer for row, answer in enumerate(answers)]
    student = train(texts, answers, encoder="ngrams").student
    unseen, topics = tickets(100, seed=1)
    assert set(student.saved.labels) == {"theft", "billing"}
    assert student.predict(unseen).rare.tolist() == [topic == "delivery" for topic in topics]


def test_one_answer_for_everything():
    predictions = train(tickets(40)[0], ["no"] * 40, encoder="ngrams").student.predict(tickets(5, seed=1)[0])
    assert predictions.labels == ["no"] * 5
    assert not predictions.rare.any()


def test_rows_that_cannot_teach_are_refused_with_the_reason():
    texts, answers = tickets(100)
    with pytest.raises(OpenText, match="100 of 100 occur only once"):
        train(texts, gibberish(100))
    with pytest.raises(NothingToLearn, match="too few for a student to learn 50"):
        train(texts, gibberish(50) * 2)
    with pytest.raises(NothingToLearn, match="at least 20 rows"):
        train([], [])
    with pytest.raises(NothingToLearn, match="one input or group"):
        train(texts, answers, np.zeros(100, dtype=int))
    with pytest.raises(SmallfirstError, match="ngrams has none"):
        train(texts, answers, encoder="ngrams", tune=True)


def test_many_rows_are_sampled_across_a_sorted_file(monkeypatch, tmp_path):
    monkeypatch.setattr("smallfirst.students.student_from_requests.MAX_LEARNED_ROWS", 200)
    answers = dict(sorted(zip(*tickets(1000), strict=True), key=lambda pair: pair[1]))
    cascade = sf.fit(imported(tmp_path, as_lines(answers)), student="ngrams")
    student = cascade.to_dict()["stages"][0]["student"]
    assert (student["learned_rows"], student["answers"]) == (200, len(TOPICS))


def test_without_the_hub_only_auto_falls_back_on_ngrams(monkeypatch, caplog):
    def unreachable(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr("huggingface_hub.snapshot_download", unreachable)
    assert train(*tickets(50, noise=0.4)).student.reader.encoder is None
    assert "n-grams alone" in caplog.text
    for options in ({"encoder": ENGLISH}, {"tune": True}):
        with pytest.raises(NotOnTheHub, match="no route"):
            train(*tickets(50), **options)


@pytest.mark.slow
def test_a_tuned_student_is_judged_on_rows_its_encoder_never_saw_and_runs_without_torch(monkeypatch):
    from smallfirst.students import encoder_tuning

    seen = []
    tuned_graph = encoder_tuning.tuned_graph
    monkeypatch.setattr(encoder_tuning, "tuned_graph", lambda *given: seen.extend(given[1]) or tuned_graph(*given))
    texts, answers = tickets(300)
    texts = [f"{text} {row}" for row, text in enumerate(texts)]
    result = train(texts, answers, encoder=tiny_encoder(), tune=True)
    assert {texts[row] for row in result.rows} == set(texts) - set(seen)
    assert len(result.out_of_fold) == 45
    frozen = train(texts, answers, encoder=tiny_encoder()).student
    assert not np.array_equal(result.student.head.vectors, frozen.head.vectors)

    monkeypatch.setitem(sys.modules, "torch", None)
    assert_identical(stored_and_restored(result.student).predict(texts[:20]), result.student.predict(texts[:20]))
    with pytest.raises(SmallfirstError, match="tuned encoder is missing"):
        Student.restore(result.student.saved, result.student.arrays())
    with pytest.raises(SmallfirstError, match=r"smallfirst\[local\]"):
        train(texts, answers, tune=True)


@pytest.mark.slow
def test_an_encoder_knows_words_that_it_never_saw():
    student = train(*tickets(150), encoder=ENGLISH).student
    assert (student.saved.encoder.name, student.saved.encoder.revision) == (ENGLISH, REVISIONS[ENGLISH])
    assert student.predict(["a thief took my wallet", "reimburse my payment"]).labels == ["theft", "billing"]

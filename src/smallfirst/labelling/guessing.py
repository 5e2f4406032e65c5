"""Cheap answers, each with its chance of being the large model's: a student's, and those of cheaper models."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy.special import expit, logit

from smallfirst.core.arrays import Floats, Ints
from smallfirst.core.example import Example
from smallfirst.core.progress import progress
from smallfirst.core.scratch import chunks
from smallfirst.encoders.remembering import RememberingEncoder
from smallfirst.engines.base import Hardware
from smallfirst.engines.cluster import each, shape_of
from smallfirst.labelling.paid import Paid
from smallfirst.stats.logistic import logistic
from smallfirst.students.answers import answer_in, labels_of, meaning
from smallfirst.students.engine import STUDENT, StudentModel, text_for
from smallfirst.students.labels import NothingToLearn, learnable_labels
from smallfirst.students.predictions import Predictions
from smallfirst.students.reading import Reading
from smallfirst.students.training import load_encoder, train_student

SURE = 1e-4  # no probability counts as nearer than this to 0 or 1
RECALIBRATION = np.array([2.0, 10.0])  # how firmly the shift and the slope are held
READ_FROM = 5000  # inputs, which show what they all share
CHUNK = 4096


@dataclass(frozen=True)
class Guesses:
    """For some inputs. A chance of 0 is no guess."""

    answers: list[str]
    chances: Floats
    sources: list[str]

    @classmethod
    def none(cls, size: int) -> "Guesses":
        return cls([""] * size, np.zeros(size), [STUDENT] * size)

    def take(self, rows: Sequence[int] | Ints) -> "Guesses":
        return Guesses([self.answers[row] for row in rows], self.chances[rows], [self.sources[row] for row in rows])

    def recalibrated(self, sample: "Guesses", truth: Sequence[str]) -> "Guesses":
        """With the odds moved as far as a random sample of such guesses shows them to be off."""
        spoke = sample.chances > 0
        features = np.c_[np.ones(spoke.sum()), logit(sample.chances[spoke].clip(SURE, 1 - SURE))]
        shift, slope = logistic(features, sample.agree_with(truth)[spoke], np.array([0.0, 1.0]), RECALIBRATION)
        chances = expit(shift + slope * logit(self.chances.clip(SURE, 1 - SURE))) * (self.chances > 0)
        return Guesses(self.answers, chances, self.sources)

    def agree_with(self, answers: Sequence[str]) -> Floats:
        return np.array([meaning(a) == meaning(b) for a, b in zip(self.answers, answers, strict=True)], dtype=float)


class Learner:
    """Trains a student anew as the large model's answers grow."""

    def __init__(self, inputs: Sequence[Example], encoder: str, seed: int, hardware: Hardware) -> None:
        self.seconds = 0.0
        self.hindrance: NothingToLearn | None = None
        self._inputs = inputs
        self._encoder_name = encoder
        self._seed = seed
        self._hardware = hardware

    @cached_property
    def _reading(self) -> Reading:
        return Reading.of(self._inputs[:: len(self._inputs) // READ_FROM + 1])

    @cached_property
    def _texts(self) -> list[str | None]:
        return [text_for(self._reading, example) for example in self._inputs]

    @cached_property
    def _encoder(self) -> RememberingEncoder | str:
        encoder = load_encoder(self._encoder_name, [*filter(None, self._texts[:READ_FROM])], required=False)
        return RememberingEncoder(encoder) if encoder else "ngrams"

    def guesses(self, taught: Mapping[int, str], others: Sequence[int], last_pass: bool = False) -> Guesses:
        """For the taught inputs, each by a student that did not learn from it, and then for the others."""
        began = time.perf_counter()
        try:
            self.hindrance = None
            return self._guesses(taught, others, last_pass and bool(self._hardware.pool))
        except NothingToLearn as hindrance:
            self.hindrance = hindrance
            return Guesses.none(len(taught) + len(others))
        finally:
            self.seconds += time.perf_counter() - began

    def _guesses(self, taught: Mapping[int, str], others: Sequence[int], on_cluster: bool) -> Guesses:
        guesses = Guesses.none(len(taught) + len(others))
        if self._encoder_name == "none":
            return guesses
        texts = [self._texts[place] for place in (*taught, *others)]
        rows = [row for row in range(len(taught)) if texts[row] is not None]
        answers = list(taught.values())
        labels = labels_of([answers[row] for row in rows])
        learnable_labels(labels)  # before an encoder is fetched for nothing
        trained = train_student([texts[row] or "" for row in rows], labels, encoder=self._encoder, seed=self._seed)
        _fill(guesses, [rows[at] for at in trained.rows], trained.out_of_fold)
        readable = [row for row in range(len(taught), len(texts)) if texts[row] is not None]
        blocks = list(chunks(readable, CHUNK))
        work = [[texts[row] or "" for row in block] for block in blocks]
        made: Iterator[tuple[int, Predictions]] = enumerate(map(trained.student.predict, work))
        if on_cluster and work:
            worker = partial(_predicting, StudentModel.of(trained.student, self._reading))
            made = each(worker, work, self._hardware, shape_of(self._hardware))
        with progress("Asking the student", len(readable), quiet=True) as advance:
            for number, predictions in made:
                _fill(guesses, blocks[number], predictions)
                advance(len(blocks[number]))
        return guesses


def _predicting(model: StudentModel, _: Hardware) -> Callable[[Sequence[str]], Predictions]:
    return model.student.predict


def _fill(guesses: Guesses, rows: list[int], predictions: Predictions) -> None:
    texts = {label: answer_in(label, "")[0] for label in set(predictions.labels)}
    guesses.chances[rows] = np.where(predictions.must_defer, 0.0, predictions.probability)
    for row, label in zip(rows, predictions.labels, strict=True):
        guesses.answers[row] = texts[label]


def combined(student: Guesses, helpers: Sequence[Paid], places: Sequence[int], truth: Sequence[str]) -> Guesses:
    """Each input's likeliest answer. The first inputs have the `truth`, and show whom to believe when."""
    if not helpers:
        return student
    sources = [student, *(_opinions(helper, places) for helper in helpers)]
    confidence = [logit(source.chances.clip(SURE, 1 - SURE)) / 4 for source in sources]
    chances = np.zeros((len(sources), len(places)))
    for index, source in enumerate(sources):
        columns = [np.ones(len(places)), confidence[index]]
        for other, theirs in zip(sources, confidence, strict=True):
            if other is not source:
                agrees = source.agree_with(other.answers)
                columns += [agrees, agrees * theirs, (1 - agrees) * theirs]
        features = np.column_stack(columns)
        speaks = source.chances > 0
        learning = np.flatnonzero(speaks[: len(truth)]).tolist()
        right = source.take(learning).agree_with([truth[row] for row in learning])
        weights = logistic(features[learning], right, np.zeros(len(columns)), np.full(len(columns), 0.3))
        chances[index] = expit(features @ weights) * speaks * bool(len(learning))
    best = chances.argmax(axis=0).tolist()
    answers = [sources[index].answers[row] for row, index in enumerate(best)]
    return Guesses(answers, chances.max(axis=0), [sources[index].sources[row] for row, index in enumerate(best)])


def _opinions(helper: Paid, places: Sequence[int]) -> Guesses:
    """With the model's own probabilities, which are yet to be calibrated. One half stands where it gives none."""
    replies = [helper.asked.get(place) for place in places]
    own = [
        0.0 if not reply or reply.error else 0.5 if reply.logprob is None else max(np.exp(reply.logprob), SURE)
        for reply in replies
    ]
    return Guesses([reply.text if reply else "" for reply in replies], np.array(own), [helper.name] * len(places))

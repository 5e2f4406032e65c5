"""Cheap answers, each with its chance of being the large model's: a student's, and those of cheaper models."""

import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress

import numpy as np
from scipy.special import expit, logit

from smallfirst.cascade.target import Target
from smallfirst.core.arrays import Floats, Ints
from smallfirst.core.example import Example
from smallfirst.core.progress import progress
from smallfirst.core.temp_storage import chunks
from smallfirst.jobs.answer.input_table import InputTable
from smallfirst.jobs.answer.paid_calls import PaidModel
from smallfirst.metrics.rescoring import TYPED_FROM
from smallfirst.models.engine import Hardware
from smallfirst.models.ray_cluster import each, shape_of
from smallfirst.stats.calibration import Calibration
from smallfirst.stats.logistic import logistic
from smallfirst.students.label_encoding import answer_in
from smallfirst.students.learnable_labels import NothingToLearn
from smallfirst.students.predictions import Predictions
from smallfirst.students.reader_choice import ReaderChooser, StudentBudget
from smallfirst.students.student_engine import STUDENT, StudentModel
from smallfirst.students.student_from_requests import teach_student
from smallfirst.task.answer_fields import FieldRules
from smallfirst.task.answer_types import AnswerType
from smallfirst.task.prompt import Prompt
from smallfirst.task.prompt_learning import learn_prompt

SURE = 1e-4  # no probability counts as nearer than this to 0 or 1
RECALIBRATION = (2.0, 10.0)  # how firmly the shift and the slope are held
READ_FROM = 5000  # inputs, which show what they all share
CHUNK = 4096


@dataclass(frozen=True)
class CheapAnswers:
    """For some inputs. A chance of 0 is no guess."""

    answers: list[str]
    chances: Floats
    sources: list[str]
    answer_type: AnswerType

    @classmethod
    def none(cls, size: int, answer_type: AnswerType) -> "CheapAnswers":
        return cls([""] * size, np.zeros(size), [STUDENT] * size, answer_type)

    def as_keys(self, answers: Sequence[str] | None = None) -> list[str]:
        """Of these answers, or else of its own."""
        answers = self.answers if answers is None else answers
        known = {answer: self.answer_type.key(answer) for answer in set(answers)}
        return [known[answer] for answer in answers]

    def take(self, rows: Sequence[int] | Ints) -> "CheapAnswers":
        answers, sources = ([column[row] for row in rows] for column in (self.answers, self.sources))
        return CheapAnswers(answers, self.chances[rows], sources, self.answer_type)

    def recalibrated(self, sample: "CheapAnswers", truth: Sequence[str]) -> "CheapAnswers":
        """With the odds moved as far as a random sample of such guesses shows them to be off."""
        spoke = sample.chances > 0
        foretold = logit(sample.chances[spoke].clip(SURE, 1 - SURE))
        curve = Calibration.fit(foretold, sample.agree_with(truth)[spoke], slope=1.0, precision=RECALIBRATION)
        return replace(self, chances=curve.probability(logit(self.chances.clip(SURE, 1 - SURE))) * (self.chances > 0))

    def agree_with(self, answers: Sequence[str]) -> Floats:
        pairs = list(zip(self.answers, answers, strict=True))
        same = {pair: self.answer_type.same(*pair) for pair in set(pairs)}
        return np.array([same[pair] for pair in pairs], dtype=float)


class StudentTrainer:
    """Trains a student anew as the large model's answers grow."""

    def __init__(
        self,
        inputs: Sequence[Example],
        table: InputTable,
        encoder: str,
        seed: int,
        hardware: Hardware,
        fields: FieldRules,
    ) -> None:
        self.seconds = 0.0
        self.hindrance: NothingToLearn | None = None
        self._inputs = inputs
        self._sample = table.inputs[:: len(table.inputs) // READ_FROM + 1]
        self._template = table.template
        self.field_rules = fields
        self._chooser = ReaderChooser(encoder)
        self._seed = seed
        self._hardware = hardware

    @cached_property
    def _prompt(self) -> Prompt:
        return learn_prompt(self._sample, template=self._template.given_parts)

    def weigh(self, target: Target, call_seconds: float) -> None:
        """A call costs as much as `call_seconds` of one core."""
        self._chooser.budget = StudentBudget(1 - target.value, call_seconds, len(self._inputs))

    def require_fields(self, answers: Sequence[str]) -> None:
        """So that a misspelt name shows after the first sample, unless the schema has it."""
        wanted = self._sample[0].response_format
        schema = json.dumps(wanted.schema) if wanted else ""
        unlisted = {name: rule for name, rule in self.field_rules.items() if json.dumps(name) not in schema}
        AnswerType().with_fields(unlisted, answers if unlisted else None)

    def guesses(self, taught: Mapping[int, str], others: Sequence[int], last_pass: bool = False) -> CheapAnswers:
        """For the taught inputs, each by a student that did not learn from it, and then for the others."""
        began = time.perf_counter()
        answer_type = AnswerType.of(list(taught.values()), self._sample[:TYPED_FROM]).with_fields(self.field_rules)
        guesses = CheapAnswers.none(len(taught) + len(others), answer_type)
        try:
            self.hindrance = None
            if self._chooser.asked != "none":
                self._guess(guesses, taught, others, last_pass and bool(self._hardware.pool))
        except NothingToLearn as hindrance:
            self.hindrance = hindrance
        self.seconds += time.perf_counter() - began
        return guesses

    def _guess(self, guesses: CheapAnswers, taught: Mapping[int, str], others: Sequence[int], on_cluster: bool) -> None:
        requests = [self._inputs[place] for place in taught]
        answers = list(taught.values())
        answer_type = guesses.answer_type
        lesson = teach_student(
            requests, answers, range(len(taught)), self._prompt, answer_type, self._chooser, seed=self._seed
        )
        _fill(guesses, lesson.rows, lesson.out_of_fold)
        guesses.chances[list(compress(lesson.rows, lesson.withheld))] = 0
        texts = {row: lesson.model.text_for(self._inputs[place]) for row, place in enumerate(others, len(taught))}
        readable = [row for row, text in texts.items() if text is not None]
        blocks = list(chunks(readable, CHUNK))
        work = [[texts[row] or "" for row in block] for block in blocks]
        made: Iterator[tuple[int, Predictions]] = enumerate(map(lesson.model.student.predict, work))
        if on_cluster and work:
            made = each(partial(_predicting, lesson.model), work, self._hardware, shape_of(self._hardware))
        with progress("Asking the student", len(readable), quiet=True) as advance:
            for number, predictions in made:
                _fill(guesses, blocks[number], predictions)
                advance(len(blocks[number]))


def _predicting(model: StudentModel, _: Hardware) -> Callable[[Sequence[str]], Predictions]:
    return model.student.predict


def _fill(guesses: CheapAnswers, rows: list[int], predictions: Predictions) -> None:
    texts = {label: answer_in(label, "")[0] for label in set(predictions.labels)}
    guesses.chances[rows] = predictions.chance
    for row, label in zip(rows, predictions.labels, strict=True):
        guesses.answers[row] = texts[label]


def combined(
    student: CheapAnswers, helpers: Sequence[PaidModel], places: Sequence[int], truth: Sequence[str]
) -> CheapAnswers:
    """Each input's likeliest answer. The first inputs have the `truth`, and show whom to believe when."""
    if not helpers:
        return student
    sources = [student, *(_opinions(helper, places, student.answer_type) for helper in helpers)]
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
    names = [sources[index].sources[row] for row, index in enumerate(best)]
    return CheapAnswers(answers, chances.max(axis=0), names, student.answer_type)


def _opinions(helper: PaidModel, places: Sequence[int], answer_type: AnswerType) -> CheapAnswers:
    """With the model's own probabilities, which are yet to be calibrated. One half stands where it gives none."""
    replies = [helper.asked.get(place) for place in places]
    own = [
        0.0 if not reply or reply.error else 0.5 if reply.logprob is None else max(np.exp(reply.logprob), SURE)
        for reply in replies
    ]
    texts = [reply.text if reply else "" for reply in replies]
    return CheapAnswers(texts, np.array(own), [helper.name] * len(places), answer_type)

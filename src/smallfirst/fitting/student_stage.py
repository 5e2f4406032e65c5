"""Training a student on the learning rows, and adding it to the models that `fit` chooses among."""

import math
from dataclasses import dataclass, replace
from functools import reduce
from itertools import compress

import numpy as np
import pyarrow.compute as pc

from smallfirst.cascade.output_policy import Policy
from smallfirst.core.arrays import Mask
from smallfirst.core.cpu_cores import cores
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.output import Output
from smallfirst.core.prices import Prices
from smallfirst.fitting import split as cutting
from smallfirst.fitting.earlier_rows import earlier_lesson
from smallfirst.metrics.rescoring import targets
from smallfirst.models.local.devices import CORE_HOUR
from smallfirst.models.output_faults import OTHER_TASK
from smallfirst.recording.reader import RecordingReader
from smallfirst.recording.replay import Replay
from smallfirst.rules.proxy_router import Router
from smallfirst.students.head_fitting import MAX_LEARNED_ROWS
from smallfirst.students.learnable_labels import NothingToLearn
from smallfirst.students.reader_choice import ReaderChooser, StudentBudget
from smallfirst.students.student_engine import STUDENT, StudentModel, outputs_of
from smallfirst.students.student_from_requests import Lesson, teach_student
from smallfirst.students.student_replay import may_be_learned, student_outputs, with_student
from smallfirst.task.task import Task

TESTED_PER_ROOT = 16  # rows that test, for the root of all rows: a test gains less from more than a student does
TESTED_BY_AN_HEIR = 0.75  # of the rows, where earlier ones teach
MAX_TESTED = 10_000


@dataclass(frozen=True)
class StudentOptions:
    """`encoder` is `auto`, `ngrams`, a name on the hub or a folder. `price` is for an hour of this machine."""

    encoder: str = "auto"
    tune: bool | None = False  # None where it pays
    price: float | None = None
    latency: float | None = None  # seconds
    learn_from: tuple[Replay, ...] = ()
    earlier_rows: int = MAX_LEARNED_ROWS  # the most that are taken from each
    same_prompt: bool = False  # those are more rows of this very task, and so beyond doubt
    chooser: ReaderChooser | None = None  # of another fit, with what that has encoded

    @classmethod
    def of(
        cls, student: str | None, tune: bool | None, price: float | None, milliseconds: float | None
    ) -> "StudentOptions | None":
        if milliseconds is not None and not milliseconds > 0:
            raise SmallfirstError(f"--student-latency is {milliseconds:g}. Give milliseconds above 0, such as 10.")
        if price is not None and not 0 <= price < math.inf:
            raise SmallfirstError(f"--student-price is {price:g}. Give the price of an hour, such as 0.1.")
        name = student.casefold() if student and student.casefold() in ("auto", "none", "ngrams") else student
        if name == "none" and (tune or price is not None):
            raise SmallfirstError("--student none leaves nothing to tune or to price. Drop one of the flags.")
        return None if name == "none" else cls(name or "auto", tune, price, milliseconds and milliseconds / 1000)


def has_something_to_teach(replay: Replay) -> bool:
    """Whether a student is worth trying beside the other models, where nobody asked for one."""
    return all(model.name != STUDENT for model in replay.models) and _has_texts(replay) and may_be_learned(replay)


@dataclass(frozen=True)
class StudentFit:
    """`rows` have the student as their first model. On the learning side its outputs are out of fold."""

    model: StudentModel
    rows: Replay
    cut: cutting.Split
    learning_rows: int
    personal: set[str]  # the keys of the answers that it was not taught
    inherited: int


def _has_texts(replay: Replay) -> bool:
    table = next(RecordingReader(replay.path).chunks("examples", ["prompt", "messages"])) if replay.path else None
    return table is not None and any(column.null_count < len(table) for column in table.columns)


def teach(
    rows: Replay,
    may_learn: Mask,
    options: StudentOptions,
    task: Task,
    policy: Policy,
    router: Router | None,
    seed: int,
    allowance: float = 0.05,
) -> StudentFit:
    """Raises `NothingToLearn` where no student can be trained."""
    if any(model.name == STUDENT for model in rows.models):
        raise SmallfirstError(
            f"A recorded model is called {STUDENT} too. Leave it out with -m, or give --student none."
        )
    if not _has_texts(rows):
        raise NothingToLearn(f"A student learns from texts, and {rows.path} has none. Add a small model instead.")
    learning, tested, untested = _cut(rows, may_learn, router, bool(options.learn_from), seed)
    used = rows.take(learning | tested)
    tested = tested[learning | tested]
    examples = used.whole_examples
    references, sound = targets(used, examples)
    learners = np.flatnonzero(~tested).tolist()
    prices = Prices(per_hour=CORE_HOUR * cores() if options.price is None else options.price)
    core_second = (prices.per_hour or 0.0) / cores() / 3600 if used.unit == "money" else 1 / cores()
    call_seconds = float(used.cost[-1].mean()) / core_second if core_second else math.inf
    chooser = options.chooser or ReaderChooser(options.encoder)
    chooser.budget = StudentBudget(allowance, call_seconds, len(used), options.latency)
    lesson = teach_student(
        [examples[row] for row in learners],
        [references[row][0] if sound[row] else None for row in learners],
        used.clusters[learners].tolist(),
        task.prompt,
        task.answer_type,
        chooser,
        options.tune,
        seed,
        _earlier(options, task),
        options.same_prompt,
    )
    model = lesson.model

    testers = np.flatnonzero(tested).tolist()
    outputs = dict(zip(testers, student_outputs(model, [examples[row] for row in testers]), strict=True))
    seconds = float(np.mean([output.seconds or 0.0 for output in outputs.values()]))
    judged = [learners[at] for at in lesson.rows]
    out_of_fold = dict(zip(judged, outputs_of(lesson.out_of_fold, [examples[row] for row in judged]), strict=True))
    # Rows that it cannot take keep their share among those that have an honest output.
    foreign = lesson.unreadable[: len(lesson.unreadable) * len(judged) // (len(learners) - len(lesson.unreadable))]
    untaken = [*(learners[at] for at in foreign), *compress(judged, lesson.withheld)]
    out_of_fold |= {row: Output("", fault=OTHER_TASK) for row in untaken}
    outputs |= {row: replace(output, seconds=seconds) for row, output in out_of_fold.items()}

    kept = np.isin(np.arange(len(used)), list(outputs))
    order = np.flatnonzero(kept).tolist()
    whole = with_student(
        used.take(kept), [examples[row] for row in order], [outputs[row] for row in order], model, prices
    )
    whole = policy.applied(whole)
    cut = cutting.Split(whole.take(~tested[kept]), whole.take(tested[kept]), untested)
    return StudentFit(model, whole, cut, len(learners), lesson.personal, lesson.inherited)


def _earlier(options: StudentOptions, task: Task) -> Lesson | None:
    lessons = [earlier_lesson(replay, task.answer_type, options.earlier_rows) for replay in options.learn_from]
    return reduce(lambda one, other: one.beside(other, range(len(other.draws))), lessons) if lessons else None


def _cut(rows: Replay, may_learn: Mask, router: Router | None, inherits: bool, seed: int) -> tuple[Mask, Mask, float]:
    """The rows that learn, those that test, and the share of traffic that cannot be tested. It reads no quality."""
    draws = int(rows.random.sum())
    share = (
        1
        - min(draws * (TESTED_BY_AN_HEIR if inherits else 0.5), TESTED_PER_ROOT * math.sqrt(draws), MAX_TESTED) / draws
    )
    if router:
        cut = cutting.cut_around(router, rows, may_learn, share, seed)
    else:
        cut = cutting.cut(rows, may_learn, share, seed)
    if cut.learning is None or not len(cut.tested):
        raise NothingToLearn("There are too few rows or groups for a student's training set and a test set.")

    def among(side: Replay) -> Mask:
        return np.asarray(pc.is_in(rows.examples["id"], side.examples["id"].combine_chunks()).to_numpy())

    return among(cut.learning), among(cut.tested), cut.untested

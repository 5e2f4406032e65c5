"""From texts and structured answers to a student that fills them field by field."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from smallfirst.core.arrays import Floats, Ints, Mask
from smallfirst.core.progress import progress
from smallfirst.stats.folds import folds
from smallfirst.stats.logistic import logistic
from smallfirst.students.familiarity import novelty_floor
from smallfirst.students.fields.answer_layout import MISSING, ToolArguments, constant
from smallfirst.students.fields.document import Document
from smallfirst.students.fields.field_filling import FieldChoice, Filling, best_option
from smallfirst.students.fields.field_student import (
    FieldStudent,
    allowed_roles,
    answer_evidence,
    field_doubts,
    field_predictions,
    piece_states,
)
from smallfirst.students.fields.layout_learning import LayoutLearner
from smallfirst.students.fields.layout_novelty import KnownLayouts
from smallfirst.students.fields.piece_features import piece_features
from smallfirst.students.fields.saved_field_student import SavedFieldStudent
from smallfirst.students.fields.tagger import Tagger, TaggerInput, Tagging, looked_up
from smallfirst.students.fields.tagger_training import common_features, train_tagger
from smallfirst.students.head_fitting import TrainedStudent, fit_head, numbered
from smallfirst.students.label_encoding import answer_of_label
from smallfirst.students.learnable_labels import MIN_LEARNABLE_SHARE, MIN_ROWS, NothingToLearn, OpenText
from smallfirst.students.reader_choice import ReaderChooser
from smallfirst.students.student_features import FeatureReader, Features
from smallfirst.task.answer_types import AnswerType
from smallfirst.task.prompt import Match

FOLDS = 4
TRIAL_FOLDS = 2
SENTENCE_PIECES = 64  # in longer texts the layout tells more than the encoder's states, which would fill the memory
STATE_SPREAD = 0.5
ENOUGH_TO_TELL = 200  # rows, that a field is open text
# Before any row is seen:
FIELD_PRIORS = {"choosing": (0.0, 3.0, 1.0), "members": (0.0, 1.0, 1.0), "copying": (0.0, 1.0, 0.5)}
ANSWER_PRIOR = (0.0, 1.0, 0.0, 0.0)
FIELD_PRECISION = (0.3, 0.5, 1.0)
ANSWER_PRECISION = (0.5, 4.0, 0.1, 0.5)


@dataclass(frozen=True)
class FieldSample:
    """`values` are the parsed answers by row, without those that must not be learned."""

    texts: Sequence[str]
    matches: Sequence[Match]
    draws: Sequence[int]
    answers: Sequence[str | None]
    values: Mapping[int, Any]
    answer_type: AnswerType
    fence: str | None

    @cached_property
    def documents(self) -> list[Document]:
        return list(map(Document, self.texts))

    @cached_property
    def learner(self) -> LayoutLearner:
        return LayoutLearner(self.documents, self.matches, self.draws, self.values)

    @cached_property
    def piece_features(self) -> list[Ints]:
        return list(map(piece_features, self.documents))

    def require_learnable(self) -> None:
        """Names the fields that stand in the way."""
        size = len(self.texts)
        if size < MIN_ROWS:
            raise NothingToLearn(
                f"A student needs at least {MIN_ROWS} rows to learn from, and has {size}. Record more."
            )
        if self.learner.is_learnable.mean() >= MIN_LEARNABLE_SHARE:
            return
        gaps = Counter[str]()
        for path, rows in self.learner.gaps.items():
            is_call = any(isinstance(self.values[row], ToolArguments) for row in rows)
            gaps[".".join(path[is_call:])] += len(rows)
        names = [name for name, rows in gaps.most_common(3) if name and rows >= MIN_LEARNABLE_SHARE * size]
        if not names:
            raise NothingToLearn(
                f"A student could make under {MIN_LEARNABLE_SHARE:.0%} of these answers by choosing and copying. "
                "Record more rows, or add a small language model with `smallfirst record RECORDING -m MODEL`."
            )
        raise (OpenText if size >= ENOUGH_TO_TELL else NothingToLearn)(
            f"What blocks a student is {' and '.join(names)}, whose values are neither labels nor in the request. If "
            f"you can do without, fit again with {' '.join(f'--field {name}=ignore' for name in names)}"
        )


def train_field_student(sample: FieldSample, chooser: ReaderChooser, seed: int) -> TrainedStudent[FieldStudent]:
    sample.require_learnable()
    reader = chooser.choose(sample.texts, lambda one, rows: _fit(sample, rows, one, seed, True), seed, copies=True)
    return _fit(sample, np.arange(len(sample.texts)), reader, seed, False)


def _squared_error(scores: Floats, targets: Floats) -> float:
    return float(np.square(scores.clip(0, 1) - targets).mean())


def _fit(
    sample: FieldSample, rows: Ints, reader: FeatureReader, seed: int, is_trial: bool
) -> TrainedStudent[FieldStudent]:
    layout = sample.learner.layout.model_copy(update={"fence": sample.fence})
    documents = [sample.documents[row] for row in rows]
    groups = numbered(np.array(sample.draws)[rows])
    targets = sample.learner.targets[rows]
    is_short = statistics.median(map(len, documents)) <= SENTENCE_PIECES
    reads_states = bool(reader.encoder and layout.role_count and is_short and not reader.in_windows)
    texts, honest = [sample.texts[row] for row in rows], np.ones(len(rows), dtype=bool)
    fitted = fit_head(reader, texts, targets, groups, honest, None if is_trial else _squared_error, seed, reads_states)
    states, scaling = _states(documents, fitted.features, reader) if reads_states else ([None] * len(rows), None)
    tagger, taggings = None, [Tagging({}, np.zeros(0))] * len(rows)
    if layout.role_count:
        tagger, taggings = _tagger(
            sample, rows, states, targets, fitted.scores, folds(groups, TRIAL_FOLDS if is_trial else FOLDS, seed), seed
        )
    fillings = [Filling(layout, *parts) for parts in zip(documents, fitted.scores, taggings, strict=True)]
    layouts, known = KnownLayouts.fit(documents)
    wrong = np.ones(len(rows), dtype=bool)
    for at, (filling, row) in enumerate(zip(fillings, rows.tolist(), strict=True)):
        if filling.is_whole and (answer := sample.answers[row]) is not None:
            wrong[at] = not sample.answer_type.same(answer_of_label(layout.label(filling.value)), answer)
    field_weights = _field_weights(fillings, [sample.values.get(row) for row in rows.tolist()], targets)
    evidence = answer_evidence([field_doubts(one, field_weights) for one in fillings], known, fitted.familiarity)
    whole = np.array([filling.is_whole for filling in fillings])
    weights = logistic(evidence[whole], 1.0 - wrong[whole], np.array(ANSWER_PRIOR), np.array(ANSWER_PRECISION))
    if tagger and not is_short:
        fitted.settings["novelty_floor"] = 0.0  # the layout tells it better
    saved = SavedFieldStudent(
        **fitted.settings,
        kind="fields",
        learned_rows=len(rows),
        layout=layout,
        reads_states=reads_states,
        field_weights=field_weights,
        answer_weights=weights.tolist(),
        layout_floor=novelty_floor(known) if tagger and not is_short else 0.0,
    )
    student = FieldStudent(saved, fitted.head, fitted.reader, layouts, tagger, scaling)
    guesses = field_predictions(saved, fillings, known, fitted.familiarity, fitted.features)
    return TrainedStudent(student, guesses, np.arange(len(rows)), wrong)


def _states(
    documents: Sequence[Document], features: Features, reader: FeatureReader
) -> tuple[Sequence[Floats | None], Floats]:
    assert reader.encoder
    states = [piece_states(*pair, reader.encoder) for pair in zip(documents, features.states, strict=True)]
    some = np.concatenate(states[:1000])
    scaling = np.stack([some.mean(axis=0), np.full(some.shape[1], (some.std() + 1e-6) / STATE_SPREAD)]).astype(
        np.float32
    )
    return [(own - scaling[0]) / scaling[1] for own in states], scaling


def _tagger(
    sample: FieldSample,
    rows: Ints,
    states: Sequence[Floats | None],
    targets: Floats,
    scores: Floats,
    parts: Sequence[Mask],
    seed: int,
) -> tuple[Tagger, list[Tagging]]:
    """The mean of the folds' taggers, and what each made of the rows that it never saw."""
    layout = sample.learner.layout
    features = [sample.piece_features[row] for row in rows]
    hashes = common_features(features, 2 * layout.role_count + 1)
    options = targets[:, : len(layout.root.options)]
    given = allowed_roles(layout, [int(own.argmax()) if own.any() else None for own in options])
    guessed = allowed_roles(layout, [best_option(layout.root, own)[0] for own in scores])
    inputs = list(map(TaggerInput, (looked_up(own, hashes) for own in features), states, given))
    taggers: list[Tagger] = []
    taggings: dict[int, Tagging] = {}
    with progress("Learning to copy", len(parts), quiet=True) as advance:
        for left_out in parts:
            learned = [at for at in np.flatnonzero(~left_out).tolist() if rows[at] in sample.values] or [0]
            tags = [sample.learner.tags[rows[at]] for at in learned]
            taggers.append(train_tagger([inputs[at] for at in learned], tags, hashes, seed + len(taggers)))
            unseen = np.flatnonzero(left_out).tolist()
            taggings |= dict(
                zip(unseen, taggers[-1].tag([replace(inputs[at], roles=guessed[at]) for at in unseen]), strict=True)
            )
            advance(1)
    names = ("feature_weights", "state_weights", "transitions")
    mean = Tagger(hashes, *(np.mean([getattr(tagger, name) for tagger in taggers], axis=0) for name in names))
    return mean, [taggings[at] for at in range(len(rows))]


def _is_right(choice: FieldChoice, value: Any, targets: Floats) -> bool:
    if choice.column is not None:
        return bool(targets[choice.column :][: len(choice.value)].tolist() == choice.value)
    for key in choice.path:
        value = value.get(key, MISSING) if isinstance(value, dict) else MISSING
    if isinstance(value, list) and isinstance(choice.value, list):
        return sorted(map(constant, value)) == sorted(map(constant, choice.value))
    return bool(value == choice.value)


def _field_weights(fillings: Sequence[Filling], values: Sequence[Any], targets: Floats) -> dict[str, Any]:
    weights = {}
    for means, prior in FIELD_PRIORS.items():
        rows = np.array(
            [
                (1, *choice.evidence, _is_right(choice, value, own))
                for filling, value, own in zip(fillings, values, targets, strict=True)
                for choice in filling.choices
                if choice.means == means
            ],
            dtype=np.float64,
        ).reshape(-1, 4)
        weights[means] = logistic(rows[:, :3], rows[:, 3], np.array(prior), np.array(FIELD_PRECISION)).tolist()
    return weights

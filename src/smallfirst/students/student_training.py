"""From texts and their labels to a student."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from smallfirst.core.arrays import Ints, Mask
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.lazy_imports import require_extra
from smallfirst.encoders.sentence_encoder import SentenceEncoder
from smallfirst.stats.calibration import Calibration
from smallfirst.stats.folds import portion
from smallfirst.students.head_fitting import TrainedStudent, fit_head, numbered
from smallfirst.students.kernel_ridge import mean_loss, one_hot
from smallfirst.students.learnable_labels import label_classes, learnable_labels
from smallfirst.students.predictions import best_and_margin
from smallfirst.students.reader_choice import ReaderChooser
from smallfirst.students.saved_student import SavedStudent
from smallfirst.students.student import Student, label_predictions, likeness_to_names
from smallfirst.students.student_features import FeatureReader
from smallfirst.students.word_evidence import USUAL, WordEvidence

UNTUNED_SHARE = 0.15
NAMED_LABELS = 8  # from which their names say what they are about, unlike yes and no
NAME_WEIGHTS = (0.0, 0.1, 0.25)
QUICK_CHANCES = (0.98, 0.96, 0.94, 0.92, 0.9, 0.87, 0.84, 0.8, 0.75, 0.7)


@dataclass(frozen=True)
class _Sample:
    texts: list[str]
    labels: tuple[str, ...]
    classes: Ints
    groups: Ints

    def take(self, rows: Ints) -> "_Sample":
        groups = np.unique(self.groups[rows], return_inverse=True)[1]
        return _Sample([self.texts[row] for row in rows], self.labels, self.classes[rows], groups)


def train_student(
    texts: Sequence[str],
    labels: Sequence[str],
    groups: Ints | None = None,
    *,
    chooser: ReaderChooser | None = None,
    tune: bool | None = False,
    seed: int = 0,
) -> TrainedStudent[Student]:
    """Learn to give each text its label. Rows with the same number in `groups` stay in one fold.

    Where `tune` is None, the encoder is tuned if that is quick and pays.
    """
    chooser = chooser or ReaderChooser()
    if tune and chooser.asked == "ngrams":
        raise SmallfirstError("--tune tunes an encoder, and --student ngrams has none. Leave out one of the two.")
    if tune:
        require_extra("local", "--tune")
    learnable = learnable_labels(labels)
    groups = numbered(np.arange(len(texts)) if groups is None else np.asarray(groups))
    sample = _Sample(list(texts), learnable, label_classes(labels, learnable), groups)
    reader = chooser.choose(texts, lambda one, rows: _fit(sample.take(rows), one, None), seed, bool(tune))
    if tune:
        return _tuned(sample, reader, seed)
    trained = _fit(sample, reader, seed)
    if tune is None and chooser.may_tune(reader, texts, trained):
        tuned = _tuned(sample, reader, seed)
        frozen = replace(trained, out_of_fold=trained.out_of_fold.take(tuned.rows), wrong=trained.wrong[tuned.rows])
        return tuned if chooser.budget.deferral(tuned) < chooser.budget.deferral(frozen) else trained
    quick = chooser.quick_reader(reader, texts)
    return _behind(_fit(sample, quick, None), trained, chooser, texts) if quick else trained


def _tuned(sample: _Sample, reader: FeatureReader, seed: int) -> TrainedStudent[Student]:
    """A tuned encoder remembers its rows' answers, so only rows kept from it can be predicted out of fold."""
    from smallfirst.students.encoder_tuning import tuned_graph

    assert reader.encoder
    untuned = portion(sample.groups, UNTUNED_SHARE, seed)
    tuning = sample.take(np.flatnonzero(~untuned))
    graph = tuned_graph(reader.encoder, tuning.texts, tuning.classes, len(sample.labels) + 1, seed)
    encoder = SentenceEncoder(reader.encoder.files, graph, form="int8")
    return _fit(sample, FeatureReader(encoder), seed, untuned, graph)


def _behind(
    quick: TrainedStudent[Student], slow: TrainedStudent[Student], chooser: ReaderChooser, texts: Sequence[str]
) -> TrainedStudent[Student]:
    """The quick one answers first where it is sure, if the encoder's time that this spares is worth its errors."""
    seconds = chooser.seconds(slow.student.reader, texts)
    options = [(chooser.budget.cost(slow, seconds), slow)]
    for chance in QUICK_CHANCES:
        unsure = quick.out_of_fold.chance < chance
        guesses = quick.out_of_fold.replaced(np.flatnonzero(unsure), slow.out_of_fold.take(np.flatnonzero(unsure)))
        wrong = np.where(unsure, slow.wrong, quick.wrong)
        both = TrainedStudent(slow.student.behind(quick.student, chance), guesses, slow.rows, wrong)
        options.append((chooser.budget.cost(both, seconds * float(unsure.mean())), both))
    return min(options, key=lambda option: option[0])[1]


def _names(labels: Sequence[str]) -> list[str]:
    """Each label as words, where all are such. They teach like one more text for each."""
    names = [" ".join(re.findall(r"[A-Z]?[^\W\dA-Z_]+|[A-Z]+", _spoken(label))).casefold() for label in labels]
    return names if len(set(filter(None, names))) >= max(NAMED_LABELS, 0.9 * len(labels)) else []


def _spoken(label: str) -> str:
    return str(json.loads(label)) if label.startswith('"') else label


def _fit(
    sample: _Sample, reader: FeatureReader, seed: int | None, honest: Mask | None = None, graph: bytes | None = None
) -> TrainedStudent[Student]:
    """All rows teach the head, and the `honest` ones calibrate it. Without a seed, it takes the usual settings."""
    size = len(sample.texts)
    names = [] if reader.compared else _names(sample.labels)
    rows = np.arange(size) if honest is None else np.flatnonzero(honest)
    targets = one_hot(np.r_[sample.classes, np.arange(len(names))], len(sample.labels) + 1)
    groups = np.r_[sample.groups, sample.groups.max() + 1 + np.arange(len(names))]
    judged = np.isin(np.arange(len(groups)), rows)
    loss = None if seed is None else mean_loss
    fitted = fit_head(reader, [*sample.texts, *names], targets, groups, judged, loss, seed or 0, graph=graph)
    scores, vectors, named, weight = fitted.scores[rows], fitted.features.vectors, None, 0.0
    if names and vectors is not None:
        named = np.vstack([vectors[size:], vectors[:size].mean(axis=0)])
        likeness = likeness_to_names(vectors[rows], named)
        weight = min(NAME_WEIGHTS, key=lambda weight: mean_loss(scores + weight * likeness, targets[rows]))
        scores = scores + weight * likeness
    best, margins = best_and_margin(scores)
    wrong = best != sample.classes[rows]
    words, unknown, negates = WordEvidence.fit(sample.texts)
    # A whole encoder has met the words elsewhere. Of a pair, it matters only whether both have one.
    knows_words = reader.compared or (reader.encoder and reader.encoder.form != "embeddings")
    saved = SavedStudent(
        **fitted.settings,
        labels=sample.labels,
        learned_rows=size,
        calibration=Calibration.fit(margins, 1.0 - wrong),
        name_weight=weight,
        usual_unknown=1.0 if knows_words else float(np.quantile(unknown, USUAL)),
    )
    negates &= not reader.compared
    student = Student(
        saved, fitted.head, fitted.reader, None if reader.compared else words, named if weight else None, graph
    )
    read = fitted.features.take(rows)
    guesses = label_predictions(saved, scores, fitted.familiarity[rows], read, unknown[rows], negates[rows])
    return TrainedStudent(student, guesses, rows, wrong)

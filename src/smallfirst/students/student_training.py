"""From texts and a large model's answers to a student."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from smallfirst.core.arrays import Ints, Mask
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.lazy_imports import require_extra
from smallfirst.core.progress import log, progress
from smallfirst.encoders.encoder_choice import REVISIONS, pick_encoder
from smallfirst.encoders.ngrams import MAX_FEATURES, Ngrams
from smallfirst.encoders.sentence_encoder import SentenceEncoder
from smallfirst.models.checkpoints import NotOnTheHub
from smallfirst.stats.calibration import Calibration
from smallfirst.stats.folds import portion
from smallfirst.students.familiarity import novelty_floor, out_of_fold_familiarity
from smallfirst.students.kernel_ridge import choose_settings, kernel_ridge, one_hot
from smallfirst.students.learnable_labels import NothingToLearn, label_classes, learnable_labels
from smallfirst.students.predictions import Predictions, best_and_margin
from smallfirst.students.saved_student import SavedEncoder, SavedStudent, graph_hash
from smallfirst.students.student import Student
from smallfirst.students.student_features import read_features
from smallfirst.students.student_head import StudentHead

MAX_LEARNED_ROWS = 12_000  # the head takes their square in memory, 0.6 GB, and their cube in time
MAX_NGRAM_WEIGHTS = 16_000_000  # n-grams times classes
UNTUNED_SHARE = 0.15


@dataclass(frozen=True)
class TrainedStudent:
    """`out_of_fold` has a prediction for each position in `rows`, made without that row's group.

    Those are all the rows, or a random sample where there are over `MAX_LEARNED_ROWS` or the encoder was tuned. The
    student has learned from the others too, or may have, so none of the rows that it was given can test it.
    """

    student: Student
    out_of_fold: Predictions
    rows: Ints


@dataclass(frozen=True)
class _Sample:
    """The rows that are learned from."""

    positions: Ints
    texts: list[str]
    labels: tuple[str, ...]
    classes: Ints
    groups: Ints

    @property
    def class_count(self) -> int:
        return len(self.labels) + 1


def train_student(
    texts: Sequence[str],
    labels: Sequence[str],
    groups: Ints | None = None,
    *,
    encoder: str | SentenceEncoder = "auto",
    tune: bool = False,
    seed: int = 0,
) -> TrainedStudent:
    """Learn to give each text its label. Rows with the same number in `groups` stay in one fold.

    `encoder` is `auto`, `ngrams`, a name on the hub, a folder, or one that is loaded.
    """
    if tune:
        if encoder == "ngrams":
            raise SmallfirstError("--tune tunes an encoder, and --student ngrams has none. Leave out one of the two.")
        require_extra("local", "--tune")
    sample = _draw_sample(texts, labels, np.arange(len(texts)) if groups is None else np.asarray(groups), seed)
    frozen = load_encoder(encoder, sample.texts, required=tune) if isinstance(encoder, str) else encoder
    if frozen is None or not tune:
        return _fit_head(sample, frozen, None, np.ones(len(sample.texts), dtype=bool), seed)

    from smallfirst.students.encoder_tuning import tuned_graph

    # A tuned encoder remembers its rows' answers, so only rows kept from it can be predicted out of fold.
    untuned = portion(sample.groups, UNTUNED_SHARE, seed)
    tuning_texts = [sample.texts[row] for row in np.flatnonzero(~untuned)]
    graph = tuned_graph(frozen, tuning_texts, sample.classes[~untuned], sample.class_count, seed)
    return _fit_head(sample, SentenceEncoder(frozen.files, graph), graph, untuned, seed)


def _draw_sample(texts: Sequence[str], answers: Sequence[str], groups: Ints, seed: int) -> _Sample:
    if not len(texts) == len(answers) == len(groups):
        raise ValueError(f"There are {len(texts)} texts, {len(answers)} labels and {len(groups)} groups.")
    positions = np.sort(np.random.default_rng(seed).permutation(len(texts))[:MAX_LEARNED_ROWS])
    drawn_answers = [answers[row] for row in positions]
    labels = learnable_labels(drawn_answers)
    numbered_groups = np.unique(groups[positions], return_inverse=True)[1]
    if not numbered_groups.any():
        raise NothingToLearn("All the rows are of one input or group, so a student cannot be judged. Record others.")
    drawn_texts = [texts[row] for row in positions]
    return _Sample(positions, drawn_texts, labels, label_classes(drawn_answers, labels), numbered_groups)


def load_encoder(asked: str, texts: Sequence[str], required: bool) -> SentenceEncoder | None:
    if asked == "ngrams":
        return None
    try:
        name = pick_encoder(texts) if asked == "auto" else asked
        return SentenceEncoder.load(name, REVISIONS.get(name))
    except NotOnTheHub as error:
        if asked != "auto" or required:
            raise
        log.warning(f"The student reads n-grams alone, so it will defer more. {error}")
        return None


def _fit_head(
    sample: _Sample, encoder: SentenceEncoder | None, graph: bytes | None, honest: Mask, seed: int
) -> TrainedStudent:
    """All rows teach the head. The `honest` ones choose its settings and calibrate it."""
    ngrams = Ngrams.fit(sample.texts, min(MAX_FEATURES, MAX_NGRAM_WEIGHTS // sample.class_count))
    with progress("Encoding the inputs", len(sample.texts), quiet=True) as advance:
        features = read_features(sample.texts, encoder, ngrams, advance)
    kernel, penalty = choose_settings(features, sample.classes, sample.class_count, sample.groups, honest, seed)
    ridge = kernel_ridge(kernel.matrix(features), one_hot(sample.classes, sample.class_count), sample.groups, penalty)
    scores = ridge.out_of_fold[honest]
    familiarity = out_of_fold_familiarity(features, sample.groups)[honest]
    best, margins = best_and_margin(scores)
    saved = SavedStudent(
        labels=sample.labels,
        learned_rows=len(sample.texts),
        encoder=_saved_encoder(encoder, graph) if encoder else None,
        kernel=kernel,
        penalty=penalty,
        calibration=Calibration.fit(margins, (best == sample.classes[honest]).astype(float)),
        novelty_floor=novelty_floor(familiarity),
    )
    head = StudentHead.from_weights(kernel, features, ridge.weights)
    return TrainedStudent(
        student=Student(saved, head, encoder, ngrams if kernel.ngram_share else None, graph),
        out_of_fold=Predictions.from_scores(
            saved, scores, familiarity, features.overlong[honest], features.tokens[honest]
        ),
        rows=sample.positions[honest],
    )


def _saved_encoder(encoder: SentenceEncoder, graph: bytes | None) -> SavedEncoder:
    return SavedEncoder(
        name=encoder.files.model,
        revision=encoder.files.revision,
        window=encoder.tokenizer.window,
        tuned_graph=graph_hash(graph),
    )

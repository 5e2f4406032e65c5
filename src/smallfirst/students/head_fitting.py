"""What all students' training shares: reading the texts, and fitting the head with out-of-fold scores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np

from smallfirst.core.arrays import Floats, Ints, Mask
from smallfirst.core.progress import progress
from smallfirst.encoders.ngrams import MAX_FEATURES
from smallfirst.students.familiarity import novelty_floor, out_of_fold_familiarity
from smallfirst.students.kernel import Kernel, sharpness_for
from smallfirst.students.kernel_ridge import choose_settings, kernel_ridge
from smallfirst.students.learnable_labels import NothingToLearn
from smallfirst.students.predictions import Predictions
from smallfirst.students.saved_student import SavedEncoder, graph_hash
from smallfirst.students.student_features import FeatureReader, Features
from smallfirst.students.student_head import StudentHead

MAX_LEARNED_ROWS = 12_000  # the head takes their square in memory, 0.6 GB, and their cube in time
MAX_NGRAM_WEIGHTS = 16_000_000  # n-grams times classes
USUAL_NGRAM_SHARE = 0.25
USUAL_PENALTY = 0.3

S = TypeVar("S")


@dataclass(frozen=True)
class TrainedStudent(Generic[S]):
    """`out_of_fold` has a prediction for each position in `rows`, made without that row's group.

    Those are all the rows, or a random sample where the encoder was tuned. The student has learned from the others
    too, so none of the rows that it was given can test it.
    """

    student: S
    out_of_fold: Predictions
    rows: Ints
    wrong: Mask


def numbered(groups: Ints) -> Ints:
    numbers = np.unique(groups, return_inverse=True)[1]
    if not numbers.any():
        raise NothingToLearn("All the rows are of one input or group, so a student cannot be judged. Record others.")
    return numbers


@dataclass(frozen=True)
class FittedHead:
    """`scores` and `familiarity` are out of fold, and `settings` the fields of a `SavedClassifier`."""

    reader: FeatureReader
    head: StudentHead
    features: Features
    scores: Floats
    familiarity: Floats
    settings: dict[str, Any]


def fit_head(
    reader: FeatureReader,
    texts: Sequence[str],
    targets: Floats,
    groups: Ints,
    honest: Mask,
    loss: Callable[[Floats, Floats], float] | None,
    seed: int,
    states: bool = False,
    graph: bytes | None = None,
) -> FittedHead:
    """All rows teach. The `honest` ones choose the settings by the `loss`, and without one the usual are taken."""
    with progress("Encoding the inputs", len(texts), quiet=True) as advance:
        reader, features = reader.fitted(
            texts, min(MAX_FEATURES, MAX_NGRAM_WEIGHTS // targets.shape[1]), advance, states
        )
    share = 1.0 if features.vectors is None else USUAL_NGRAM_SHARE
    kernel, penalty = Kernel(sharpness=sharpness_for(features), ngram_share=share), USUAL_PENALTY
    if loss:
        kernel, penalty = choose_settings(features, targets, loss, groups, honest, seed)
    ridge = kernel_ridge(kernel.matrix(features), targets, groups, penalty)
    familiarity = out_of_fold_familiarity(features, groups)
    encoder = reader.encoder and SavedEncoder(
        name=reader.encoder.files.model,
        revision=reader.encoder.files.revision,
        window=reader.encoder.tokenizer.window,
        tuned_graph=graph_hash(graph),
        form=reader.encoder.form,
    )
    settings: dict[str, Any] = {
        "encoder": encoder,
        "kernel": kernel,
        "penalty": penalty,
        "in_windows": reader.in_windows,
    }
    settings |= {"compared": reader.compared, "novelty_floor": novelty_floor(familiarity[honest])}
    reader = reader if kernel.ngram_share or reader.compared else replace(reader, ngrams=None)
    head = StudentHead.from_weights(kernel, features, ridge.weights)
    return FittedHead(reader, head, features, ridge.out_of_fold, familiarity, settings)

"""A trained student that chooses among labels, ready to answer."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from scipy.special import softmax

from smallfirst.core.arrays import Floats, Mask
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.saved_state import Arrays
from smallfirst.encoders.sentence_encoder import SentenceEncoder
from smallfirst.students.predictions import Predictions, best_and_margin
from smallfirst.students.saved_student import SavedClassifier, SavedStudent, graph_hash
from smallfirst.students.student_features import FeatureReader, Features
from smallfirst.students.student_head import StudentHead
from smallfirst.students.word_evidence import WordEvidence, trust

CHUNK_ROWS = 1024  # encoded at once: enough to find texts of like length
NAME_SHARPNESS = 10
QUICK = "quick."  # the prefix of its arrays


def restored(
    saved: SavedClassifier, arrays: Arrays, graph: bytes | None, columns: int
) -> tuple[FeatureReader, StudentHead]:
    """This loads the encoder at its pinned revision, and downloads it where it is not yet on this machine."""
    if graph_hash(graph) != (saved.encoder.tuned_graph if saved.encoder else None):
        raise SmallfirstError("The student's tuned encoder is missing or damaged. Restore it, or fit again.")
    needed = {"intercepts"}
    if saved.encoder or saved.compared:
        needed |= {"vectors", "vector_weights"}
    if saved.kernel.ngram_share:
        needed |= {"ngram_hashes", "ngram_idf", "ngram_weights"}
    if not needed <= set(arrays) or len(arrays["intercepts"]) != columns:
        raise SmallfirstError("The student's arrays are not its own. Restore them, or fit again.")
    encoder = None
    if saved.encoder:
        encoder = SentenceEncoder.load(saved.encoder.name, saved.encoder.revision, graph=graph, form=saved.encoder.form)
    reader = FeatureReader(encoder, saved.in_windows, saved.compared).with_arrays(arrays)
    return reader, StudentHead.from_arrays(saved.kernel, arrays)


def likeness_to_names(vectors: Floats, names: Floats) -> Floats:
    """A share for each label, and none for the rare ones. `names` has their vectors, and then the texts' centre."""
    own, theirs = (side.astype(np.float64) - names[-1] for side in (vectors, names[:-1]))
    own, theirs = (side / np.linalg.norm(side, axis=1, keepdims=True).clip(1e-9) for side in (own, theirs))
    return np.column_stack([softmax(NAME_SHARPNESS * own @ theirs.T, axis=1), np.zeros(len(vectors))])


def label_predictions(
    saved: SavedStudent, scores: Floats, familiarity: Floats, features: Features, unknown: Floats, negates: Mask
) -> Predictions:
    best, margin = best_and_margin(scores)
    return Predictions(
        labels=[saved.labels[place] for place in best],
        margin=margin,
        probability=saved.calibration.probability(margin) * trust(unknown, saved.usual_unknown),
        familiarity=familiarity.astype(np.float64),
        rare=margin < 0,
        novel=(familiarity < saved.novelty_floor) | negates,
        overlong=features.overlong,
        tokens=features.tokens,
    )


@dataclass(frozen=True, eq=False)
class Student:
    """To store one, keep `saved`, `arrays()` and `graph`. Threads may share it."""

    saved: SavedStudent
    head: StudentHead = field(repr=False)
    reader: FeatureReader
    words: WordEvidence | None = field(repr=False)
    names: Floats | None = field(repr=False)
    graph: bytes | None = field(default=None, repr=False)  # the tuned encoder, as an ONNX model
    quick: "Student | None" = None

    @classmethod
    def restore(cls, saved: SavedStudent, arrays: Arrays, graph: bytes | None = None) -> Self:
        reader, head = restored(saved, arrays, graph, len(saved.labels) + 1)
        words = WordEvidence(arrays["known_words"]) if "known_words" in arrays else None
        of_quick = {name.removeprefix(QUICK): array for name, array in arrays.items() if name.startswith(QUICK)}
        quick = Student.restore(saved.quick, of_quick) if saved.quick else None
        return cls(saved, head, reader, words, arrays.get("label_names"), graph, quick)

    def behind(self, quick: "Student", chance: float) -> Self:
        return replace(
            self, saved=self.saved.model_copy(update={"quick": quick.saved, "quick_from": chance}), quick=quick
        )

    def arrays(self) -> Arrays:
        arrays = self.head.arrays() | self.reader.arrays()
        arrays |= {"known_words": self.words.hashes} if self.words else {}
        arrays |= {} if self.names is None else {"label_names": self.names}
        return arrays | {QUICK + name: array for name, array in (self.quick.arrays() if self.quick else {}).items()}

    def predict(self, texts: Sequence[str]) -> Predictions:
        """A text's prediction does not depend on the other texts."""
        if not self.quick:
            return self._by_itself(texts)
        first = self.quick.predict(texts)
        unsure = np.flatnonzero(first.chance < self.saved.quick_from)
        return (
            first.replaced(unsure, self._by_itself([texts[row] for row in unsure.tolist()])) if len(unsure) else first
        )

    def _by_itself(self, texts: Sequence[str]) -> Predictions:
        scores = np.empty((len(texts), len(self.saved.labels) + 1))
        familiarity = np.empty(len(texts))
        read = Features(None, None, np.empty(len(texts), dtype=np.int64), np.empty(len(texts), dtype=bool))
        for start in range(0, len(texts), CHUNK_ROWS):
            chunk = slice(start, start + CHUNK_ROWS)
            features = self.reader.read(texts[chunk])
            read.overlong[chunk], read.tokens[chunk] = features.overlong, features.tokens
            scores[chunk], familiarity[chunk] = self.head.scores_and_familiarity(features)
            if self.names is not None and features.vectors is not None:
                scores[chunk] += self.saved.name_weight * likeness_to_names(features.vectors, self.names)
        doubts = self.words.read(texts) if self.words else (np.zeros(len(texts)), np.zeros(len(texts), dtype=bool))
        return label_predictions(self.saved, scores, familiarity, read, *doubts)

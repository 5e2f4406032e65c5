"""A trained student, ready to answer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.saved_state import Arrays
from smallfirst.encoders.ngrams import Ngrams
from smallfirst.encoders.sentence_encoder import SentenceEncoder
from smallfirst.students.predictions import Predictions
from smallfirst.students.saved_student import SavedStudent, graph_hash
from smallfirst.students.student_features import read_features
from smallfirst.students.student_head import StudentHead

CHUNK_ROWS = 1024  # encoded at once: enough to find texts of like length
HEAD_ROWS = 128  # compared with every learned row at once


@dataclass(frozen=True, eq=False)
class Student:
    """To store one, keep `saved`, `arrays()` and `graph`. Threads may share it."""

    saved: SavedStudent
    head: StudentHead = field(repr=False)
    encoder: SentenceEncoder | None
    ngrams: Ngrams | None = field(repr=False)
    graph: bytes | None = field(repr=False)  # the tuned encoder, as an ONNX model

    @classmethod
    def restore(
        cls, saved: SavedStudent, arrays: Arrays, graph: bytes | None = None, *, threads: int | None = None
    ) -> Self:
        """This loads the encoder at its pinned revision, and downloads it where it is not yet on this machine."""
        if graph_hash(graph) != (saved.encoder.tuned_graph if saved.encoder else None):
            raise SmallfirstError("The student's tuned encoder is missing or damaged. Restore it, or fit again.")
        needed = {"intercepts"}
        if saved.encoder:
            needed |= {"vectors", "vector_weights"}
        if saved.kernel.ngram_share:
            needed |= {"ngram_hashes", "ngram_idf", "ngram_weights"}
        if set(arrays) != needed or len(arrays["intercepts"]) != len(saved.labels) + 1:
            raise SmallfirstError("The student's arrays are not its own. Restore them, or fit again.")
        encoder = None
        if saved.encoder:
            encoder = SentenceEncoder.load(saved.encoder.name, saved.encoder.revision, graph=graph, threads=threads)
        ngrams = Ngrams(arrays["ngram_hashes"], arrays["ngram_idf"]) if saved.kernel.ngram_share else None
        return cls(saved, StudentHead.from_arrays(saved.kernel, arrays), encoder, ngrams, graph)

    def arrays(self) -> Arrays:
        vocabulary = {"ngram_hashes": self.ngrams.hashes, "ngram_idf": self.ngrams.weights} if self.ngrams else {}
        return self.head.arrays() | vocabulary

    def predict(self, texts: Sequence[str]) -> Predictions:
        """A text's prediction does not depend on the other texts."""
        scores = np.empty((len(texts), len(self.saved.labels) + 1))
        familiarity = np.empty(len(texts))
        overlong = np.empty(len(texts), dtype=bool)
        tokens = np.empty(len(texts), dtype=np.int64)
        for start in range(0, len(texts), CHUNK_ROWS):
            chunk = slice(start, start + CHUNK_ROWS)
            features = read_features(texts[chunk], self.encoder, self.ngrams)
            overlong[chunk] = features.overlong
            tokens[chunk] = features.tokens
            for rows in np.split(np.arange(len(features)), range(HEAD_ROWS, len(features), HEAD_ROWS)):
                part = features if len(rows) == len(features) else features.take(rows)
                scores[start + rows], familiarity[start + rows] = self.head.scores_and_familiarity(part)
        return Predictions.from_scores(self.saved, scores, familiarity, overlong, tokens)

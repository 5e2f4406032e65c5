"""A trained student that fills its answers field by field, ready to answer."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from scipy.special import expit

from smallfirst.core.arrays import Floats, Mask
from smallfirst.core.saved_state import Arrays
from smallfirst.core.temp_storage import chunks
from smallfirst.encoders.sentence_encoder import SentenceEncoder
from smallfirst.students.fields.answer_layout import AnswerLayout
from smallfirst.students.fields.document import Document
from smallfirst.students.fields.field_filling import FieldPath, Filling, best_option
from smallfirst.students.fields.layout_novelty import KnownLayouts
from smallfirst.students.fields.piece_features import piece_features
from smallfirst.students.fields.saved_field_student import SavedFieldStudent
from smallfirst.students.fields.tagger import Tagger, TaggerInput, Tagging, looked_up
from smallfirst.students.predictions import DECIMALS, Predictions
from smallfirst.students.student import restored
from smallfirst.students.student_features import FeatureReader, Features
from smallfirst.students.student_head import StudentHead

CHUNK_ROWS = 256


def piece_states(document: Document, states: Floats | None, encoder: SentenceEncoder) -> Floats:
    """Each piece's, from its first and last token. Beyond the window's first half, a text has none."""
    by_piece = np.zeros((len(document), encoder.width), dtype=np.float32)
    if states is not None and len(document):
        ends = encoder.tokenizer.token_ends(document.text)
        read = len(states) if len(ends) <= len(states) else len(states) // 2
        first, last = np.searchsorted(ends, document.starts, side="right"), np.searchsorted(ends, document.ends)
        within = np.maximum(first, last) < read
        by_piece[within] = (states[first[within]].astype(np.float32) + states[last[within]]) / 2
    return by_piece


def allowed_roles(layout: AnswerLayout, options: Sequence[int | None]) -> list[Mask]:
    """For each answer, by the option at its root, such as the tool that it calls."""
    masks = {}
    for place in set(options):
        roles = layout.root.roles(None if place is None else layout.root.options[place])
        masks[place] = np.isin(np.arange(layout.role_count), list(roles))
    return [masks[place] for place in options]


def field_doubts(filling: Filling, weights: Mapping[str, Sequence[float]]) -> list[float]:
    """For each field, minus the log of the chance that it is right."""
    doubts = defaultdict[FieldPath, float](float)
    for choice in filling.choices:
        level, first, second = weights[choice.means]
        log_odds = level + first * choice.evidence[0] + second * choice.evidence[1]
        doubts[choice.path] += math.log1p(math.exp(-max(log_odds, -30)))
    return list(doubts.values()) or [0.0]


def answer_evidence(doubts: Sequence[Sequence[float]], known: Floats, familiarity: Floats) -> Floats:
    total = np.array(list(map(sum, doubts))).clip(1e-4, 10)
    return np.column_stack([np.ones(len(total)), -np.log(np.expm1(total)), known - 1, familiarity - 1])


def field_predictions(
    saved: SavedFieldStudent, fillings: Sequence[Filling], known: Floats, familiarity: Floats, features: Features
) -> Predictions:
    doubts = [field_doubts(filling, saved.field_weights) for filling in fillings]
    log_odds = answer_evidence(doubts, known, familiarity) @ np.array(saved.answer_weights)
    probability = expit(log_odds).round(DECIMALS)
    return Predictions(
        labels=[saved.layout.label(filling.value if filling.is_whole else "") for filling in fillings],
        margin=probability,
        probability=probability,
        familiarity=familiarity.astype(np.float64),
        rare=np.array([not filling.is_whole for filling in fillings], dtype=bool),
        novel=(familiarity < saved.novelty_floor) | (known < saved.layout_floor),
        overlong=features.overlong,
        tokens=features.tokens,
        field_shares=[
            [round((doubt + 1e-9) / (sum(own) + 1e-9 * len(own)), DECIMALS) for doubt in own] for own in doubts
        ],
        copied=[filling.copied for filling in fillings],
    )


@dataclass(frozen=True, eq=False)
class FieldStudent:
    """Threads may share it. `state_scaling` has the centre of the encoder's states, and their spread."""

    saved: SavedFieldStudent
    head: StudentHead = field(repr=False)
    reader: FeatureReader
    layouts: KnownLayouts = field(repr=False)
    tagger: Tagger | None = field(repr=False)
    state_scaling: Floats | None = field(repr=False)
    graph = None

    @classmethod
    def restore(cls, saved: SavedFieldStudent, arrays: Arrays) -> Self:
        reader, head = restored(saved, arrays, None, saved.layout.columns)
        tagger = Tagger.from_arrays(arrays) if saved.layout.role_count else None
        layouts = KnownLayouts(arrays["layout_words"], arrays["layout_runs"])
        return cls(saved, head, reader, layouts, tagger, arrays.get("state_scaling"))

    def arrays(self) -> Arrays:
        arrays = self.head.arrays() | self.reader.arrays() | (self.tagger.arrays() if self.tagger else {})
        arrays |= {} if self.state_scaling is None else {"state_scaling": self.state_scaling}
        return arrays | {"layout_words": self.layouts.words, "layout_runs": self.layouts.runs}

    def predict(self, texts: Sequence[str]) -> Predictions:
        """A text's prediction does not depend on the other texts."""
        fillings: list[Filling] = []
        known, familiarity = np.empty((2, len(texts)))
        read = Features(None, None, np.empty(len(texts), dtype=np.int64), np.empty(len(texts), dtype=bool))
        for some in chunks(texts, CHUNK_ROWS):
            chunk = slice(len(fillings), len(fillings) + len(some))
            documents = list(map(Document, some))
            features = self.reader.read(some, states=self.saved.reads_states)
            read.overlong[chunk], read.tokens[chunk] = features.overlong, features.tokens
            scores, familiarity[chunk] = self.head.scores_and_familiarity(features)
            scores = scores.round(DECIMALS)
            known[chunk] = list(map(self.layouts.known_share, documents))
            parts = zip(documents, scores, self._tagged(documents, features, scores), strict=True)
            fillings += [Filling(self.saved.layout, *part) for part in parts]
        return field_predictions(self.saved, fillings, known, familiarity, read)

    def _tagged(self, documents: Sequence[Document], features: Features, scores: Floats) -> list[Tagging]:
        if not self.tagger:
            return [Tagging({}, np.zeros(0))] * len(documents)
        layout = self.saved.layout
        roles = allowed_roles(layout, [best_option(layout.root, own)[0] for own in scores])
        inputs = []
        for row, document in enumerate(documents):
            states = None
            if self.state_scaling is not None and self.reader.encoder:
                states = piece_states(document, features.states[row], self.reader.encoder)
                states = (states - self.state_scaling[0]) / self.state_scaling[1]
            inputs.append(TaggerInput(looked_up(piece_features(document), self.tagger.hashes), states, roles[row]))
        return self.tagger.tag(inputs)

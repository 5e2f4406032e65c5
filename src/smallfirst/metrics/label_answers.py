"""A replay's answers as labels, where they are such."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from smallfirst.core.arrays import Ints
from smallfirst.core.thinking import without_thinking
from smallfirst.metrics.choice import Choice
from smallfirst.models.person import is_person
from smallfirst.recording.parquet_parts import aligned
from smallfirst.recording.reader import RecordingReader
from smallfirst.recording.replay import Replay
from smallfirst.task.answer_types import ALL_OR_NOTHING

OF_LABELS = (None, *ALL_OR_NOTHING)
MAX_LABELS = 500
MAX_SPELLINGS = 20_000
ROWS_PER_LABEL = 3
PROTECTED_ROWS = 5  # fewer may be slips of the model's
UNKNOWN = -1


@dataclass(frozen=True)
class Labelled:
    """Labels are places in `names`, commonest first. The truth is the reference, or else the last model's answer."""

    names: list[str]
    truth: Ints
    answers: Ints  # shaped [models, rows]
    _places: dict[str, int]
    _meaning: Callable[[str], str]

    def place(self, text: str | None) -> int:
        return UNKNOWN if text is None else self._places.get(self._meaning(without_thinking(text)), UNKNOWN)


def labelled(replay: Replay, required: bool = False) -> Labelled | None:
    """None where answers are open text. Labels that are `required` may be as rare as they like."""
    scoring = replay.manifest.scoring
    if scoring.metric not in OF_LABELS or not replay.path:
        return None
    truths = _truths(replay)
    spellings = Counter(truths)
    # A model that has qualities and no texts would seem never to give any label.
    has_texts = all((outputs.has("text") | outputs.has("error")).all() for outputs in replay.outputs)
    if None in spellings or len(spellings) > MAX_SPELLINGS or not has_texts:
        return None
    meaning_of = scoring.answer_type.key if scoring.answer_type else Choice(scoring.labels).meaning
    places: dict[str, int] = {}
    names: list[str] = []
    for text in (without_thinking(text or "").strip() for text, _ in spellings.most_common()):
        if (meaning := meaning_of(text)) not in places:
            places[meaning] = len(names)
            names.append(text)
    if len(names) > MAX_LABELS or (not required and not 1 < len(names) <= len(replay) / ROWS_PER_LABEL):
        return None
    reading = Labelled(names, np.zeros(0, np.int64), np.zeros(0, np.int64), places, meaning_of)
    truth = _places(reading, truths)
    answers = [
        truth if is_person(model.signature) else _places(reading, outputs.values("text"))
        for model, outputs in zip(replay.models, replay.outputs, strict=True)
    ]
    return Labelled(names, truth, np.stack(answers), places, meaning_of)


def _places(reading: Labelled, texts: Sequence[str | None]) -> Ints:
    known = {text: reading.place(text) for text in set(texts)}
    return np.array([known[text] for text in texts], dtype=np.int64)


def _truths(replay: Replay) -> list[str | None]:
    """None for a row that has no single text to be measured against."""
    assert replay.path
    reader = RecordingReader(replay.path)
    if name := replay.manifest.scoring.agreement_with:
        names = [model.name for model in replay.models]
        outputs = replay.outputs[names.index(name)] if name in names else None
        outputs = outputs or reader.outputs(reader.model(name), replay.examples)
        return [None] if outputs.has("tool_calls").any() else outputs.values("text")
    references = aligned(reader.table("examples", ["id", "references"]), "id", replay.examples["id"])["references"]
    single = pc.all(pc.equal(pc.list_value_length(references).fill_null(0), 1)).as_py()
    return list(pc.list_flatten(references).to_pylist()) if single else [None]

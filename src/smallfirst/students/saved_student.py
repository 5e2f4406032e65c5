"""The part of a student's saved form that is JSON. The rest is arrays, and an ONNX model where it was tuned."""

import hashlib
from typing import Literal

from pydantic import Field, FiniteFloat

from smallfirst.core.files import Stored
from smallfirst.encoders.sentence_encoder import Form
from smallfirst.stats.calibration import Calibration
from smallfirst.students.kernel import Kernel


class SavedEncoder(Stored):
    name: str
    revision: str
    window: int  # tokens
    tuned_graph: str | None = None  # the SHA-256 of the ONNX model that runs in place of the published one
    form: Form = "float32"


class SavedClassifier(Stored):
    """What every student has: how it reads a text, and the kernel by which it chooses."""

    format_version: Literal[1] = 1
    learned_rows: int
    encoder: SavedEncoder | None
    kernel: Kernel
    penalty: float
    novelty_floor: FiniteFloat
    in_windows: bool = False  # it reads all of a long text
    compared: tuple[int, ...] = ()  # the slots that it compares with each other


class SavedStudent(SavedClassifier):
    kind: Literal["classifier"] = "classifier"
    labels: tuple[str, ...] = Field(min_length=1)
    calibration: Calibration
    name_weight: float = 0.0  # of a text's likeness to each label's own words
    usual_unknown: float = 1.0  # the share of a text's words that may be new without casting doubt
    quick: "SavedStudent | None" = None  # answers first, where its chance is at least `quick_from`
    quick_from: float = 1.0


def graph_hash(graph: bytes | None) -> str | None:
    return None if graph is None else hashlib.sha256(graph).hexdigest()

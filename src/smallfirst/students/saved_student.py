"""The part of a student's saved form that is JSON. The rest is arrays, and an ONNX model where it was tuned."""

import hashlib
from typing import Literal

from pydantic import Field

from smallfirst.core.files import Stored
from smallfirst.stats.calibration import Calibration
from smallfirst.students.kernel import Kernel


class SavedEncoder(Stored):
    name: str
    revision: str
    window: int  # tokens
    tuned_graph: str | None = None  # the SHA-256 of the ONNX model that runs in place of the published one


class SavedStudent(Stored):
    format_version: Literal[1] = 1
    kind: str = "classifier"
    labels: tuple[str, ...] = Field(min_length=1)
    learned_rows: int
    encoder: SavedEncoder | None
    kernel: Kernel
    penalty: float
    calibration: Calibration
    novelty_floor: float = Field(allow_inf_nan=False)


def graph_hash(graph: bytes | None) -> str | None:
    return None if graph is None else hashlib.sha256(graph).hexdigest()

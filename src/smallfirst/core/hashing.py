"""Hashes that stay the same across machines and releases. Stored files depend on them."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from smallfirst.core.arrays import Floats

_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"))  # `json.dumps` would make one for each call


def digest(*parts: object) -> str:
    """32 hex digits for any JSON values."""
    return hashlib.sha256(_ENCODER.encode(parts).encode()).hexdigest()[:32]


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def unit_interval(digests: Iterable[str]) -> Floats:
    """Each digest as a number spread evenly over [0, 1)."""
    return np.fromiter((int(value[:13], 16) / 16**13 for value in digests), dtype=np.float64)

"""Hashes that stay the same across machines and releases. Stored files depend on them."""

import hashlib
import json
from collections.abc import Iterable
from json.encoder import encode_basestring_ascii as _quoted
from pathlib import Path

import numpy as np

from smallfirst.core.arrays import Floats

_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"))  # `json.dumps` would make one for each call


def digest(*parts: object) -> str:
    """32 hex digits for any JSON values."""
    written = ",".join([_quoted(part) if type(part) is str else _written(part) for part in parts])
    return hashlib.sha256(f"[{written}]".encode()).hexdigest()[:32]


def text_digest(text: str) -> str:
    """`digest(text)`, in half the time."""
    return hashlib.sha256(f"[{_quoted(text)}]".encode()).hexdigest()[:32]


def prompt_digest(prompt: str) -> str:
    """`digest({"prompt": prompt})`, which every row of a job needs."""
    return hashlib.sha256(f'[{{"prompt":{_quoted(prompt)}}}]'.encode()).hexdigest()[:32]


def _written(value: object) -> str:
    """The encoder takes microseconds to start, which the commonest values are spared."""
    return "{}" if value == {} else "[]" if value == () else _ENCODER.encode(value)


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def unit_interval(digests: Iterable[str]) -> Floats:
    """Each digest as a number spread evenly over [0, 1)."""
    return np.fromiter((int(value[:13], 16) / 16**13 for value in digests), dtype=np.float64)

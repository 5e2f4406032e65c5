"""Hashes that stay the same across machines and releases. Stored files depend on them."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from json.encoder import encode_basestring_ascii as _quoted
from pathlib import Path
from typing import Any

import numpy as np

from smallfirst.core.arrays import Floats

_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"))  # `json.dumps` would make one for each call


def digest(*parts: object) -> str:
    """32 hex digits for any JSON values."""
    written = ",".join([_quoted(part) if type(part) is str else _written(part) for part in parts])
    return hashlib.sha256(f"[{written}]".encode()).hexdigest()[:32]


def digests(*columns: Sequence[Any]) -> list[str]:
    """`digest` of each row, in a third of the time."""
    written = [map(_quoted if set(map(type, column)) == {str} else _written, column) for column in columns]
    return _hashed(f"[{','.join(['%s'] * len(columns))}]", zip(*written, strict=True))


def prompt_digests(prompts: Iterable[str]) -> list[str]:
    """`digest({"prompt": prompt})` for each."""
    return _hashed('[{"prompt":%s}]', map(_quoted, prompts))


def _hashed(layout: str, rows: Iterable[object]) -> list[str]:
    return [hashlib.sha256((layout % row).encode()).hexdigest()[:32] for row in rows]


def _written(value: object) -> str:
    """The encoder takes microseconds to start, which the commonest values are spared."""
    return "{}" if value == {} else "[]" if value == () else _ENCODER.encode(value)


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def unit_interval(hashes: Iterable[str]) -> Floats:
    """The first 13 digits of each digest, as a number spread evenly over [0, 1)."""
    halves = np.frombuffer(bytes.fromhex("".join(hashes)), ">u8")
    return np.asarray((halves[::2] >> 12) / 16**13)

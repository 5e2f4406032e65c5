"""JSON as `json.dumps` spaces and escapes it, several times as fast."""

import json
from collections.abc import Iterable

import msgspec

_ENCODER = msgspec.json.Encoder()


def dumped(value: object) -> bytes:
    """It is ASCII, so that no reader needs an encoding, or ends a line at a character such as U+2028."""
    try:
        compact = _ENCODER.encode(value)
    except (TypeError, ValueError, OverflowError):  # a subclass of float, or half of a character
        return json.dumps(value).encode()
    return msgspec.json.format(compact, indent=0) if compact.isascii() else json.dumps(value).encode()


def encoded(values: Iterable[object]) -> bytes:
    """A line for each."""
    return b"\n".join([*map(dumped, values), b""])

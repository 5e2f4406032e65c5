"""JSON as `json.dumps` spaces and escapes it, several times as fast."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

_ENCODER = msgspec.json.Encoder()
_REFUSALS = (TypeError, ValueError, OverflowError)  # a subclass of float, or half of a character
_spaced: Callable[..., Any] = partial(msgspec.json.format, indent=0)


def dumped(value: object) -> bytes:
    """It is ASCII, so that no reader needs an encoding, or ends a line at a character such as U+2028."""
    try:
        compact = _ENCODER.encode(value)
    except _REFUSALS:
        return json.dumps(value).encode()
    return _spaced(compact) if compact.isascii() else json.dumps(value).encode()


def encoded(values: Iterable[object]) -> bytes:
    """A line for each."""
    values = list(values)
    with suppress(*_REFUSALS):
        if (lines := b"\n".join([*map(_spaced, map(_ENCODER.encode, values)), b""])).isascii():
            return lines
    return b"\n".join([*map(dumped, values), b""])

"""Every setting that changes log-probs."""

from typing import Literal

from smallfirst.core.files import Stored


class Decoding(Stored):
    """Greedy decoding, unless there are beams or a fixed set of answers."""

    max_new_tokens: int = 128
    beams: int = 1
    choices: tuple[str, ...] | None = None
    language: str | None = None  # of speech; None detects it in each segment


class Signature(Stored):
    """A rule fitted under one signature says nothing about another."""

    model: str
    revision: str
    engine: str
    precision: str
    decoding: Decoding
    system: str | None = None
    end_token: Literal["included", "excluded"] = "included"

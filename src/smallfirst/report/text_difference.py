"""Where two answers differ."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher

MAX_COMPARED = 2000  # words, since comparing them takes the square of their number

Marked = list[tuple[str, bool]]  # the pieces of a text, and whether the other lacks each


def shared_start(first: Sequence[str], second: Sequence[str]) -> int:
    differing = (place for place, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))


def marked(first: str, second: str) -> tuple[Marked, Marked]:
    one, other = (re.findall(r"\w+|\W", text) for text in (first, second))
    start = shared_start(one, other)
    end = shared_start(one[start:][::-1], other[start:][::-1])
    middles = one[start : len(one) - end], other[start : len(other) - end]
    spans = [("replace", 0, len(middles[0]), 0, len(middles[1]))]
    if max(map(len, middles)) <= MAX_COMPARED:
        spans = list(SequenceMatcher(None, *middles).get_opcodes())

    def pieces(words: list[str], side: int) -> Marked:
        inner = [
            ("".join(middles[side][slice(*ends[2 * side : 2 * side + 2])]), tag != "equal") for tag, *ends in spans
        ]
        whole = [("".join(words[:start]), False), *inner, ("".join(words[len(words) - end :]), False)]
        return [piece for piece in whole if piece[0]]

    return pieces(one, 0), pieces(other, 1)

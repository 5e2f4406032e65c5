"""Finding the fixed text that many texts share, in order.

As in a patience diff, the shared start and end are taken off, and the rest is split at an anchor: a few tokens that
nearly every text has exactly once. A common word of free text is no anchor, since its count varies.
"""

import math
from collections import Counter
from collections.abc import Sequence

from smallfirst.task.tokens import tokens

SHARED = 0.99  # of the texts; a few odd ones must not unfix the others' wording
MAX_TEXTS = 300
MIN_TEXTS = 30
MAX_CHARACTERS = 1_000_000
ANCHOR_TOKENS = (1, 3, 5)
SEPARATORS = (":", "\n", "\n\n", ")", "]", "|")
SHORT_VALUE = 12  # tokens
MAX_DEPTH = 30

Texts = list[list[str]]


def fixed_parts(texts: Sequence[str]) -> list[str]:
    """What stands before, between and after the places where these distinct texts differ. They come in random order."""
    sample: Texts = []
    size = 0
    for text in texts[:MAX_TEXTS]:
        if len(sample) >= MIN_TEXTS and (size := size + len(text)) > MAX_CHARACTERS:
            break
        sample.append(tokens(text))
    parts = [""]
    for piece in _aligned(sample, math.ceil(SHARED * len(sample)), 0):
        if piece is not None:
            parts[-1] += piece
        elif len(parts) > 1 and not parts[-1].strip(" "):
            parts[-1] = ""  # two slots with only a space between them are one
        else:
            parts.append("")
    return parts


def _aligned(texts: Texts, needed: int, depth: int) -> list[str | None]:
    """Fixed pieces, with None for each slot."""
    start, texts = _shared_start(texts, needed)
    end, backwards = _shared_start([text[::-1] for text in texts], needed)
    texts = [text[::-1] for text in backwards]
    middle: list[str | None] = [None] if sum(not text for text in texts) < needed else []
    split = middle and depth < MAX_DEPTH and (_at_anchor(texts, needed) or (start and _at_separator(texts, needed)))
    if split:
        before, after = split
        middle = [*_aligned(before, needed, depth + 1), *_aligned(after, needed, depth + 1)]
    return [*start, *middle, *end[::-1]]


def _shared_start(texts: Texts, needed: int) -> tuple[list[str], Texts]:
    """The tokens, and the rest of each text that starts with them."""
    length = 0
    while following := Counter(text[length] for text in texts if len(text) > length).most_common(1):
        [(token, times)] = following
        if times < needed:
            break
        if times < len(texts):
            texts = [text for text in texts if text[length : length + 1] == [token]]
        length += 1
    return texts[0][:length], [text[length:] for text in texts]


def _at_anchor(texts: Texts, needed: int) -> tuple[Texts, Texts] | None:
    """The middle anchor is taken, which keeps the recursion shallow."""
    for size in ANCHOR_TOKENS:
        places = [_places_of_unique(text, size) for text in texts]
        counts = Counter(run for own in places for run in own)
        if anchors := [run for run, times in counts.items() if times >= needed and "".join(run).strip(" ")]:
            anchor = anchors[len(anchors) // 2]
            return _split([(text, own[anchor]) for text, own in zip(texts, places, strict=True) if anchor in own])
    return None


def _places_of_unique(text: list[str], size: int) -> dict[tuple[str, ...], int]:
    runs = list(zip(*(text[offset:] for offset in range(size)), strict=False))
    counts = Counter(runs)
    return {run: place for place, run in enumerate(runs) if counts[run] == 1}


def _at_separator(texts: Texts, needed: int) -> tuple[Texts, Texts] | None:
    """As in "Customer Ann Lee: ...", where the free text after the value may have colons of its own."""
    for separator in SEPARATORS:
        found = [(text, text.index(separator)) for text in texts if separator in text[:SHORT_VALUE]]
        if len(found) >= needed:
            return _split(found)
    return None


def _split(places: list[tuple[list[str], int]]) -> tuple[Texts, Texts]:
    return [text[:place] for text, place in places], [text[place:] for text, place in places]


def values_in(text: str, parts: Sequence[str]) -> list[str] | None:
    """What stands between the fixed parts, or None where the text lacks one of them."""
    if len(parts) == 1:
        return [] if text == parts[0] else None
    start, end = len(parts[0]), len(text) - len(parts[-1])
    if start > end or not text.startswith(parts[0]) or not text.endswith(parts[-1]):
        return None
    values = []
    for part in parts[1:-1]:
        if (found := text.find(part, start, end)) < 0:
            return None
        values.append(text[start:found])
        start = found + len(part)
    return [*values, text[start:end]]

"""How the slots of one request compare, as two offers do, or a query and a passage."""

import re
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from smallfirst.core.arrays import Floats
from smallfirst.encoders.ngrams import Ngrams, split_words
from smallfirst.encoders.sentence_encoder import SentenceEncoder

SLOT_BREAK = "\x1e"  # between the slots, in the text that such a student reads
MAX_SLOTS = 4
OPENING_WORDS = 12  # a title comes first
CODE_CHARACTERS = 4

_CODE = re.compile(r"[^\W_]+(?:[-/.][^\W_]+)*")
_AMOUNT = re.compile(r"\d+\.\d+")


def _squashed(text: str) -> str:
    return "".join(filter(str.isalnum, text))


class _Side:
    def __init__(self, text: str) -> None:
        self.words = [word for word in split_words(text) if word.isalnum()]
        self.squashed = "".join(self.words)
        text = text[:4000].casefold()
        chunks = dict.fromkeys(_squashed(chunk) for chunk in _CODE.findall(text) if any(map(str.isdigit, chunk)))
        self.codes = [code for code in chunks if len(code) >= CODE_CHARACTERS and not code.isdigit()]
        self.numbers = {word for word in self.words if word.isdigit()}
        self.amount = next((float(found[:15]) for found in reversed(_AMOUNT.findall(text))), 0.0)

    def found_in(self, other: "_Side") -> list[float]:
        """How much of this side the other has."""
        theirs = set(other.words)

        def share(words: Sequence[str]) -> float:
            return sum(len(word) for word in words if word in theirs) / max(sum(map(len, words)), 1)

        matched = [_longest_start(code, other.squashed) for code in self.codes[:8]]
        return [
            share([*{*self.words}]),
            share(self.words[:OPENING_WORDS]),
            float(bool(self.words) and self.words[0] in theirs),
            float(bool(self.codes)),
            float(1 in matched),
            max(matched, default=0.0),
            matched[0] if matched else 0.0,
            float(np.mean(matched)) if matched else 0.0,
            float(any(code in other.codes for code in self.codes)),
            len(self.numbers - other.numbers) / (len(self.numbers) + 1),
            float(np.log1p(len(self.words))),
        ]


def _longest_start(code: str, text: str) -> float:
    """Codes of one family differ at their ends."""
    return next((size for size in range(min(len(code), 40), 2, -1) if code[:size] in text), 0) / min(len(code), 40)


def _compared(first: _Side, second: _Side) -> list[float]:
    low, high = sorted((first.amount, second.amount))
    return [*first.found_in(second), *second.found_in(first), float(low > 0), 1 - low / high if low else 0.0]


def comparisons(texts: Sequence[str], ngrams: Ngrams, encoder: SentenceEncoder | None) -> Floats:
    """A row for each text, with columns for each two of its slots. All texts have as many."""
    slots = list(zip(*(text.split(SLOT_BREAK) for text in texts), strict=True))
    sides = [list(map(_Side, values)) for values in slots]
    counted = [ngrams.encode(values).features for values in slots]
    openings = [ngrams.encode([" ".join(side.words[:OPENING_WORDS]) for side in own]).features for own in sides]
    vectors = [encoder.encode(values).vectors.astype(np.float64) for values in slots] if encoder else []
    columns = []
    for one, other in combinations(range(len(slots)), 2):
        columns.append(np.array(list(map(_compared, sides[one], sides[other]))))
        columns += [own[one].multiply(own[other]).sum(axis=1)[:, None] for own in (counted, openings)]
        columns += [(vectors[one] * vectors[other]).sum(axis=1)[:, None]] * 3 if encoder else []
    return np.hstack(columns)


def differences(text: str) -> str:
    """The words that only one slot has, whose n-grams tell which differences matter."""
    slots = [dict.fromkeys(split_words(value)[: 2 * OPENING_WORDS]) for value in text.split(SLOT_BREAK)]
    everywhere = set.intersection(*(set(split_words(value)) for value in text.split(SLOT_BREAK)))
    return " ".join(word for own in slots for word in own if word not in everywhere)

"""What the tagger reads of each piece of a text, as hashes. Saved students depend on these."""

import re
import zlib
from functools import lru_cache
from typing import Any

import numpy as np

from smallfirst.core.arrays import Ints
from smallfirst.encoders.ngrams import MULTIPLIER
from smallfirst.students.fields.document import Document

MAX_LINE = 12  # from either end, which is counted
EDGE = 3  # pieces on each side that may be looked at


def _code(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


@lru_cache(maxsize=65_536)
def _spelling(piece: str) -> tuple[int, ...]:
    """The word, its shape, its start and its end. A long number is only its length."""
    word = "0" * min(len(piece), 8) if piece.isdigit() and len(piece) > 2 else piece.casefold()
    word = word if piece.isalnum() else word[:2]
    shape = "".join("A" if c.isupper() else "a" if c.isalpha() else "9" if c.isdigit() else c for c in piece[:8])
    shape = shape if piece.isdigit() else re.sub(r"(.)\1+", r"\1\1", shape)
    return _code(word), _code(shape), _code(word[:3]), _code(word[-3:])


def mixed(*codes: Ints) -> Ints:
    state = np.zeros(len(codes[0]), dtype=np.uint64)
    for code in codes:
        state = (state + code.astype(np.uint64) + np.uint64(1)) * MULTIPLIER
        state ^= state >> np.uint64(29)
    return state


def before(codes: Any, by: int = 1) -> Any:
    return after(codes, -by)


def after(codes: Any, by: int = 1) -> Any:
    edge = np.zeros(EDGE, dtype=codes.dtype)
    return np.concatenate([edge, codes, edge])[EDGE + by : EDGE + by + len(codes)]


def piece_codes(document: Document) -> Ints:
    """Shaped [pieces, 4]: word, shape, start and end."""
    return np.array(list(map(_spelling, document.pieces)), dtype=np.uint64).reshape(-1, 4)


def piece_features(document: Document) -> Ints:
    """Shaped [pieces, features]."""
    if not len(document):
        return piece_features(Document("."))[:0]
    word, shape, start, end = piece_codes(document).T
    places = np.arange(len(word))
    is_glued = np.r_[False, np.array(document.starts[1:]) == np.array(document.ends[:-1])]
    is_word = np.array([piece.isalpha() for piece in document.pieces])
    is_break = np.array([piece == "\n" for piece in document.pieces])
    shape = 2 * shape + is_glued

    # Words, whatever marks and numbers stand between: "Total (USD): 1,200.00" follows "total usd".
    words = np.concatenate([np.zeros(EDGE, np.uint64), word[is_word], np.zeros(EDGE, np.uint64)])
    passed = EDGE + np.cumsum(is_word) - is_word
    last, second, third, following = words[passed - 1], words[passed - 2], words[passed - 3], words[passed + is_word]

    line = np.cumsum(is_break) - is_break
    line_starts = np.flatnonzero(np.r_[True, is_break[:-1]])
    opening = words[passed[line_starts]]
    own, above, below = opening[line], before(opening)[line], after(opening)[line]
    on_line = passed - passed[line_starts][line]  # words before it

    # A chunk is what stands between spaces, such as "INV-2L6" or "$4.80".
    chunk_starts = np.flatnonzero(~is_glued | is_break | before(is_break))
    chunk = np.searchsorted(chunk_starts, places, side="right") - 1
    within = np.minimum(places - chunk_starts[chunk], 3)
    chunk_shape = np.add.reduceat(mixed(shape, places - chunk_starts[chunk]), chunk_starts)[chunk]
    chunk_last, chunk_second = last[chunk_starts][chunk], second[chunk_starts][chunk]

    kind = np.zeros(len(word), dtype=np.int64)  # of the longest number, date or time that it is a part of
    parsed = [(span, number) for number, spans in enumerate(document.values.values()) for span in spans]
    for (first, stop), number in sorted(parsed, key=lambda pair: pair[0][1] - pair[0][0]):
        kind[first:stop] = 3 * number + 1
        kind[stop - 1] += 2
        kind[first] = 3 * number + 2
        chunk_last[first:stop], chunk_second[first:stop] = chunk_last[first], chunk_second[first]

    features = [
        *([codes] for codes in (word, shape, start, end, kind, last, second, third, following)),
        *([side(word, by)] for side in (before, after) for by in (1, 2)),
        [before(word), word],
        [word, after(word)],
        [before(word, 2), before(word)],
        [after(word), after(word, 2)],
        [before(shape), shape],
        [shape, after(shape)],
        [before(shape), shape, after(shape)],
        [before(word), shape],
        [chunk_shape, within],
        [chunk_last, kind, within > 0],
        [chunk_second, chunk_last, kind],
        [own, kind],
        [own, np.minimum(on_line, 6)],
        [own, chunk_last],
        [above, on_line > 0],
        [below, shape],
        [np.minimum(line, MAX_LINE), on_line > 0],
        [np.minimum(line[-1] - line, MAX_LINE)],
    ]
    hashes = [mixed(np.full(len(word), number), *parts) for number, parts in enumerate(features)]
    return (np.stack(hashes, axis=1) >> np.uint64(32)).astype(np.uint32)

"""Doubting a text for a word of which the student knows nothing. A margin counts only the words that it does know."""

import re
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from smallfirst.core.arrays import Floats, Ints, Mask
from smallfirst.encoders.ngrams import WINDOW_CHARACTERS
from smallfirst.task.tokens import UNSPACED

MIN_TEXTS = 2  # that have a word, for it to be known
COMMON_NEGATION = 0.05  # of the texts, from which the student has seen what it does
USUAL = 0.75  # the quantile of the share of new words
DOUBT = 0.6
NEGATIONS = frozenset(
    re.findall(
        r"\w+",
        "not no never neither nor without cannot hardly barely t nicht kein keine nie pas jamais sans non nunca sin "
        "não niet geen нет 不 没 未",
    )
)
ALL_NEGATIONS = "not *"

_WORD = re.compile(rf"[^\W\d_{UNSPACED}]+|[{UNSPACED}]")


def _words(text: str) -> list[str]:
    return _WORD.findall(text[:WINDOW_CHARACTERS].casefold())


def _negated(words: Sequence[str]) -> set[str]:
    """Each negation with what it negates. The t is that of n't."""
    return (
        set() if NEGATIONS.isdisjoint(words) else {f"not {word}" for one, word in pairwise(words) if one in NEGATIONS}
    )


def _hashes(terms: Iterable[str]) -> list[int]:
    return [zlib.crc32(term.encode(errors="replace")) for term in terms]


@dataclass(frozen=True)
class WordEvidence:
    hashes: Ints

    @classmethod
    def fit(cls, texts: Sequence[str]) -> tuple["WordEvidence", Floats, Mask]:
        """With what `read` would say of each text, had it been left out."""
        words = list(map(_words, texts))
        negated = list(map(_negated, words))
        times = Counter(term for own, more in zip(words, negated, strict=True) for term in {*own, *more})
        is_common = np.mean(list(map(bool, negated))) >= COMMON_NEGATION
        known = [term for term, count in times.items() if count >= MIN_TEXTS] + [ALL_NEGATIONS] * bool(is_common)
        unknown = [sum(times[word] <= MIN_TEXTS for word in own) / max(len(own), 1) for own in words]
        is_new = [not is_common and any(times[term] <= MIN_TEXTS for term in own) for own in negated]
        return cls(np.unique(np.array(_hashes(known), dtype=np.uint32))), np.array(unknown), np.array(is_new)

    @cached_property
    def _known(self) -> frozenset[int]:
        return frozenset(self.hashes.tolist())

    def read(self, texts: Sequence[str]) -> tuple[Floats, Mask]:
        """Each text's share of new words, and whether it negates a word that was never seen negated."""
        known = self._known
        words = list(map(_words, texts))
        unknown = [sum(word not in known for word in _hashes(own)) / max(len(own), 1) for own in words]
        is_common = known.issuperset(_hashes([ALL_NEGATIONS]))
        is_new = [not is_common and not known.issuperset(_hashes(_negated(own))) for own in words]
        return np.array(unknown), np.array(is_new, dtype=bool)


def trust(unknown: Floats, usual: float) -> Floats:
    """The factor on a text's chance."""
    return np.asarray(1 - DOUBT * (unknown - usual).clip(0))

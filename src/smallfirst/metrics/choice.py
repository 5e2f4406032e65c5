"""`choice`: which of a set of labels an output names."""

import re
from collections.abc import Sequence

from smallfirst.metrics.base import PairMetric
from smallfirst.metrics.words import words

_ANSWER_IS = re.compile(r"\banswer\W{0,3}(?:is|:)", re.IGNORECASE)


def _key(text: str) -> str:
    return " ".join(words(text))


class Choice(PairMetric):
    """The output is a label, or else means the first label that it names (after "answer is", if it says that)."""

    def __init__(self, labels: Sequence[str]) -> None:
        self.labels = {_key(label) for label in labels}
        longest_first = sorted({label.strip() for label in labels if label.strip()}, key=lambda x: (-len(x), x))
        self._named = re.compile(rf"(?<!\w)(?:{'|'.join(map(_pattern, longest_first)) or '(?!)'})(?!\w|\.\d)")

    def label(self, text: str) -> str | None:
        if _key(text) in self.labels:
            return _key(text)
        cue = _ANSWER_IS.search(text)
        match = (cue and self._named.search(text, cue.end())) or self._named.search(text)
        return _key(match[0]) if match else None

    def pair(self, text: str, reference: str) -> float:
        return float((self.label(text) or _key(text)) == (self.label(reference) or _key(reference)))


def _pattern(label: str) -> str:
    if len(label) > 1 or not label.isalpha():
        return f"(?i:{re.escape(label)})"
    # Within a sentence a letter is a label only as a capital, and not where it is the word "A" or "I".
    return label.upper() + (r"(?! (?!is\b|because\b|since\b|as\b)[a-z]|['’])" if label.upper() in "AI" else "")

"""`choice`: which of a set of labels an output names."""

import re
from collections.abc import Sequence

from smallfirst.metrics.answer_markers import CUE, boxed, own_part
from smallfirst.metrics.exact_and_f1 import UNSPACED, words
from smallfirst.metrics.metric import PairMetric

_LETTER = rf"[^\W{UNSPACED}]"  # which would make a label part of a longer word
_LEAD = r"(?:[^\w-]|_|\\text\w{0,2}|(?i:option|choice|letter|therefore|thus|then|clearly|actually|indeed)\b){0,16}?"
_PRAISED = re.compile(r"[*)\]]{0,3} is (?:the )?(?:correct|right|best|final|answer)\b")
_RESULT = re.compile("=")


def _key(text: str) -> str:
    return re.sub(r"^(-?\d+)\.0+$", r"\1", " ".join(words(text)))


class Choice(PairMetric):
    """The output is a label, or else means the last that it gives as its answer, or else the first that it names."""

    def __init__(self, labels: Sequence[str]) -> None:
        self.labels = {_key(label) for label in labels}
        longest_first = sorted({label.strip() for label in labels if label.strip()}, key=lambda x: (-len(x), x))
        named = rf"(?<!{_LETTER})({'|'.join(map(_pattern, longest_first)) or '(?!)'})(?!{_LETTER}|\.\d)"
        self._named = re.compile(named)
        self._next = re.compile(_LEAD + named)
        self._cues = [CUE, _RESULT] if all(label.isdecimal() for label in self.labels) else [CUE]

    def label(self, text: str) -> str | None:
        if _key(text) in self.labels:
            return _key(text)
        text = own_part(text)
        if (box := boxed(text)) and (match := self._named.search(box)):
            return _key(match[1])
        match = self._given_last(text)
        last_line = _key(text.strip().rpartition("\n")[2])
        if not match and last_line in self.labels and not self._next.fullmatch(text.strip().partition("\n")[0]):
            return last_line
        cue = CUE.search(text)
        match = match or (cue and self._named.search(text, cue.end())) or self._named.search(text)
        return _key(match[1]) if match else None

    def _given_last(self, text: str) -> re.Match[str] | None:
        given = [self._next.match(text, cue.end()) for cues in self._cues for cue in cues.finditer(text)]
        given += [match for match in self._named.finditer(text) if _PRAISED.match(text, match.end())]
        return max(filter(None, given), key=lambda match: match.end(), default=None)

    def meaning(self, text: str) -> str:
        return (self.label(text) if self.labels else None) or _key(text)

    def pair(self, text: str, reference: str) -> float:
        return float(self.meaning(text) == self.meaning(reference))


def _pattern(label: str) -> str:
    if len(label) > 1 or not (label.isalpha() and label.isascii()):
        return f"(?i:{re.escape(label)})"
    # Within a sentence a letter is a label only as a capital, and not where it is the word "A" or "I".
    return label.upper() + (r"(?! (?!is\b|because\b|since\b|as\b)[a-z]|['’])" if label.upper() in "AI" else "")

"""The answer that a model's reply gives, if it gives one."""

import re
from collections.abc import Sequence

from smallfirst.metrics.answer_markers import CUE
from smallfirst.metrics.exact_and_f1 import UNSPACED
from smallfirst.task.answer_types import is_refusal, label_key

LONGEST_REPLY = 4000  # characters, in which a label is looked for
_LETTER = rf"[^\W_{UNSPACED}]"
_MARKS = r"[*_`\"'“”‘’»」)\]} \t]*"
_CLAUSE_START = re.compile(r"(?i)[.;:!?\n—。]|,|\b(?:but|because|since|so)\b")
_NEGATION = re.compile(
    r"(?i)\b(?:no|not|non|never|neither|nor|none|nothing|cannot|than|unlike|unrelated|without|except|unlikely|nicht|"
    r"kein\w*|pas|não)\b|n['’]t\b|不|非"
)
_DENIED = re.compile(rf"(?i){_MARKS}(?:\?|(?:is|does|would|seems)(?: not|n['’]t| unlikely| wrong| incorrect)|では)")
_DOUBT = re.compile(r"(?i)\b(?:none of|unsure|not sure|unclear|whether|either|(?:cannot|can['’]t) (?:tell|say|be))\b")
# What follows a label that is given as the answer, and is no mere word of the sentence.
_ENDS = re.compile(rf"(?i){_MARKS}(?:$|[.,:](?!\d)|[;!\n(—–。\uff0c]|(?<= )-|(?:because|since|as|is the)\b|です)")
_AS_ADJECTIVE = re.compile(rf"(?i)-related|{_MARKS}(?:issue|problem|question|matter|topic|category|review|sentiment)\b")
_EVERYDAY = re.compile(r"(?i)no|none|not|other|\D")
_DECLINES = re.compile(r"(?i)\b(?:help|assist|comply|fulfil+)(?: you)?(?: with)? (?:that|this)\b|\bas an AI\b")


class LabelParser:
    """Reads a label only where exactly one is meant. In doubt it reads none, since asking again is cheap."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._labels = labels
        keys = [label_key(label) for label in labels]
        self._by_key = {key: label for key, label in zip(keys, labels, strict=True) if keys.count(key) == 1}
        named = "|".join(map(re.escape, sorted(labels, key=len, reverse=True)))
        self._named = re.compile(rf"(?i)(?<!{_LETTER})(?<![-+<>/])(?<!\d[.,])(?<!\w_)(?:{named})(?!{_LETTER}|_\w)")

    def read(self, text: str) -> str | None:
        if label := self._whole(text):
            return label
        if is_refusal(text) or len(text) > LONGEST_REPLY:
            return None
        lines = text.strip().splitlines()
        on_own_line = set(filter(None, map(self._whole, lines)))
        if on_own_line and (self._whole(lines[0]) or self._whole(lines[-1])):
            return _only(on_own_line)
        cues = list(CUE.finditer(text))
        return (self._in_sentence(text[cues[-1].end() :]) if cues else None) or self._in_sentence(text)

    def _whole(self, text: str) -> str | None:
        bare = text.strip(" \t\n.*\"'`")
        if bare in self._labels or text in self._labels:
            return text if text in self._labels else bare
        return self._by_key.get(label_key(re.sub(r"^([-+]?\d+)\.0+$", r"\1", text)))

    def _in_sentence(self, text: str) -> str | None:
        masked = self._named.sub(lambda found: found[0] if self._is_filler(found) else "\0" * len(found[0]), text)
        if _DOUBT.search(masked):
            return None
        meant: set[str | None] = set()
        given = False
        negated_until = None
        for found in self._named.finditer(text):
            if self._is_filler(found):
                continue
            clause = _CLAUSE_START.split(masked[: found.start()])[-1]
            # In "not fraud, billing or delivery" the comma may carry the negation on.
            if negated_until and text[negated_until : found.start()].strip() == ",":
                return None
            if _NEGATION.search(clause) or _DENIED.match(text, found.end()):
                negated_until = found.end()
                continue
            meant.add(self._whole(found[0]))
            given |= bool(_ENDS.match(text, found.end()) or _AS_ADJECTIVE.match(text, found.end()))
        return _only(meant) if given else None

    @staticmethod
    def _is_filler(found: re.Match[str]) -> bool:
        """As "no" is in "no idea", and "A" in "A good question". A capital within a sentence is a label."""
        is_capital = len(found[0]) == 1 and found[0].isupper() and found[0] != "I" and found.start() > 0
        is_word = _EVERYDAY.fullmatch(found[0]) and not is_capital
        return bool(is_word and not _ENDS.match(found.string, found.end()))


def _only(labels: set[str] | set[str | None]) -> str | None:
    return next(iter(labels)) if len(labels) == 1 else None


def declines(text: str, wording: str, open_text: bool) -> bool:
    """Whether a reply is a refusal. The prompt may offer "I don't know", and a letter may well start with "Sorry"."""
    if not is_refusal(text) or label_key(text) in wording.casefold():
        return False
    return not open_text or bool(_DECLINES.search(text[:200]))

"""The ways in which a model marks its final answer among its working."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox)\s?\{")
_TAGGED = re.compile(r"<answer>([^<]{1,400})</answer>", re.IGNORECASE)
_NEXT_QUESTION = re.compile(r"\n[ *#]{0,6}(?:Question|Q|Problem)(?: \d{1,3})?\*{0,2}:")
_SAYS = r"(?:[*_\s]{0,4}(?:is\b|[:=]|是|为|為|は)){1,2}"
# What comes right before an answer: "the answer is", "**Answer:**", "the correct option is".
CUE = re.compile(
    r"(?<!wrong )(?<!incorrect )(?:\banswer|\b(?:correct|right|best|final|my) (?:option|choice|label|result)|答案|答え)"
    + _SAYS,
    re.IGNORECASE,
)
MAX_BOXED = 400  # characters


def own_part(text: str) -> str:
    """Without the further question that a model goes on to invent after solved examples."""
    question = _NEXT_QUESTION.search(text)
    before = text[: question.start()] if question else ""
    return before if "####" in before or CUE.search(before) or len(before.split()) == 1 else text


def boxed(text: str) -> str | None:
    """What the last LaTeX box holds, or else the last <answer> tag."""
    boxes = [box.end() for box in _BOX.finditer(text)]
    inside = text[boxes[-1] :][:MAX_BOXED] if boxes else ""
    depth = 1
    for position, character in enumerate(inside):
        depth += (character == "{") - (character == "}")
        if not depth:
            return inside[:position].strip() or None
    tagged = _TAGGED.findall(text)
    return str(tagged[-1]).strip() if tagged else None

"""`number`: whether an output's final number is the reference's, also where it is typeset or in LaTeX.

math-verify reads far more, but bounds its time with a signal, which the gateway's threads cannot use.
"""

import re
import unicodedata
from collections.abc import Callable
from fractions import Fraction

from smallfirst.metrics.answer_markers import CUE, boxed, own_part
from smallfirst.metrics.exact_and_f1 import plain_digits, words
from smallfirst.metrics.metric import PairMetric

_RAISED = "⁰¹²³⁴⁵⁶⁷⁸⁹⁻"
_ARGUMENT = r"(?:\{\s?(-?\d{1,30})\s?\}|(\d))"
NUMBER = re.compile(
    r"""(?P<minus>(?<![\w)])[-−][$€£]?)?
    (?: (?P<commas>[1-9]\d{0,2}(?:,\d{3}){1,9}(?!\d)(?:\.\d{1,30})?)                # 1,234.5
      | (?P<points>[1-9]\d{0,2}(?:(?:\.\d{3}){2,9}(?!\d)(?:,\d{1,30})?|\.\d{3},\d{1,30}))  # 1.234,5
      | (?P<plain>\d{1,30}/0*[1-9]\d{0,29} | (?:\d{1,30}(?:[.,]\d{1,30})?|(?<![\w.])\.\d{1,30})(?:[eE][-+]?\d{1,2}\b)?)
    )""",
    re.VERBOSE | re.ASCII,
)
_HASHES = re.compile(r"#### ?(\W{0,2}\d[\d,./]{0,40}(?<!\.)(?: ?[a-z%]{1,20})?)\.? {0,9}$", re.MULTILINE)  # no heading
_LEAD = re.compile(r"(?:[\s*_$€£(]|about|approximately){0,12}")
_CALCULATION = re.compile(r"[\d\s+\-−*/×x÷().,$€£%]{0,200}=")
_SYMBOLIC = re.compile(r"\\[a-z]|\^|\d[a-z]?\s?[+*]\s?\w")
CUES_TRIED = 8
LINE = 400  # characters after a cue


def _fraction(match: re.Match[str]) -> str:
    whole = match[1]
    top, bottom = int(match[2] or match[3]), int(match[4] or match[5])
    return f"{int(whole or 0) * bottom + top}/{bottom}"


def _vulgar(match: re.Match[str]) -> str:
    top, bottom = unicodedata.normalize("NFKC", match[0]).split("\N{FRACTION SLASH}")
    return rf"\frac{{{top}}}{{{bottom}}}"


_STEPS: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"(?<=\d)\{([,.])\}(?=\d)", r"\1"),
    (r"(?<=\d)(?:\\[,; ]|,\\!\s?)(?=\d{3}\b)", ""),
    (r"\\(?:text|textbf|textrm|mathrm|mathbf|mbox)\{([^{}]{0,100})\}", r" \1"),
    (r"\\(?:left|right|displaystyle|quad)\b|\\[,;! ()\[\]]|\^\{?\\circ\}?", " "),
    (r"\\([$%])", r"\1"),
    (rf"(?:(?<![\d.])(\d{{1,30}}) ?)?\\[dt]?frac ?{_ARGUMENT}{_ARGUMENT}", _fraction),
    (r"(?<=\d) ?(?:\\times|\\cdot|[×x*]) ?10\^\{?([-−]?\d{1,2})\}?", lambda match: f"e{match[1].replace('−', '-')}"),
    (r"(?<![\w.])(\d{1,4})\^\{?(\d{1,2})\}?(?![\d.]\d)", lambda match: _power(int(match[1]), int(match[2]), match[0])),
    (r"(?<=[^\W\d])\}?\^\{?[-−]?\d\}?", ""),  # the power of a unit
]


def _power(base: int, exponent: int, written: str) -> str:
    return str(base**exponent) if base**exponent < 10**30 else written


def typed(text: str) -> str:
    if not text.isascii():
        text = re.sub(f"[{_RAISED}]+", lambda match: f"^{{{unicodedata.normalize('NFKC', match[0])}}}", text)
        text = plain_digits(re.sub("[¼-¾⅐-⅞]", _vulgar, text))
    for pattern, replacement in _STEPS if re.search(r"[\\^{]", text) else ():
        text = re.sub(pattern, replacement, text)
    return text


def _value(match: re.Match[str]) -> Fraction:
    """A comma before exactly three digits separates thousands. Any other is a decimal comma."""
    if match["commas"]:
        value = Fraction(match["commas"].replace(",", ""))
    else:
        value = Fraction((match["plain"] or match["points"].replace(".", "")).replace(",", "."))
    return -value if match["minus"] else value


def _numbers(text: str) -> list[re.Match[str]]:
    """Digits that end a word, as in m2 or CO2, count only where there are no others."""
    matches = list(NUMBER.finditer(text))
    before = (text[max(match.start() - 1, 0) : match.start()] for match in matches)
    apart = [
        match for match, letter in zip(matches, before, strict=True) if not (letter.isascii() and letter.isalpha())
    ]
    return apart or matches


def _after_cue(text: str) -> re.Match[str] | None:
    """ "Answer:" may also open the working, so only a number right after it is marked, or a lone sum's result."""
    for cue in reversed(list(CUE.finditer(text))[-CUES_TRIED:]):
        lead = _LEAD.match(text, cue.end())
        start = lead.end() if lead else cue.end()
        line = text[start : start + LINE].partition("\n")[0]
        if calculation := _CALCULATION.match(line):
            results = _numbers(line[calculation.end() :])
            if len(results) == 1 and "=" not in text[start + len(line) :]:
                return results[0]
        elif number := NUMBER.match(line):
            return None if "=" in line and not line[number.end() :].lstrip("*$ ").startswith((".", "(")) else number
        elif text[: cue.start()].casefold().endswith("final ") and (numbers := _numbers(line)):
            return numbers[-1]
    return None


def final_number(text: str) -> Fraction | str | None:
    """The marked number, or else the last. An expression that is no plain number stays a text."""
    text = own_part(text)
    if box := boxed(text):
        inside = typed(box).rpartition("=")[2]
        numbers = _numbers(inside)
        return _value(numbers[0]) if len(numbers) == 1 and not _SYMBOLIC.search(inside) else _bare(inside)
    text = typed(text)
    if _SYMBOLIC.search(text) and len(text.split()) == 1 and "=" not in text:
        return _bare(text)
    if hashes := _HASHES.findall(text):
        text = hashes[-1]
    match = _after_cue(text) or next(reversed(_numbers(text)), None)
    return _value(match) if match else None


def _bare(expression: str) -> str:
    return re.sub(r"[\s{}$]", "", expression).replace("dfrac", "frac").casefold()


class Number(PairMetric):
    def pair(self, text: str, reference: str) -> float:
        expected = final_number(reference)
        return float(words(text) == words(reference) if expected is None else final_number(text) == expected)

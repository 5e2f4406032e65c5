"""LaTeX and typeset numbers, rewritten as people type them.

math-verify reads far more, but bounds its time with a signal, which the gateway's threads cannot use.
"""

import re
import unicodedata
from collections.abc import Callable

from smallfirst.metrics.words import plain_digits

_RAISED = "⁰¹²³⁴⁵⁶⁷⁸⁹⁻"
_ARGUMENT = r"(?:\{\s?(-?\d{1,30})\s?\}|(\d))"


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

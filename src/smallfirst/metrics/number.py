"""`number`: whether the last number in an output is the reference's."""

import re
from fractions import Fraction

from smallfirst.metrics.base import PairMetric
from smallfirst.metrics.words import plain_digits, words

NUMBER = re.compile(
    r"""(?P<minus>(?<![\w)])[-−][$€£]?)?
    (?: (?P<commas>[1-9]\d{0,2}(?:,\d{3}){1,9}(?!\d)(?:\.\d{1,30})?)                # 1,234.5
      | (?P<points>[1-9]\d{0,2}(?:(?:\.\d{3}){2,9}(?!\d)(?:,\d{1,30})?|\.\d{3},\d{1,30}))  # 1.234,5
      | (?P<plain>\d{1,30}/0*[1-9]\d{0,29} | (?:\d{1,30}(?:[.,]\d{1,30})?|(?<![\w.])\.\d{1,30})(?:[eE][-+]?\d{1,2}\b)?)
    )""",
    re.VERBOSE | re.ASCII,
)


def last_number(text: str) -> Fraction | None:
    """A comma before exactly three digits separates thousands. Any other is a decimal comma."""
    matches = list(NUMBER.finditer(plain_digits(text)))
    if not matches:
        return None
    match = matches[-1]
    if match["commas"]:
        value = Fraction(match["commas"].replace(",", ""))
    else:
        value = Fraction((match["plain"] or match["points"].replace(".", "")).replace(",", "."))
    return -value if match["minus"] else value


class Number(PairMetric):
    def pair(self, text: str, reference: str) -> float:
        expected = last_number(reference)
        return float(words(text) == words(reference) if expected is None else last_number(text) == expected)

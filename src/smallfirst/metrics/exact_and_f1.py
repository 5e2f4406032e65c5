"""`exact` and `f1`, on words normalised as for SQuAD."""

import re
import unicodedata
from collections import Counter

from smallfirst.metrics.metric import PairMetric

ARTICLES = {"a", "an", "the"}
# Unlike SQuAD's script, this keeps marks that tell -5 from 5, 3.5 from 35, C++ from C, A- from A and <5 from >5.
_MARK = re.compile(
    r"(?P<kept>(?<!\w)[-.](?=\d)|(?<=\d)(?:[./:]|,(?!\d{3}\b))(?=\d)|(?<=\w)[+#]+"
    r"|(?:(?<=\b\w)|(?<=\b\w\w)|(?<=\b\w\w\w))-(?![\w-]|\s+\w)|(?:[<>]=?|!=)(?= ?[-$€£]?\.?\d))|[^\w\s]|_"
)


# Thai, Lao, Burmese, Khmer, kana and Chinese characters, which are written without spaces.
UNSPACED = (
    r"\u0e01-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff\U00020000-\U000323af"
)
_TOKEN = re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")


def split(text: str) -> list[str]:
    """Words, and single characters of the scripts that have no spaces."""
    return text.split() if text.isascii() else _TOKEN.findall(text)


def _unmarked(match: re.Match[str]) -> str:
    mark = match[0]
    return mark if match["kept"] or not (mark.isascii() or unicodedata.category(mark).startswith("P")) else ""


def plain_digits(text: str) -> str:
    """Compatibility forms folded, and the non-breaking spaces that group thousands removed."""
    return unicodedata.normalize("NFKC", re.sub(r"(?<=\d)[\u00a0\u202f\u2009](?=\d{3}\b)", "", text))


def words(text: str) -> list[str]:
    """Lower case, without punctuation or articles, unless that would leave nothing."""
    folded = plain_digits(text).casefold()
    every = split(_MARK.sub(_unmarked, folded)) or folded.split()
    return [word for word in every if word not in ARTICLES] or every


class Exact(PairMetric):
    def pair(self, text: str, reference: str) -> float:
        return float(words(text) == words(reference))


class F1(PairMetric):
    def pair(self, text: str, reference: str) -> float:
        ours, theirs = Counter(words(text)), Counter(words(reference))
        total = ours.total() + theirs.total()
        return 2 * (ours & theirs).total() / total if total else 1.0

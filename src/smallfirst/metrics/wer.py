"""`wer`: the word error rate, after Whisper's normaliser."""

import json
import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path

import huggingface_hub
import jiwer
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

from smallfirst.core.errors import SmallfirstError, first_line
from smallfirst.metrics.exact_and_f1 import split
from smallfirst.metrics.metric import PairMetric, References

SPELLINGS_FROM = "openai/whisper-tiny"  # every Whisper checkpoint has the same list of British spellings
APOSTROPHES = str.maketrans("\u2019\u2018\u02bc", "'''")  # the normaliser knows contractions by the straight one alone
END_OF_LATIN = "\u024f"
_ASIDE = re.compile(r"[<\[][^<>\[\]]*[>\]]|\([^()]+\)")
# The optional vowels of Hebrew and Arabic, joiners, and the dot that a Turkish capital I leaves.
_OPTIONAL = re.compile("[\u0591-\u05bd\u05bf\u05c1\u05c2\u05c7\u064b-\u065f\u0670\u200c\u200d\u0307]")


def in_any_script(text: str) -> str:
    """As Whisper's basic normaliser, but that cuts words at each mark, and in Indian scripts those are the vowels."""
    text = _OPTIONAL.sub("", unicodedata.normalize("NFKC", _ASIDE.sub("", text.lower())).lower())
    return "".join(" " if unicodedata.category(character)[0] in "SP" else character for character in text)


class Wer(PairMetric):
    """`wer` is for English, and `wer:LANGUAGE` uses the normaliser that leaves words alone."""

    worst = 1.0
    best = 0.0

    def __init__(self, language: str | None, device: str | None) -> None:
        self.normalise: Callable[[str], str] = in_any_script
        if (language or "en").casefold() not in ("en", "english"):
            return
        try:
            file = huggingface_hub.try_to_load_from_cache(SPELLINGS_FROM, "normalizer.json")
            file = file if isinstance(file, str) else huggingface_hub.hf_hub_download(SPELLINGS_FROM, "normalizer.json")
        except Exception as error:
            raise SmallfirstError(
                f"wer needs normalizer.json from {SPELLINGS_FROM} ({first_line(error)}). Download that model once, "
                "or use --metric wer:basic."
            ) from error
        self.normalise = EnglishTextNormalizer(json.loads(Path(file).read_bytes()))

    def _words(self, text: str, reference: str) -> list[str]:
        """Where no language was named, the speech may still be in another script."""
        foreign = [letter > END_OF_LATIN for letter in reference if letter.isalpha()]
        normalise = in_any_script if 2 * sum(foreign) > len(foreign) else self.normalise
        return split(normalise(text.translate(APOSTROPHES)))

    def pair(self, text: str, reference: str) -> float:
        ours = self._words(text, reference)
        theirs = self._words(reference, reference)
        if not ours or not theirs:
            return (len(ours) + len(theirs)) / max(len(theirs), 1)
        return float(jiwer.wer(" ".join(theirs), " ".join(ours)))

    def weights(self, references: Sequence[References]) -> list[float | None]:
        return [max(len(self._words(several[0], several[0])), 1) for several in references]

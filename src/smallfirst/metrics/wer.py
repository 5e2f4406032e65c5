"""`wer`: the word error rate, after Whisper's normaliser."""

import json
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub
import jiwer
from transformers.models.whisper.english_normalizer import BasicTextNormalizer, EnglishTextNormalizer

from smallfirst.core.errors import SmallfirstError, first_line
from smallfirst.metrics.base import PairMetric, References

SPELLINGS_FROM = "openai/whisper-tiny"  # every Whisper checkpoint has the same list of British spellings
APOSTROPHES = str.maketrans("\u2019\u2018\u02bc", "'''")  # the normaliser knows contractions by the straight one alone


class Wer(PairMetric):
    """`wer` is for English, and `wer:LANGUAGE` uses the normaliser that leaves words alone."""

    worst = 1.0
    best = 0.0

    def __init__(self, language: str | None, device: str | None) -> None:
        if (language or "en").casefold() not in ("en", "english"):
            self.normalise = BasicTextNormalizer()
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

    def _words(self, text: str) -> list[str]:
        return list(self.normalise(text.translate(APOSTROPHES)).split())

    def pair(self, text: str, reference: str) -> float:
        ours, theirs = self._words(text), self._words(reference)
        if not ours or not theirs:
            return (len(ours) + len(theirs)) / max(len(theirs), 1)
        return float(jiwer.wer(" ".join(theirs), " ".join(ours)))

    def weights(self, references: Sequence[References]) -> list[float | None]:
        return [max(len(self._words(several[0])), 1) for several in references]

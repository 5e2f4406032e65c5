"""`chrf`: sacreBLEU's sentence-level character F-score, at its default settings."""

from collections.abc import Sequence

from sacrebleu.metrics import CHRF

from smallfirst.metrics.metric import Metric, References


class Chrf(Metric):
    best = 100.0

    def score(self, texts: Sequence[str], references: Sequence[References]) -> list[float]:
        chrf = CHRF()
        # Two empty texts agree, though they share no character.
        return [
            self.best if text in several else float(chrf.sentence_score(text, list(several)).score)
            for text, several in zip(texts, references, strict=True)
        ]

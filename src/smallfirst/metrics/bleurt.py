"""`bleurt`: a learned regressor over a reference and a candidate (Sellam et al. 2020)."""

from collections.abc import Sequence
from functools import cached_property

import torch
import transformers

from smallfirst.core.errors import SmallfirstError
from smallfirst.metrics.metric import Metric, References
from smallfirst.metrics.scoring_model import ScoringModel


class Bleurt(Metric):
    """`bleurt:MODEL`, for a checkpoint that transformers loads as a sequence classifier with one output."""

    # The checkpoints that load predict standardised ratings, so clipping at 0 would flatten half of all outputs.
    worst = -2.0
    best = 1.5

    def __init__(self, model: str | None, device: str | None) -> None:
        if not model:
            raise SmallfirstError("bleurt needs a checkpoint. Name a hub model or a folder: --metric bleurt:MODEL.")
        self.name, self.device = model, device

    @cached_property
    def encoder(self) -> ScoringModel:
        encoder = ScoringModel(self.name, transformers.AutoModelForSequenceClassification, self.device)
        if encoder.missing or encoder.model.config.num_labels != 1:
            raise SmallfirstError(
                f"{self.name} is not a BLEURT checkpoint: it has no head with one output. Name another."
            )
        return encoder

    @torch.inference_mode()
    def score(self, texts: Sequence[str], references: Sequence[References]) -> list[float]:
        owners = [index for index, several in enumerate(references) for _ in several]
        best = [-torch.inf] * len(texts)
        first, second = [one for several in references for one in several], [texts[owner] for owner in owners]
        for rows, inputs in self.encoder.batches(first, second):
            for row, value in zip(rows, self.encoder.model(**inputs).logits[:, 0].tolist(), strict=True):
                best[owners[row]] = max(best[owners[row]], value)
        return best

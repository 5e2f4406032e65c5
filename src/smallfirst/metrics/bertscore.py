"""`bertscore`: the F1 of Zhang et al. (2020), without idf weights or rescaling.

The bert-score package breaks on transformers 5, so the method is written out here.
"""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch
import transformers
from torch import Tensor

from smallfirst.core.errors import SmallfirstError
from smallfirst.metrics.metric import Metric, References
from smallfirst.metrics.scoring_model import ScoringModel

DEFAULT_MODEL = "FacebookAI/roberta-base"
# The layers that the authors found to agree best with people.
LAYERS = {"roberta-large": 17, "roberta-base": 10, "bert-base-multilingual-cased": 9}
CHUNK = 256  # outputs whose states are held at once


class BertScore(Metric):
    """`bertscore[:MODEL[@LAYER]]`."""

    def __init__(self, model: str | None, device: str | None) -> None:
        self.name, _, layer = (model or DEFAULT_MODEL).partition("@")
        self.device = device
        self.layer = int(layer) if layer.isdecimal() else LAYERS.get(Path(self.name).name, 0)
        if not self.layer:
            raise SmallfirstError(f"BERTScore needs a layer for {self.name}. Name one: bertscore:{self.name}@9.")

    @cached_property
    def encoder(self) -> ScoringModel:
        encoder = ScoringModel(self.name, transformers.AutoModel, self.device, num_hidden_layers=self.layer)
        if encoder.missing:
            raise SmallfirstError(f"{self.name} is not an encoder with a layer {self.layer}. Name a lower one.")
        return encoder

    def score(self, texts: Sequence[str], references: Sequence[References]) -> list[float]:
        found = []
        for first in range(0, len(texts), CHUNK):
            pairs = list(zip(texts[first : first + CHUNK], references[first : first + CHUNK], strict=True))
            states = self._states(list({one: 0 for text, several in pairs for one in (text, *several) if one.strip()}))
            found += [max(_f1(states.get(text), states.get(one)) for one in several) for text, several in pairs]
        return found

    @torch.inference_mode()
    def _states(self, texts: list[str]) -> dict[str, Tensor]:
        """A unit vector for each token, the two boundary tokens included."""
        # RoBERTa's first word must carry a space like any other, and its tokenizer ignores being asked for one.
        space = " " if self.encoder.model.config.model_type == "roberta" else ""
        states: dict[str, Tensor] = {}
        for rows, inputs in self.encoder.batches([space + text.strip() for text in texts]):
            hidden = torch.nn.functional.normalize(self.encoder.model(**inputs).last_hidden_state, dim=-1)
            lengths = inputs["attention_mask"].sum(1).tolist()
            states |= {texts[row]: own[:length] for row, own, length in zip(rows, hidden, lengths, strict=True)}
        return states


def _f1(text: Tensor | None, reference: Tensor | None) -> float:
    if text is None or reference is None or len(text) <= 2 or len(reference) <= 2:
        return 0.0
    # The boundary tokens can be matched against, but weigh nothing.
    similarity = text @ reference.T
    precision, recall = similarity[1:-1].amax(1).mean(), similarity[:, 1:-1].amax(0).mean()
    return float((2 * precision * recall / (precision + recall)).nan_to_num(0))

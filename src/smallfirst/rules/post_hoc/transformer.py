"""A one-layer Transformer over the token sequence, which section 5 of the paper proposes."""

import numpy as np

from smallfirst.core.arrays import Floats, Mask
from smallfirst.core.lazy_imports import require_extra
from smallfirst.core.output_table import Outputs
from smallfirst.rules.post_hoc.network import TrainingSet, Weights
from smallfirst.rules.post_hoc.sequences import HEADS, NORM_EPSILON, WIDTH, Sequences
from smallfirst.rules.rule import LearningRows, Rule, steady


class PostHocTransformer(Rule):
    name = "post-hoc-transformer"
    learns = True
    weights: Weights

    def fit(self, learning: LearningRows) -> None:
        require_extra("local", f"Training {self.name}")
        from smallfirst.rules.post_hoc.transformer_training import train

        self.weights = train(Sequences(learning.outputs), TrainingSet.of(learning))

    def score(self, outputs: Outputs) -> Floats:
        result = np.empty(len(outputs))
        for rows, tokens, real in Sequences(outputs).batches(np.arange(len(outputs)), 64):
            result[rows] = -self._forward(tokens, real)
        return steady(result)

    def _forward(self, tokens: Floats, real: Mask) -> Floats:
        """torch's pre-norm TransformerEncoderLayer, then a mean over the tokens."""
        w = self.weights

        def linear(values: Floats, name: str) -> Floats:
            return np.asarray(values @ w[f"{name}weight"].T + w[f"{name}bias"])

        def norm(values: Floats, name: str) -> Floats:
            centred = values - values.mean(-1, keepdims=True)
            unit = centred / np.sqrt(centred.var(-1, keepdims=True) + NORM_EPSILON)
            return np.asarray(unit * w[f"{name}weight"] + w[f"{name}bias"])

        hidden = linear(tokens, "embed.")
        projected = linear(norm(hidden, "layer.norm1."), "layer.self_attn.in_proj_")
        query, key, value = projected.reshape(*real.shape, 3, HEADS, -1).transpose(2, 0, 3, 1, 4)
        logits = np.where(real[:, None, None], query @ key.swapaxes(-1, -2) / np.sqrt(WIDTH // HEADS), -np.inf)
        attention = np.exp(logits - logits.max(-1, keepdims=True))
        mixed = (attention / attention.sum(-1, keepdims=True)) @ value
        hidden = hidden + linear(mixed.swapaxes(1, 2).reshape(hidden.shape), "layer.self_attn.out_proj.")
        widened = np.maximum(linear(norm(hidden, "layer.norm2."), "layer.linear1."), 0)
        hidden = hidden + linear(widened, "layer.linear2.")
        return linear((hidden * real[..., None]).sum(1) / real.sum(1)[:, None], "head.")[:, 0]

"""Pooling and the three-layer head, as a small ensemble that trains in one pass."""

import torch
from torch import Tensor, nn

POOLINGS = ("mean", "attention")
ACTIVATIONS = ("softmax", "relu")
MEMBERS = 5
WIDTHS = (64, 32)
ATTENTION_HEADS = 8
DROPOUT = 0.6


def _layer(before: int, after: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(MEMBERS, before, after).uniform_(-1, 1) / before**0.5)


class ProxyHead(nn.Module):
    """Each member has its own query and layers. Besides the pooled states they see the input's length."""

    centre: Tensor
    scale: Tensor

    def __init__(self, width: int, pooling: str, activation: str) -> None:
        super().__init__()
        self.activation = activation
        self.register_buffer("centre", torch.zeros(width + 1))
        self.register_buffer("scale", torch.ones(width + 1))
        heads = ATTENTION_HEADS if width % ATTENTION_HEADS == 0 else 1
        # With one query, the key projection folds into it. At zero, attention starts out as the mean.
        self.query = nn.Parameter(torch.zeros(width, heads, MEMBERS)) if pooling == "attention" else None
        self.first = _layer(width, WIDTHS[0])
        self.second = _layer(*WIDTHS)
        self.third = _layer(WIDTHS[1], 1)
        self.length = _layer(1, WIDTHS[0])
        self.biases = nn.ParameterList(torch.zeros(MEMBERS, 1, size) for size in (*WIDTHS, 1))

    def forward(self, states: Tensor, real: Tensor, lengths: Tensor) -> Tensor:
        """From states shaped [rows, length, width] to a prediction shaped [members, rows]."""
        pooled = (self._pool(states, real) - self.centre[:-1]) / self.scale[:-1]
        length = ((lengths.log()[:, None] - self.centre[-1]) / self.scale[-1]).clamp(-4, 4)
        pooled = nn.functional.dropout(pooled.expand(MEMBERS, -1, -1), DROPOUT, self.training)
        hidden = torch.tanh(pooled @ self.first / 2 + length @ self.length / 2 + self.biases[0])
        hidden = hidden @ self.second + self.biases[1]
        hidden = hidden.softmax(-1) * WIDTHS[1] ** 0.5 if self.activation == "softmax" else hidden.relu()
        predicted: Tensor = hidden @ self.third + self.biases[2]
        return predicted[..., 0]

    def _pool(self, states: Tensor, real: Tensor) -> Tensor:
        if self.query is None:
            return (states.sum(1) / real.sum(1, keepdim=True))[None]  # padding is zeros
        rows, length, width = states.shape
        query = self.query / self.scale[:-1, None, None] / width**0.5
        logits = (states @ query.flatten(1)).masked_fill(~real[..., None], -torch.inf)
        weights = logits.softmax(1).view(rows, length, -1, MEMBERS)
        pooled = torch.einsum("rlhm,rlhw->mrhw", weights, states.view(rows, length, weights.shape[2], -1))
        return pooled.flatten(2)


def batched(rows: list[Tensor], lengths: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """What a head takes, from states that may already be pooled to one row."""
    states = nn.utils.rnn.pad_sequence(rows, batch_first=True).float()
    real = torch.arange(states.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
    return states, real, torch.tensor(lengths, dtype=torch.float32)

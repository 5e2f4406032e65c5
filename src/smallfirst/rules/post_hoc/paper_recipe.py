"""The paper's networks and training (Language Model Cascades, appendix A).

Batches of 16 leave a core idle, so the networks of all folds and runs are stacked and take each step together.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from smallfirst.core.arrays import Floats
from smallfirst.rules.post_hoc.network import TrainingSet, Weights

QUANTILE_WIDTHS = (32, 32, 32, 32, 1)  # 5 layers
EMBEDDING_WIDTHS = (8, 1)  # 2 layers
LEARNING_RATE = 1e-5
BATCH = 16
EPOCHS = 200


class Stack(nn.Module):
    """Independent networks of one shape: linear, batch norm and ReLU, with a linear layer last."""

    def __init__(self, seeds: Sequence[int], widths: Sequence[int]) -> None:
        super().__init__()
        randoms = [torch.Generator().manual_seed(seed) for seed in seeds]

        def drawn(rows: int, columns: int, fan_in: int) -> Tensor:
            return torch.stack([torch.rand(rows, columns, generator=g) * 2 - 1 for g in randoms]).div(fan_in**0.5)

        self.weights = nn.ParameterList(drawn(before, after, before) for before, after in pairwise(widths))
        self.biases = nn.ParameterList(drawn(1, after, before) for before, after in pairwise(widths))
        self.norms = nn.ModuleList(nn.BatchNorm1d(len(seeds) * width) for width in widths[1:-1])

    def forward(self, hidden: Tensor) -> Tensor:
        """From [networks, rows, features] to [networks, rows]."""
        networks, rows, _ = hidden.shape
        for weight, bias, norm in zip(self.weights, self.biases, self.norms, strict=False):
            side_by_side = torch.baddbmm(bias, hidden, weight).transpose(0, 1).reshape(rows, -1)
            hidden = norm(side_by_side).relu().view(rows, networks, -1).transpose(0, 1)
        return torch.baddbmm(self.biases[-1], hidden, self.weights[-1])[..., 0]

    @torch.no_grad()
    def export(self, network: int) -> Weights:
        """One network, with batch norm folded into its layers."""
        found: Weights = {}
        for layer, (weights, biases) in enumerate(zip(self.weights, self.biases, strict=True)):
            weight, bias = weights[network], biases[network, 0]
            if layer < len(self.norms):
                norm: Any = self.norms[layer]
                own = slice(network * len(bias), (network + 1) * len(bias))
                scale = norm.weight[own] / (norm.running_var[own] + norm.eps).sqrt()
                weight, bias = weight * scale, (bias - norm.running_mean[own]) * scale + norm.bias[own]
            found |= {f"w{layer}": weight.double().numpy(), f"b{layer}": bias.double().numpy()}
        return found


def train(features: Sequence[Floats], problems: Sequence[TrainingSet], embedded: bool) -> list[Weights]:
    """One network for each problem, as it was in its best epoch."""
    widths = (features[0].shape[1], *(EMBEDDING_WIDTHS if embedded else QUANTILE_WIDTHS))
    stack = Stack([problem.seed + index for index, problem in enumerate(problems)], widths)
    optimiser = torch.optim.Adam(stack.parameters(), lr=LEARNING_RATE, fused=True)
    inputs = torch.from_numpy(np.concatenate(features, dtype=np.float32))
    targets = torch.from_numpy(np.concatenate([problem.targets for problem in problems], dtype=np.float32))
    binary = torch.tensor([problem.binary for problem in problems])[:, None]
    offsets = np.cumsum([0, *map(len, features)])
    learning = [start + np.flatnonzero(~p.validation) for start, p in zip(offsets, problems, strict=False)]
    held = [start + np.flatnonzero(p.validation) for start, p in zip(offsets, problems, strict=False)]
    held_inputs = nn.utils.rnn.pad_sequence([inputs[rows] for rows in held], batch_first=True)
    steps = -(-max(map(len, learning)) // BATCH)
    random = np.random.default_rng(problems[0].seed)
    best: list[tuple[float, Weights]] = [(-np.inf, stack.export(index)) for index in range(len(problems))]
    for _ in range(EPOCHS):
        stack.train()
        # A fold with fewer rows fills its last batch from the start of its shuffle.
        shuffled = np.stack([np.resize(random.permutation(rows), steps * BATCH) for rows in learning])
        for rows in torch.from_numpy(shuffled).split(BATCH, dim=1):
            predicted, wanted = stack(inputs[rows]), targets[rows]
            logistic = nn.functional.binary_cross_entropy_with_logits(predicted, wanted, reduction="none")
            optimiser.zero_grad()
            torch.where(binary, logistic, (predicted - wanted) ** 2).mean(dim=1).sum().backward()
            optimiser.step()
        stack.eval()
        with torch.no_grad():
            checked = stack(held_inputs).double().numpy()
        for index, problem in enumerate(problems):
            merit = problem.merit(checked[index, : len(held[index])])
            if merit > best[index][0]:
                best[index] = (merit, stack.export(index))
    return [weights for _, weights in best]

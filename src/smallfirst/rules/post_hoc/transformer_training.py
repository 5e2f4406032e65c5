"""Training for post-hoc-transformer. The paper gives no recipe for it."""

import numpy as np
import torch
from torch import Tensor, nn

from smallfirst.core.arrays import Ints
from smallfirst.rules.post_hoc.network import TrainingSet, Weights
from smallfirst.rules.post_hoc.sequences import HEADS, INPUTS, NORM_EPSILON, WIDTH, Sequences

LEARNING_RATE = 3e-3
BATCH = 64
EPOCHS = 30
PATIENCE = 4


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(INPUTS, WIDTH)
        self.layer = nn.TransformerEncoderLayer(
            WIDTH, HEADS, 2 * WIDTH, dropout=0.0, layer_norm_eps=NORM_EPSILON, batch_first=True, norm_first=True
        )
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, tokens: Tensor, real: Tensor) -> Tensor:
        hidden = self.layer(self.embed(tokens), src_key_padding_mask=~real)
        predicted: Tensor = self.head((hidden * real[..., None]).sum(1) / real.sum(1, keepdim=True))
        return predicted[:, 0]

    def export(self) -> Weights:
        return {name: value.double().numpy() for name, value in self.state_dict().items()}


def train(sequences: Sequences, problem: TrainingSet) -> Weights:
    def batches(rows: Ints) -> list[tuple[Ints, Tensor, Tensor]]:
        found = sequences.batches(rows, BATCH)
        return [(batch, torch.from_numpy(tokens).float(), torch.from_numpy(real)) for batch, tokens, real in found]

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(problem.seed)
        network = Network()
    optimiser = torch.optim.AdamW(network.parameters(), lr=LEARNING_RATE, fused=True)
    loss = nn.functional.binary_cross_entropy_with_logits if problem.binary else nn.functional.mse_loss
    targets = torch.from_numpy(problem.targets).float()
    random = np.random.default_rng(problem.seed)
    learning, held = batches(np.flatnonzero(~problem.validation)), batches(np.flatnonzero(problem.validation))
    predicted = np.zeros(len(targets))
    best, best_epoch, weights = -np.inf, 0, network.export()
    for epoch in range(EPOCHS):
        for index in random.permutation(len(learning)):
            rows, tokens, real = learning[index]
            optimiser.zero_grad()
            loss(network(tokens, real), targets[rows]).backward()
            optimiser.step()
        with torch.no_grad():
            for rows, tokens, real in held:
                predicted[rows] = network(tokens, real).numpy()
        merit = problem.merit(predicted[problem.validation])
        if merit > best:
            best, best_epoch, weights = merit, epoch, network.export()
        elif epoch - best_epoch == PATIENCE:
            break
    return weights

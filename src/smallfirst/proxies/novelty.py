"""How far an input lies from those that a proxy learned from.

A head that imitates uncertainty misses foreign inputs on which the model is sure, such as text that it only copies.
"""

import numpy as np
import torch
from torch import Tensor, nn

from smallfirst.core.arrays import Ints
from smallfirst.proxies.state_cache import StateCache

MAX_ROWS = 20_000


class Novelty(nn.Module):
    """The Mahalanobis distance of the mean state, scaled so that a familiar input is near 1."""

    centre: Tensor
    whitening: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("whitening", torch.eye(width))

    @classmethod
    def fit(cls, cache: StateCache, rows: Ints) -> "Novelty":
        from sklearn.covariance import LedoitWolf

        means = np.stack([cache.get(row).mean(0).numpy() for row in rows[:: -(-len(rows) // MAX_ROWS)].tolist()])
        spread = LedoitWolf(store_precision=False).fit(means.astype(np.float64))
        variances, directions = np.linalg.eigh(spread.covariance_)
        whitening = directions / np.sqrt(np.maximum(variances, 1e-12))
        whitening /= np.sqrt(np.square((means - spread.location_) @ whitening).mean()) or 1.0
        novelty = cls(cache.width)
        novelty.centre = torch.tensor(spread.location_).float()
        novelty.whitening = torch.tensor(whitening).float()
        return novelty

    def forward(self, states: Tensor, real: Tensor, lengths: Tensor) -> Tensor:
        whitened = (states.sum(1) / real.sum(1, keepdim=True) - self.centre) @ self.whitening
        return whitened.square().mean(1).sqrt()[None]

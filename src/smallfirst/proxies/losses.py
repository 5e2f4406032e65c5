"""The paper's losses. Each is finite on a batch of equal targets."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.optimize import isotonic_regression
from torch import Tensor

from smallfirst.stats.deferral_curves import midranks

# On standardised scores, ranks are averaged over neighbours within about this many deviations. Exact ranks would
# have no gradient.
SOFTNESS = 4.0


class SoftRank(torch.autograd.Function):
    """The projection of `values` onto the permutations of 1 to n (Blondel et al. 2020)."""

    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        plain = values.detach().double().cpu().numpy()
        context.order = np.argsort(-plain, kind="stable")
        fit = isotonic_regression(plain[context.order] - np.arange(len(plain), 0, -1), increasing=False)
        context.blocks = fit.blocks
        ranks = np.empty_like(plain)
        ranks[context.order] = plain[context.order] - fit.x
        return torch.from_numpy(ranks).to(values)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        ordered = gradients[0].double().cpu().numpy()[context.order]
        sizes = np.diff(context.blocks)
        result = np.empty_like(ordered)
        result[context.order] = ordered - np.repeat(np.add.reduceat(ordered, context.blocks[:-1]) / sizes, sizes)
        return torch.from_numpy(result).to(gradients[0])


def _standardised(values: Tensor) -> Tensor:
    centred = values - values.mean()
    return centred * (centred.square().mean() + 1e-12).rsqrt()


def pearson(predicted: Tensor, targets: Tensor) -> Tensor:
    return -(_standardised(predicted) * _standardised(targets)).mean()


def spearman(predicted: Tensor, targets: Tensor) -> Tensor:
    ranks = torch.from_numpy(midranks(targets.cpu().numpy())).to(predicted)
    scaled = _standardised(predicted) * len(predicted) / SOFTNESS
    return pearson(SoftRank.apply(scaled), ranks)  # type: ignore[no-untyped-call]


def rmse(predicted: Tensor, targets: Tensor) -> Tensor:
    return ((predicted - targets).square().mean() + 1e-12).sqrt()


def mae(predicted: Tensor, targets: Tensor) -> Tensor:
    return (predicted - targets).abs().mean()


LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "spearman": spearman,
    "pearson": pearson,
    "rmse": rmse,
    "mae": mae,
}

"""Training one target's head from cached states.

Each member leaves out another fifth of the rows, stops early on it, and predicts it. Those predictions, which no
member learned from, map the head's output to the target's units.
"""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from smallfirst.core.arrays import Floats, Ints, Mask
from smallfirst.proxies.losses import LOSSES
from smallfirst.proxies.proxy_head import MEMBERS, ProxyHead
from smallfirst.proxies.state_cache import StateCache
from smallfirst.stats.deferral_curves import pearson, spearman
from smallfirst.stats.folds import folds

LEARNING_RATE = 5e-4
QUERY_LEARNING_RATE = 1e-2
WEIGHT_DECAY = 3.0
BATCH = 64
MIN_STEPS = 20  # between two looks at the validation rows
MAX_STEPS = 100
LOOKS = 60
PATIENCE = 6


@dataclass(frozen=True)
class Recipe:
    pooling: str
    activation: str
    loss: str
    seed: int


@dataclass(frozen=True)
class TrainedHead:
    head: torch.nn.Module
    slopes: Floats  # the prediction is the members' outputs times these, plus the offset
    offset: float
    left_out: Floats  # each row's prediction by the members that did not learn from it
    validation: float | None  # the members' mean correlation on their validation rows


def train(cache: StateCache, rows: Ints, targets: Floats, groups: Ints, recipe: Recipe) -> TrainedHead:
    """`targets` and `groups` belong to `rows`."""
    parts = folds(groups, MEMBERS, recipe.seed)
    held = np.stack([parts[member % len(parts)] for member in range(MEMBERS)])
    centre = float(targets.mean())
    spread = float(targets.std()) or 1.0
    wanted = torch.from_numpy((targets - centre) / spread).float()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(recipe.seed)
        head = ProxyHead(cache.width, recipe.pooling, recipe.activation)
        head.centre, head.scale = cache.moments(rows)
        predicted = _descend(head, cache, rows, wanted, held, recipe)
    slopes = np.ones(MEMBERS)
    offsets = np.zeros(MEMBERS)

    def unseen() -> Floats:
        return np.asarray(((predicted * slopes[:, None] + offsets[:, None]) * held).sum(axis=0) / held.sum(axis=0))

    if recipe.loss in ("spearman", "pearson"):
        # A correlation leaves scale and offset free, and each member has its own.
        slopes = 1 / np.maximum(predicted.std(axis=1), 1e-9)
        offsets = -predicted.mean(axis=1) * slopes
        shrink = max(float(np.mean(unseen() * wanted.numpy()) / max(np.mean(unseen() ** 2), 1e-9)), 1e-3)
        slopes *= shrink
        offsets *= shrink
    merits = [merit(member[mask], targets[mask], recipe.loss) for member, mask in zip(predicted, held, strict=True)]
    validation = None if None in merits else float(np.mean(np.array(merits)))
    left_out = centre + spread * unseen()
    return TrainedHead(head, slopes * spread / MEMBERS, centre + spread * float(offsets.mean()), left_out, validation)


def merit(predicted: Floats, targets: Floats, loss: str) -> float | None:
    """The correlation by which a head with this loss is judged."""
    return spearman(predicted, targets) if loss == "spearman" else pearson(predicted, targets)


@torch.no_grad()
def _predict(head: ProxyHead, cache: StateCache, rows: Ints) -> Tensor:
    head.eval()
    order = np.argsort(cache.lengths[rows], kind="stable")
    batches = [head(*cache.batch(rows[order[first : first + BATCH]])) for first in range(0, len(rows), BATCH)]
    return torch.cat(batches, dim=1)[:, np.argsort(order)]


def _descend(head: ProxyHead, cache: StateCache, rows: Ints, wanted: Tensor, held: Mask, recipe: Recipe) -> Floats:
    """Leave each member as it was at its best, and give every member's prediction for every row."""
    loss = LOSSES[recipe.loss]
    layers = [parameter for parameter in head.parameters() if parameter is not head.query]
    query: list[dict[str, Any]] = (
        [] if head.query is None else [{"params": [head.query], "lr": QUERY_LEARNING_RATE, "weight_decay": 0.1}]
    )
    optimiser = torch.optim.AdamW([{"params": layers}, *query], lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    random = np.random.default_rng(recipe.seed)
    best = copy.deepcopy(head)
    lowest = np.full(MEMBERS, np.inf)
    since = 0
    checked = np.sort(random.permutation(len(rows))[: MAX_STEPS * BATCH])
    for _ in range(LOOKS):
        head.train()
        for _ in range(int(np.clip(len(rows) // BATCH, MIN_STEPS, MAX_STEPS))):
            batch = random.choice(len(rows), min(BATCH, len(rows)), replace=False)
            pairs = zip(head(*cache.batch(rows[batch])), torch.from_numpy(~held[:, batch]), strict=True)
            losses = [loss(member[learns], wanted[batch][learns]) for member, learns in pairs if learns.sum() > 1]
            optimiser.zero_grad()
            torch.stack(losses).sum().backward()
            optimiser.step()
        members = zip(_predict(head, cache, rows[checked]), held[:, checked], strict=True)
        now = np.array([float(loss(member[mask], wanted[checked][mask])) for member, mask in members])
        better = now < lowest - 1e-4
        lowest = np.where(better, now, lowest)
        since = 0 if better.any() else since + 1
        _copy_members(head, best, better)
        if since == PATIENCE:
            break
    head.load_state_dict(best.state_dict())
    return _predict(head, cache, rows).double().numpy()


@torch.no_grad()
def _copy_members(source: ProxyHead, target: ProxyHead, members: Mask) -> None:
    for new, old in zip(source.parameters(), target.parameters(), strict=True):
        chosen: Any = (..., members) if new is source.query else members
        old[chosen] = new[chosen]

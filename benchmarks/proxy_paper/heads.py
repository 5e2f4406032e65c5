"""The paper's head beside ours, trained on the same frozen states."""

from contextlib import contextmanager

import numpy as np
import torch

from smallfirst.proxies.head_training import BATCH, Recipe, train
from smallfirst.proxies.proxy_targets import TARGETS
from smallfirst.proxies.state_cache import state_cache

# Ours is five copies of the paper's, which also see the input's length.
HEADS = {
    "ours, mean": ("mean", False),
    "paper's, mean": ("mean", True),
    "paper's, attention": ("attention", True),
}


class WithoutLength:
    """A cache whose inputs all seem to be of one length."""

    def __init__(self, cache):
        self.cache, self.width, self.lengths = cache, cache.width, cache.lengths

    def batch(self, rows):
        states, real, lengths = self.cache.batch(rows)
        return states, real, torch.ones_like(lengths)

    def moments(self, rows):
        centre, scale = self.cache.moments(rows)
        centre[-1], scale[-1] = 0, 1
        return centre, scale


@contextmanager
def encoded(encoder, examples):
    """A cache for each pooling."""
    with state_cache(len(examples), True) as means, state_cache(len(examples), False) as whole:
        for position, states in encoder.encode(examples):
            means.put(position, states)
            whole.put(position, states)
        yield {"mean": means, "attention": whole}


def predictions(caches, head, target, learning, values, groups, wanted):
    """Those for the rows `wanted`, and the head's correlation on its validation rows."""
    pooling, is_plain = HEADS[head]
    cache = WithoutLength(caches[pooling]) if is_plain else caches[pooling]
    known = ~np.isnan(values)
    trained = train(
        cache, learning[known], values[known], groups[known], Recipe(pooling, "softmax", TARGETS[target].loss, 0)
    )
    trained.head.eval()
    with torch.no_grad():
        parts = [trained.head(*cache.batch(wanted[first : first + BATCH])) for first in range(0, len(wanted), BATCH)]
    members = torch.cat(parts, dim=1).double().numpy()
    if is_plain:  # in the target's units, so that folds can be pooled
        own = members[0] * trained.slopes[0] * len(members)
        return own - own.mean() + values[known].mean(), trained.validation
    return trained.slopes @ members + trained.offset, trained.validation

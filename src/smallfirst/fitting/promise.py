"""The promise: candidates are lined up from safest to cheapest, and tested in that order until one fails.

A wrong promise needs the first candidate that breaks it to pass its test, which has probability at most
1 - confidence. So the whole line needs no correction for its length, provided that the test rows did not order it.
"""

from collections.abc import Sequence

import numpy as np

from smallfirst.cascade.replayed import Replayed
from smallfirst.cascade.target import Target
from smallfirst.fitting.chain import Chain
from smallfirst.fitting.margins import Margins
from smallfirst.stats.betting import above_zero

MIN_SAVING = 0.02  # less is within the noise of measured costs
CELLS = 2_000_000  # candidates times rows tested at once
TESTS_AT_ONCE = 64


def cheapest_that_passes(
    line: Sequence[Chain], source: Replayed, target: Target, seed: int, untested: float = 0.0
) -> Chain | None:
    """`untested` is the share of the traffic that the rows cannot stand for. It counts as lost."""
    replay = source.replay
    margins = Margins(replay, target)
    sizes = np.bincount(replay.clusters)
    # The file's order may follow topic or difficulty, and the bound needs a random one.
    shuffled = np.random.default_rng(seed).permutation(len(sizes))
    best = None
    lowest = (1 - MIN_SAVING) * replay.cost[-1].mean()
    step = max(1, min(CELLS // len(replay), TESTS_AT_ONCE))
    for first in range(0, len(line), step):
        chains = line[first : first + step]
        draws = []
        costs = []
        for chain in chains:
            outcome = source.outcome(chain.stages(replay))
            rows = (1 - untested) * margins.of(replay.credit_for(outcome.quality, outcome.value)) - untested
            draws.append(np.bincount(replay.clusters, rows)[shuffled] / sizes.max())
            costs.append(outcome.decisions.cost.mean())
        for chain, cost, passed in zip(chains, costs, above_zero(np.stack(draws), margins.alpha), strict=True):
            if not passed:
                return best
            if cost <= lowest:
                best = chain
                lowest = cost
    return best

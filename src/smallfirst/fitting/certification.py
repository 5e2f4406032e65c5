"""The promise: candidates are lined up from safest to cheapest, and tested in that order until one fails.

A wrong promise needs the first candidate that breaks it to pass its test, which has probability at most
1 - confidence. So the whole line needs no correction for its length, provided that the test rows did not order it.
"""

from collections.abc import Sequence

import numpy as np

from smallfirst.cascade.label_metrics import given_labels
from smallfirst.cascade.replay_runner import ReplayRunner
from smallfirst.cascade.target import Target
from smallfirst.core.arrays import Floats, Ints
from smallfirst.fitting.candidate_chains import Chain
from smallfirst.fitting.promise_margins import Margins, floor_margins
from smallfirst.metrics.label_answers import Labelled, labelled
from smallfirst.stats.betting_test import above_zero

MIN_SAVING = 0.02  # less is within the noise of measured costs
CELLS = 2_000_000  # candidates times rows tested at once
TESTS_AT_ONCE = 32


def margins_by_draw(chain: Chain, source: ReplayRunner, margins: Margins, untested: float) -> tuple[Floats, float]:
    """Each at least -1, and the chain's mean cost. The `untested` share of the traffic counts as lost."""
    replay = source.replay
    outcome = source.outcome(chain.stages(replay))
    rows = (1 - untested) * margins.of(replay.credit_for(outcome.quality, outcome.value)) - untested
    return np.bincount(replay.clusters, rows) / np.bincount(replay.clusters).max(), float(outcome.decisions.cost.mean())


def passing_chains(
    line: Sequence[Chain], source: ReplayRunner, target: Target, seed: int, untested: float = 0.0
) -> list[Chain]:
    """Those that keep the promise and save something, each cheaper than the one before."""
    replay = source.replay
    margins = Margins(replay, target)
    # The file's order may follow topic or difficulty, and the bound needs a random one.
    shuffled = np.random.default_rng(seed).permutation(int(replay.clusters.max()) + 1)
    labels = labelled(replay, required=True) if target.floors else None
    best: list[Chain] = []
    lowest = (1 - MIN_SAVING) * replay.cost[-1].mean()
    step = max(1, min(CELLS // len(replay), TESTS_AT_ONCE))
    for first in range(0, len(line), step):
        chains = line[first : first + step]
        draws, costs = zip(*(margins_by_draw(chain, source, margins, untested) for chain in chains), strict=True)
        verdicts = above_zero(np.stack([margin[shuffled] for margin in draws]), margins.alpha)
        for chain, cost, passed in zip(chains, costs, verdicts, strict=True):
            if not passed or not _keeps_floors(chain, source, labels, margins, shuffled):
                return best
            if cost <= lowest:
                best.append(chain)
                lowest = cost
    return best


def _keeps_floors(
    chain: Chain, source: ReplayRunner, labels: Labelled | None, margins: Margins, shuffled: Ints
) -> bool:
    """A candidate has to pass every test, so one that misses any target passes with probability at most alpha."""
    floors = margins.target.floors
    if not floors or not labels:
        return not floors
    replay = source.replay
    stages = chain.stages(replay)
    given = given_labels(labels, stages, source.outcome(stages), replay)
    for floor in floors:
        rows = floor_margins(floor, labels, given)
        draws = (np.bincount(replay.clusters, rows) / max(np.bincount(replay.clusters, rows != 0).max(), 1))[shuffled]
        bearing = np.bincount(replay.clusters, rows != 0)[shuffled] > 0
        if not bearing.any() or not above_zero(draws[None, bearing], margins.alpha)[0]:
            return False
    return True

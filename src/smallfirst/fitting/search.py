"""Trying chains of any length on the learning rows.

Chains are built from the back: each model is put before the best few chains of dearer models, at every deferral
rate at once, so the work grows with the cube of the number of models and not with the number of subsets.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from smallfirst.core.arrays import Floats, Ints
from smallfirst.fitting.chain import Chain, Gate
from smallfirst.fitting.gates import cheapest_first
from smallfirst.recording.replay import Replay

RATES = 100
RESTS = 3  # chains kept for each first and last model, for cheaper models to defer to


@dataclass(frozen=True)
class Trials:
    """Chains, and their means over the learning rows."""

    chains: list[Chain]
    quality: Floats
    square: Floats  # of the quality
    product: Floats  # of the quality and the last model's
    cost: Floats


def row_results(chain: Chain, replay: Replay) -> tuple[Floats, Floats]:
    """Each learning row's quality and cost, judged out of fold."""
    if not chain.gate or not chain.rest:
        return replay.quality[chain.model], replay.cost[chain.model]
    deferred = np.zeros(len(replay), dtype=bool)
    deferred[chain.gate.honest.order[: chain.deferred]] = True
    quality, cost = row_results(chain.rest, replay)
    own = replay.cost[chain.model] + np.where(deferred, cost, _overhead(chain.gate, replay))
    return np.where(deferred, quality, replay.quality[chain.model]), own


def _overhead(gate: Gate, replay: Replay) -> Floats:
    return replay.start_cost(gate.last) if gate.rule.reads_next_model else np.zeros(len(replay))


def _terms(quality: Floats, cost: Floats, replay: Replay) -> Floats:
    return np.stack([quality, quality**2, quality * replay.quality[-1], cost])


def _sweep(gate: Gate, rest: Chain, following: Floats, replay: Replay) -> tuple[list[Chain], Floats]:
    """The gate before `rest`, at each deferral rate."""
    own = replay.cost[gate.model]
    kept = _terms(replay.quality[gate.model], own + _overhead(gate, replay), replay)
    changes = following - kept
    changes[-1] += own
    totals = np.pad(changes[:, gate.honest.order].cumsum(axis=1), ((0, 0), (1, 0)))
    cuts = gate.honest.cuts[gate.honest.cuts > 0]
    cuts = np.unique(cuts[np.linspace(0, len(cuts) - 1, min(RATES, len(cuts))).astype(np.int64)])
    means = (kept.sum(axis=1)[:, None] + totals[:, cuts]) / len(replay)
    return [Chain(gate.model, gate, cut, rest) for cut in cuts.tolist()], means


def frontier(merit: Floats, cost: Floats) -> Ints:
    """From the highest merit down, each trial that is cheaper than all before it."""
    order = np.lexsort((cost, -merit))
    cheapest = np.minimum.accumulate(cost[order])
    return order[np.r_[True, cheapest[1:] < cheapest[:-1]]] if len(order) else order


def _best_few(chains: list[Chain], means: Floats) -> list[Chain]:
    front = frontier(means[0], means[-1])
    # The ends are left out: they are nearly one of the two models alone.
    inner = np.linspace(0, len(front) - 1, RESTS + 2)[1:-1].astype(np.int64)
    return [chains[index] for index in np.unique(front[inner])]


def search(gates: Sequence[Gate], replay: Replay) -> Trials:
    chains: list[Chain] = []
    means: list[Floats] = []
    rests: dict[int, list[tuple[Chain, Floats]]] = defaultdict(list)  # by last model
    order = cheapest_first(replay)
    for model in reversed(order):
        alone = _terms(replay.quality[model], replay.cost[model], replay)
        chains.append(Chain(model))
        means.append(alone.mean(axis=1, keepdims=True))
        promising = [Chain(model)]
        for gate in (gate for gate in gates if gate.model == model):
            direct = gate.rule.reads_next_model
            swept = [_sweep(gate, *rest, replay) for rest in rests[gate.last][: 1 if direct else None]]
            found, theirs = [chain for some, _ in swept for chain in some], np.hstack([part for _, part in swept])
            chains += found
            means.append(theirs)
            promising += _best_few(found, theirs) if found and model != order[0] else []
        for chain in promising:
            rests[chain.models[-1]].append((chain, _terms(*row_results(chain, replay), replay)))
    return Trials(chains, *np.hstack(means))

"""Trying chains of any length on the learning rows.

Chains are built from the back: each model is put before the best few chains of dearer models, at every deferral
rate at once, so the work grows with the cube of the number of models and not with the number of subsets.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from smallfirst.core.arrays import Floats, Ints, Mask
from smallfirst.fitting.chain import Chain, Gate, Ranking, Route
from smallfirst.fitting.gates import cheapest_first
from smallfirst.fitting.margins import baseline
from smallfirst.recording.replay import Replay

RATES = 100
SKIP_RATES = 12  # beside a rule's rates
RESTS = 5  # chains kept for each first and last model, for cheaper models to defer to


@dataclass(frozen=True)
class Trials:
    """Chains, and their means over the learning rows."""

    chains: list[Chain]
    quality: Floats
    square: Floats  # of the quality
    product: Floats  # of the quality and the last model's
    deferred: Floats  # by the first stage
    cost: Floats

    def only(self, kept: Sequence[bool]) -> "Trials":
        means = {name: values[list(kept)] for name, values in vars(self).items() if name != "chains"}
        return Trials(list(compress(self.chains, kept)), **means)


def _lowest(ranking: Ranking, number: int) -> Mask:
    lowest = np.zeros(len(ranking.scores), dtype=bool)
    lowest[ranking.order[:number]] = True
    return lowest


def row_results(chain: Chain, replay: Replay) -> tuple[Floats, Floats]:
    """Each learning row's quality and cost, judged out of fold."""
    if not chain.gate or not chain.rest:
        return replay.credit[chain.model], replay.cost[chain.model]
    skipped, paid = _before_deferring(chain, replay)
    deferred = _lowest(chain.gate.honest, chain.deferred) | skipped
    quality, cost = row_results(chain.rest, replay)
    paid = paid + np.where(deferred, cost, _overhead(chain.gate, replay))
    return np.where(deferred, quality, replay.credit[chain.model]), paid


def _before_deferring(chain: Chain, replay: Replay) -> tuple[Mask, Floats]:
    """The rows that skip the first model, and what each row has cost once that has run."""
    if not chain.route:
        return np.zeros(len(replay), dtype=bool), replay.cost[chain.model]
    skipped = _lowest(chain.route.ranking, chain.skipped)
    return skipped, chain.route.router.costs(replay.proxy_seconds, replay.unit) + replay.cost[chain.model] * ~skipped


def _overhead(gate: Gate, replay: Replay) -> Floats:
    return replay.start_cost(gate.last) if gate.rule.reads_next_model else np.zeros(len(replay))


def _terms(quality: Floats, cost: Floats, replay: Replay) -> Floats:
    return np.stack([quality, quality**2, quality * baseline(replay), np.zeros(len(replay)), cost])


def spaced(cuts: Ints, most: int) -> list[int]:
    return list(np.unique(cuts[np.linspace(0, len(cuts) - 1, min(most, len(cuts))).astype(np.int64)]).tolist())


def _sweep(chain: Chain, following: Floats, replay: Replay) -> tuple[list[Chain], Floats]:
    """The chain at each deferral rate of its first gate. `following` holds the terms of its rest."""
    assert chain.gate
    ranking = chain.gate.honest
    skipped, paid = _before_deferring(chain, replay)
    onward = following.copy()
    onward[-2], onward[-1] = 1, onward[-1] + paid
    kept = np.where(skipped, onward, _terms(replay.credit[chain.model], paid + _overhead(chain.gate, replay), replay))
    totals = np.pad((onward - kept)[:, ranking.order].cumsum(axis=1), ((0, 0), (1, 0)))
    cuts = spaced(ranking.cuts[:1] if chain.only_routes else ranking.cuts[ranking.cuts > 0], RATES)
    means = (kept.sum(axis=1)[:, None] + totals[:, cuts]) / len(replay)
    return [replace(chain, deferred=cut) for cut in cuts], means


def _openings(gate: Gate, rest: Chain, route: Route | None) -> Iterator[Chain]:
    """The gate before `rest`: alone, and behind the proxy at each rate of skipping."""
    chain = Chain(gate.model, gate, 0, rest)
    if not chain.only_routes:
        yield chain
    if route and route.model == gate.model:
        cuts = route.ranking.cuts[route.ranking.cuts > 0]
        for cut in spaced(cuts, RATES) if chain.only_routes else spaced(cuts, SKIP_RATES + 2)[1:-1]:
            yield replace(chain, route=route, skipped=cut)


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


def search(gates: Sequence[Gate], replay: Replay, route: Route | None = None) -> Trials:
    chains: list[Chain] = []
    means: list[Floats] = []
    rests: dict[int, list[tuple[Chain, Floats]]] = defaultdict(list)  # by last model
    order = cheapest_first(replay)
    for model in reversed(order):
        alone = _terms(replay.credit[model], replay.cost[model], replay)
        chains.append(Chain(model))
        means.append(alone.mean(axis=1, keepdims=True))
        promising = [Chain(model)]
        for gate in (gate for gate in gates if gate.model == model):
            swept = [
                _sweep(chain, following, replay)
                for rest, following in rests[gate.last][: 1 if gate.rule.reads_next_model else None]
                for chain in _openings(gate, rest, route)
            ]
            if tried := [chain for some, _ in swept for chain in some]:
                theirs = np.hstack([part for _, part in swept])
                chains += tried
                means.append(theirs)
                promising += _best_few(tried, theirs) if model != order[0] else []
        for chain in promising:
            rests[chain.models[-1]].append((chain, _terms(*row_results(chain, replay), replay)))
    return Trials(chains, *np.hstack(means))

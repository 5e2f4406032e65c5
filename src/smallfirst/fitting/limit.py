"""`--budget` and `--defer`: the best quality within a limit."""

from bisect import bisect_right
from dataclasses import replace

import numpy as np

from smallfirst.cascade.replayed import Replayed
from smallfirst.cascade.target import Target
from smallfirst.core.errors import SmallfirstError
from smallfirst.fitting.chain import Chain, Ranking
from smallfirst.fitting.search import Trials, row_results
from smallfirst.recording.replay import Replay

SLACK = 1 + 1e-9
CLEARLY = 1.64  # standard errors
STAGE_PENALTY = 0.1  # of quality, over the root of the rows


def best_within(trials: Trials, learning: Replay, source: Replayed, target: Target) -> Chain:
    """Choose a chain on the learning rows, then set its first threshold to meet the limit on the source's rows."""
    if target.kind == "budget":
        used = trials.cost / learning.cost[-1].mean()
    else:
        used = np.where([chain.model == 0 for chain in trials.chains], trials.deferred, np.inf)
    within = np.flatnonzero(used <= target.value * SLACK)
    stages = np.array([max(trials.chains[index].thresholds - 1, 0) for index in within])
    merit = np.round(trials.quality[within] - STAGE_PENALTY * stages / np.sqrt(len(learning)), 12)
    for index in within[np.lexsort((trials.cost[within], -merit))]:
        if chain := _at_limit(trials.chains[index], learning, source, target):
            return chain
    lowest = float(np.min(source.replay.cost.mean(axis=1)) / source.replay.cost[-1].mean())
    raise SmallfirstError(
        f"--budget {target.value:g} is too low: the cheapest model alone costs {lowest:.3g} of the last. Raise it."
    )


def _fits(chain: Chain, source: Replayed, target: Target) -> bool:
    decisions = source.outcome(chain.stages(source.replay)).decisions
    if target.kind == "defer":
        return bool(np.mean(decisions.stage > 0) <= target.value * SLACK)
    return bool(decisions.cost.mean() <= target.value * SLACK * source.replay.cost[-1].mean())


def _at_limit(chain: Chain, learning: Replay, source: Replayed, target: Target) -> Chain | None:
    if not chain.gate or not chain.rest:
        return chain if _fits(chain, source, target) else None
    if chain.route and chain.only_routes:
        ranking = Ranking(source.replay.proxy_score, source.ties)
        moved, peak = replace(chain, route=replace(chain.route, ranking=ranking)), chain.skipped
    else:
        ranking = Ranking(source.scores(chain.gate.rule, chain.model, chain.rest.model), source.ties)
        moved, peak = replace(chain, gate=replace(chain.gate, ranking=ranking)), chain.deferred
    cuts = ranking.cuts.tolist()
    affordable = bisect_right(cuts, False, key=lambda cut: not _fits(_at(moved, cut), source, target))
    if not affordable:
        return None
    most = cuts[affordable - 1]
    # The learning rows' peak is mostly noise, so the whole limit is used unless that clearly gains nothing.
    scale = len(learning) / len(ranking.scores)
    further = row_results(_at(chain, round(most * scale)), learning)[0] - row_results(chain, learning)[0]
    wasted = further.sum() <= -CLEARLY * np.sqrt(further @ further) and most * scale - peak > max(
        len(learning) / 20, 30
    )
    return _at(moved, min(most, round(peak / scale)) if wasted else most)


def _at(chain: Chain, cut: int) -> Chain:
    return replace(chain, skipped=cut) if chain.only_routes else replace(chain, deferred=cut)

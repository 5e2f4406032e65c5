"""`--budget` and `--defer`: the best quality within a limit."""

from bisect import bisect_right
from dataclasses import replace

import numpy as np

from smallfirst.cascade.replay_runner import ReplayRunner, kept_quality
from smallfirst.cascade.target import Target
from smallfirst.core.arrays import Floats
from smallfirst.core.errors import SmallfirstError
from smallfirst.fitting.candidate_chains import Chain, ScoreRanking
from smallfirst.fitting.chain_trials import Trials
from smallfirst.recording.replay import Replay

SLACK = 1 + 1e-9
CLEARLY = 1.64  # standard errors
STAGE_PENALTY = 0.05  # of quality, over the root of the rows


def best_within(trials: Trials, source: ReplayRunner, target: Target) -> Chain:
    """Choose a chain on the learning rows, then set its first threshold to meet the limit on the source's rows."""
    learning = trials.replay
    if target.kind == "budget":
        used = trials.cost / learning.cost[-1].mean()
    else:
        used = np.where(trials.first_model == 0, trials.deferred, np.inf)
    within = np.flatnonzero(used <= target.value * SLACK)
    # The smooth estimate chooses the models. It cannot see where deferring more stops paying, and the rows can.
    penalty = STAGE_PENALTY * np.maximum(trials.thresholds[within] - 1, 0) / np.sqrt(len(learning))
    promising = np.full(len(trials.blocks), np.inf)
    np.minimum.at(promising, trials.block[within], np.round(trials.expected_loss[within] + penalty, 12))
    order = np.lexsort((trials.cost[within], np.round(trials.loss[within], 12), promising[trials.block[within]]))
    for index in within[order].tolist():
        if chain := _at_limit(trials.chain(index), learning, source, target):
            return chain
    if target.kind == "defer":
        raise SmallfirstError(f"--defer {target.value:g} is too low: more inputs than that always defer. Raise it.")
    lowest = float(np.min(source.replay.cost.mean(axis=1)) / source.replay.cost[-1].mean())
    raise SmallfirstError(
        f"--budget {target.value:g} is too low: the cheapest model alone costs {lowest:.3g} of the last. Raise it."
    )


def _fits(chain: Chain, source: ReplayRunner, target: Target) -> bool:
    decisions = source.outcome(chain.stages(source.replay)).decisions
    if target.kind == "defer":
        return bool(np.mean(decisions.stage > 0) <= target.value * SLACK)
    return bool(decisions.cost.mean() <= target.value * SLACK * source.replay.cost[-1].mean())


def _at_limit(chain: Chain, learning: Replay, source: ReplayRunner, target: Target) -> Chain | None:
    if not chain.gate or not chain.rest or chain.gate.never_answers:
        return chain if _fits(chain, source, target) else None
    if chain.route and chain.only_routes:
        ranking = ScoreRanking(source.replay.proxy_score, source.ties)
        moved = replace(chain, route=replace(chain.route, ranking=ranking))
        peak = chain.skipped
    else:
        gate = chain.gate.ranking_by(source.scores(chain.gate.rule, chain.model, chain.rest.model), source.ties)
        ranking = gate.ranking
        moved = replace(chain, gate=gate)
        peak = chain.deferred
    cuts = ranking.cuts.tolist()
    affordable = bisect_right(cuts, False, key=lambda cut: not _fits(_at(moved, cut), source, target))
    if not affordable:
        return None
    most = cuts[affordable - 1]
    # The learning rows' peak is mostly noise, so the whole limit is used unless that clearly gains nothing.
    scale = len(learning) / len(ranking.scores)
    further = _credit(_at(chain, round(most * scale)), learning) - _credit(chain, learning)
    wasted = further.sum() <= -CLEARLY * np.sqrt(further @ further) and most * scale - peak > max(
        len(learning) / 20, 30
    )
    return _at(moved, min(most, round(peak / scale)) if wasted else most)


def _credit(chain: Chain, learning: Replay) -> Floats:
    """Each learning row's, judged out of fold."""
    if not chain.gate or not chain.rest:
        return np.asarray(learning.credit[chain.model])
    [kept] = chain.gate.honest.kept([chain.deferred])
    if chain.route:
        kept = kept & chain.route.ranking.kept([chain.skipped])[0]
    if_kept = learning.credit_for(*kept_quality(chain.gate.rule, learning, chain.model))
    return np.where(kept, if_kept, _credit(chain.rest, learning))


def _at(chain: Chain, cut: int) -> Chain:
    return replace(chain, skipped=cut) if chain.only_routes else replace(chain, deferred=cut)

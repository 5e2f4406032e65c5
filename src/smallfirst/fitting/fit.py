"""From a recording and a target to a cascade."""

from collections.abc import Callable

import numpy as np

from smallfirst.cascade.cascade import Cascade
from smallfirst.cascade.replayed import Replayed, seen_by
from smallfirst.cascade.summary import Alternative, Measured, Summary, Verdict
from smallfirst.cascade.target import Target
from smallfirst.core.arrays import Mask
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.progress import log
from smallfirst.fitting import promise
from smallfirst.fitting.chain import Chain
from smallfirst.fitting.gates import fit_gates
from smallfirst.fitting.limit import best_within
from smallfirst.fitting.search import search
from smallfirst.recording.replay import Replay
from smallfirst.rules.auto import Auto
from smallfirst.rules.base import Rule
from smallfirst.rules.fixed import ChowSum
from smallfirst.rules.learning import MAX_LEARNING_ROWS
from smallfirst.rules.registry import lacking
from smallfirst.stats.folds import portion

LEARNING_SHARE = 1 / 3
AUTO_LEARNS_FROM = 150  # rows; fewer are better spent on testing a simple rule
EVERY_CUT_UP_TO = 5000  # rows; testing every cut takes their square
OTHER_KEEPS = (0.9, 0.95, 0.98, 0.99)
REMEMBERED_ROWS = 256


def fit_cascade(replay: Replay, target: Target, rule: Rule, seed: int) -> Cascade:
    _require_fittable(replay, rule)
    split = replay.train_and_test()
    # A train row whose input is also a test row's may not learn, but it is traffic like any other, and still tests.
    rows = replay.take(~split[1]) if split else replay
    may_learn = split[0][~split[1]] if split else np.ones(len(rows), dtype=bool)
    if isinstance(rule, Auto) and len(rows) < AUTO_LEARNS_FROM:
        rule = ChowSum()
    learning, tested = _cut(rows, may_learn, target, rule, seed)
    gates = fit_gates(rule, learning, seed, per_cost=target.kind != "defer")
    if not gates:
        log.warning("There are no log-probs to defer by, or too few rows to learn from: only single models are tried.")
    trials, source = search(gates, learning), Replayed(tested)
    large = Chain(len(rows.models) - 1)

    def certified(promised: Target) -> Chain:
        if learning is not tested:
            line = promise.line_up(trials, learning, promised)
        else:
            line = promise.every_cut(gates, large) if _nothing_to_learn(rows, rule) else []
        return promise.cheapest_that_passes(line, source, promised, seed) or large

    chain = certified(target) if target.confidence else best_within(trials, learning, source, target)
    needed = None
    if target.confidence and chain == large:
        # Nothing is certified from here on, so every row may inform the estimate.
        seen = (
            rows.take(portion(rows.groups, MAX_LEARNING_ROWS / len(rows), seed))
            if len(rows) > MAX_LEARNING_ROWS
            else rows
        )
        hopes = trials if learning is seen else search(fit_gates(rule, seen, seed, per_cost=True), seen)
        needed = promise.rows_needed(hopes, seen, target, len(tested) / len(rows), len(rows))
    stages = chain.stages(rows)
    summary = Summary(
        verdict=_verdict(chain, large, needed),
        target=target,
        expected=Measured.of(stages, source.outcome(stages), tested),
        rows=len(rows),
        learning_rows=0 if learning is tested else len(learning),
        rows_needed=needed,
        large_signature=rows.models[-1].signature,
        alternatives=_alternatives(certified, target, source) if target.confidence else (),
    )
    return Cascade(stages, rows.manifest.template, summary, np.unique(rows.ties)[:REMEMBERED_ROWS])


def _nothing_to_learn(rows: Replay, rule: Rule) -> bool:
    return len(rows.models) == 2 and not rule.learns


def _require_fittable(replay: Replay, rule: Rule) -> None:
    if len(replay.models) < 2:
        raise SmallfirstError("A cascade needs two models, and there is one. Record another with -m.")
    if replay.unit is None:
        raise SmallfirstError(
            "fit needs the cost of every output, and some have neither a cost nor seconds. "
            "Import the file again with --cost MODEL=X for each model."
        )
    if not replay.cost[-1].any():
        raise SmallfirstError(f"{replay.models[-1].name} costs nothing, so there is nothing to save. Mend its cost.")
    reasons = [lacking(rule, seen_by(rule, replay, model, -1)) for model in range(len(replay.models) - 1)]
    if all(reasons) and not isinstance(rule, Auto):
        raise SmallfirstError(f"The rule {rule.name} {reasons[0]}, and the recording has none. Choose another --rule.")


def _cut(rows: Replay, may_learn: Mask, target: Target, rule: Rule, seed: int) -> tuple[Replay, Replay]:
    """The rows that learn and the rows that test. They are the same where there is nothing to learn."""
    share = min(LEARNING_SHARE, MAX_LEARNING_ROWS / len(rows))
    if _nothing_to_learn(rows, rule):
        # From the safest end, a line cannot start on a promise so tight that the large model itself would fail it.
        tight = (
            target.confidence and len(rows) >= 200 and promise.rows_without_losses(rows, target, 1.0) > len(rows) / 2
        )
        if not target.confidence or (len(rows) <= EVERY_CUT_UP_TO and not tight):
            return rows, rows
        share = share if tight else min(share, 0.1)
    # Cutting by input would leave a frequent input wholly untested, so the draws are cut, and only the learning side
    # gives up the inputs that both have.
    aside = portion(rows.clusters, share, seed)
    learning = aside & may_learn & ~np.isin(rows.groups, rows.groups[~aside])
    if 2 * learning.sum() > aside.sum():
        return rows.take(learning), rows.take(~aside)
    # Nearly every input repeats. Then whole inputs are cut, and each is one draw.
    aside = portion(rows.groups, share, seed)
    return (rows.take(aside & may_learn), rows.take(~aside).grouped()) if (aside & may_learn).any() else (rows, rows)


def _verdict(chain: Chain, large: Chain, rows_needed: int | None) -> Verdict:
    if chain == large:
        return "too-few-rows" if rows_needed else "does-not-pay"
    return "cascade" if chain.rest else "single-model"


def _alternatives(certified: Callable[[Target], Chain], target: Target, source: Replayed) -> tuple[Alternative, ...]:
    replay, found = source.replay, []
    for keep in OTHER_KEEPS:
        other = Target(kind="keep", value=keep, confidence=target.confidence)
        if other != target:
            stages = certified(other).stages(replay)
            cost = source.outcome(stages).decisions.cost.mean() / replay.cost[-1].mean()
            found.append(Alternative(keep=keep, relative_cost=cost, models=tuple(stage.model for stage in stages)))
    return tuple(found)

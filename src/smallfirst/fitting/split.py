"""Which rows learn, and which test.

Rows are draws from the traffic, so they are cut at random, and a frequent input falls on both sides as it will in
future. A conversation is one draw, and so is each group that the user names.
"""

from dataclasses import dataclass, replace

import numpy as np

from smallfirst.cascade.target import Target
from smallfirst.core.arrays import Mask
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.progress import log
from smallfirst.core.timestamps import When, format_moment, parse_when
from smallfirst.fitting.promise_margins import Margins
from smallfirst.recording.replay import Replay
from smallfirst.rules.auto import Auto
from smallfirst.rules.paid_rules import paid_forms
from smallfirst.rules.proxy_router import Router
from smallfirst.rules.rule import Rule
from smallfirst.rules.rule_training import MAX_LEARNING_ROWS
from smallfirst.stats.folds import portion

LEARNING_SHARE = 1 / 3
LINING_UP_SHARE = 0.1  # for a fixed rule on too many rows to test every threshold
RAMP = (100, 1000)  # rows, between which the share that `auto` learns from grows from nothing to its whole
CHOOSING_ROWS = 50  # under a limit on cost the learning rows also choose the chain, which fewer cannot do
RESERVED = "reserved_to_test"
MAX_REPEATED_SHARE = 0.02
EVERY_THRESHOLD_UP_TO = 5000  # rows; testing every threshold takes their square


@dataclass(frozen=True)
class Split:
    learning: Replay | None  # None where every row tests
    tested: Replay
    untested: float = 0.0  # the share of the traffic that the tested rows cannot stand for


def distinct_inputs(replay: Replay) -> Replay:
    """One row for each input: the first, with those that `fit` can test on before the others."""
    order = np.lexsort((~replay.random, replay.in_split("test")))
    _, first = np.unique(replay.ties[order], return_index=True)
    return replay.take(np.isin(np.arange(len(replay)), order[first]))


def since(replay: Replay, when: When) -> Replay:
    """The rows from that moment on. One without a time may be older, and is left out."""
    moment = parse_when(when)
    times = replay.times
    if np.isnan(times).all():
        raise SmallfirstError("--since needs the time of each row, and this recording has none. Drop it.")
    if not (times >= moment).any():
        latest = format_moment(float(np.nanmax(times)))
        raise SmallfirstError(f"No row is from {format_moment(moment)} or later. The latest is from {latest}.")
    recent = replay.take(times >= moment)
    log.info(f"Fitting on {len(recent):,} of {len(replay):,} rows, from {format_moment(moment)} on.")
    # The counts of settings are of all the traffic, so they are taken from these rows instead.
    return replace(recent, manifest=recent.manifest.model_copy(update={"traffic": None}))


def with_test_rows(replay: Replay, tests: Mask) -> Replay:
    """Only these rows will test, and all others learn. What chose them must not have read their qualities."""
    return replay.with_column(RESERVED, tests)


def fitting_rows(replay: Replay) -> tuple[Replay, Mask]:
    """The rows outside the split `test`, and which of them may learn: those that share no group with it."""
    held_back = replay.in_split("test")
    if held_back.all():
        log.warning("Every row has the split 'test', so the split is ignored and the rows are cut as if unsplit.")
        held_back = ~held_back
    may_learn = ~np.isin(replay.clusters, replay.clusters[held_back])
    if not may_learn.any():
        raise SmallfirstError("Every train row shares its group with a test row. Mend the split column.")
    rows = replay.take(~held_back)
    if not rows.random.any():
        raise SmallfirstError(
            "None of these rows was drawn at random, so they cannot stand for the traffic. Add rows that were, such "
            "as a gateway's audits."
        )
    return rows, may_learn[~held_back]


def can_start_at_safest(rows: Replay, target: Target) -> bool:
    """A line of every threshold cannot start on a promise so tight that the last model itself would fail it."""
    draws = int(rows.random.sum())
    return not target.confidence or draws < 200 or Margins(rows, target).rows_without_losses() <= draws / 2


def learning_share(rows: Replay, rule: Rule, target: Target, routed: bool) -> float:
    """It depends on how much there is to learn, and reads no quality."""
    draws = int(rows.random.sum())
    share = min(LEARNING_SHARE, MAX_LEARNING_ROWS / draws)
    several_chains = len(rows.models) > 2 or routed or paid_forms(rule, rows, 0)
    if several_chains or target.floors or not can_start_at_safest(rows, target):
        return share
    if not rule.learns:
        return min(share, LINING_UP_SHARE) if target.confidence and draws > EVERY_THRESHOLD_UP_TO else 0.0
    if not isinstance(rule, Auto) or not rows.outputs[0].has("logprobs").any():
        return share
    # It starts as a simple rule, and few rows are better spent on testing that.
    if target.confidence:
        return share * float(np.interp(draws, RAMP, (0, 1)))
    return share if share * draws >= CHOOSING_ROWS else 0.0


def cut(rows: Replay, may_learn: Mask, share: float, seed: int) -> Split:
    """A row that was not drawn at random can teach, and never tests."""
    reserved = RESERVED in rows.examples.column_names
    aside = ~rows.examples[RESERVED].to_numpy() if reserved else _draws(rows, rows.random, share, seed)
    tested = rows.random & ~aside
    return Split(_learning(rows, ~np.isin(rows.clusters, rows.clusters[tested]) & may_learn, seed), rows.take(tested))


def cut_around(router: Router, rows: Replay, may_learn: Mask, share: float, seed: int) -> Split:
    """The rows that the proxy learned from never test. They learn, with as many others as make up the share."""
    learned = router.learned(rows)
    others = rows.random & ~learned
    lacking = (share * rows.random.sum() - (learned & rows.random).sum()) / others.sum()
    tested = others & ~_draws(rows, others, lacking, seed)
    learning = _learning(rows, ~np.isin(rows.clusters, rows.clusters[tested]) & may_learn, seed)
    return Split(learning, rows.take(tested), _repeated_share(rows, learned))


def _draws(rows: Replay, among: Mask, share: float, seed: int) -> Mask:
    chosen = np.zeros(len(rows), dtype=bool)
    if share > 0:
        chosen[among] = portion(rows.clusters[among], share, seed)
    return chosen


def _learning(rows: Replay, chosen: Mask, seed: int) -> Replay | None:
    if chosen.sum() > MAX_LEARNING_ROWS:
        chosen = _draws(rows, chosen, MAX_LEARNING_ROWS / chosen.sum(), seed)
    return rows.take(chosen) if chosen.any() else None


def _repeated_share(rows: Replay, learned: Mask) -> float:
    """How much future traffic the learned inputs will be: as much as their repeats are now (Good-Turing)."""
    _, draws = np.unique(np.unique(np.c_[rows.ties, rows.clusters][learned], axis=0)[:, 0], return_counts=True)
    return float(draws[draws > 1].sum() / len(rows))


def why_proxy_is_untestable(router: Router, rows: Replay, target: Target) -> str | None:
    """This reads no quality, so leaving the proxy out here costs the promise nothing."""
    learned = router.learned(rows)
    unseen = int((rows.random & ~learned).sum())
    if learned.any() and unseen < (Margins(rows, target).rows_without_losses() if target.confidence else 10):
        return (
            f"It learned from {learned.sum():,} of the {len(rows):,} rows that could test the cascade, and those "
            "can show nothing about it. Record more rows, or fit the proxy on others."
        )
    if _repeated_share(rows, learned) > MAX_REPEATED_SHARE:
        return "Inputs that it learned from come again and again, and they could not be tested. Fit it on other inputs."
    return None

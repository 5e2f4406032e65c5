"""Which rows learn, and which test."""

import numpy as np

from smallfirst.cascade.target import Target
from smallfirst.core.arrays import Mask
from smallfirst.core.progress import log
from smallfirst.fitting import promise
from smallfirst.recording.replay import Replay
from smallfirst.rules.base import Rule
from smallfirst.rules.learning import MAX_LEARNING_ROWS
from smallfirst.rules.router import Router
from smallfirst.stats.folds import portion

LEARNING_SHARE = 1 / 3
MAX_REPEATED_SHARE = 0.02
EVERY_CUT_UP_TO = 5000  # rows; testing every cut takes their square


def nothing_to_learn(rows: Replay, rule: Rule) -> bool:
    return len(rows.models) == 2 and not rule.learns


def cut(rows: Replay, may_learn: Mask, target: Target, rule: Rule, seed: int) -> tuple[Replay, Replay]:
    """The rows that learn and the rows that test. They are the same where there is nothing to learn."""
    share = min(LEARNING_SHARE, MAX_LEARNING_ROWS / len(rows))
    if nothing_to_learn(rows, rule):
        # From the safest end, a line cannot start on a promise so tight that the large model itself would fail it.
        tight = (
            target.confidence and len(rows) >= 200 and promise.rows_without_losses(rows, target, 1.0) > len(rows) / 2
        )
        if not target.confidence or (len(rows) <= EVERY_CUT_UP_TO and not tight):
            return rows, rows
        share = share if tight else min(share, 0.1)
    return _cut_off(rows, may_learn, share, seed)


def cut_around(learned: Mask, rows: Replay, may_learn: Mask, seed: int) -> tuple[Replay, Replay]:
    """The rows that the proxy learned from never test. They learn, with as many others as make up the share."""
    share = min(LEARNING_SHARE, MAX_LEARNING_ROWS / len(rows))
    if not learned.any():
        return _cut_off(rows, may_learn, share, seed)
    aside = learned | portion(rows.groups, share - learned.mean(), seed) if learned.mean() < share else learned
    learning = aside & may_learn if (aside & may_learn).any() else aside
    if learning.sum() > MAX_LEARNING_ROWS:
        learning = learning & portion(rows.groups, MAX_LEARNING_ROWS / learning.sum(), seed)
    # Whole inputs were cut, so each is one draw.
    return rows.take(learning), rows.take(~aside).grouped()


def _cut_off(rows: Replay, may_learn: Mask, share: float, seed: int) -> tuple[Replay, Replay]:
    # Cutting by input would leave a frequent input wholly untested, so the draws are cut, and only the learning side
    # gives up the inputs that both have.
    aside = portion(rows.clusters, share, seed)
    learning = aside & may_learn & ~np.isin(rows.groups, rows.groups[~aside])
    if 2 * learning.sum() > aside.sum():
        return rows.take(learning), rows.take(~aside)
    # Nearly every input repeats. Then whole inputs are cut, and each is one draw.
    aside = portion(rows.groups, share, seed)
    return (rows.take(aside & may_learn), rows.take(~aside).grouped()) if (aside & may_learn).any() else (rows, rows)


def has_unseen_rows(router: Router, rows: Replay, target: Target) -> bool:
    """This reads no quality, so leaving the proxy out here costs the promise nothing."""
    learned = router.learned(rows)
    unseen, reason = int((~learned).sum()), None
    # Traffic on the learned inputs goes untested, which is harmless only where they hardly come again.
    _, draws = np.unique(np.unique(np.c_[rows.ties, rows.clusters][learned], axis=0)[:, 0], return_counts=True)
    if draws[draws > 1].sum() > MAX_REPEATED_SHARE * len(rows):
        reason = (
            "Inputs that it learned from come again and again, and they could not be tested. Fit it on other inputs."
        )
    if learned.any() and unseen < (promise.rows_without_losses(rows, target, 1.0) if target.confidence else 10):
        reason = (
            f"It learned from {len(rows) - unseen:,} of the {len(rows):,} rows that could test the cascade, and those "
            "can show nothing about it. Record more rows, or fit the proxy on others."
        )
    if reason:
        log.warning(f"The proxy is left out. {reason}")
    return not reason

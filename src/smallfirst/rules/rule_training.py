"""Fitting a rule, and scoring rows that it did not learn from."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from smallfirst.core.arrays import Floats, Mask
from smallfirst.rules.rule import LearningRows, Rule, scores, usable
from smallfirst.stats.deferral_curves import midranks
from smallfirst.stats.folds import folds, portion

FOLDS = 5
MIN_GROUPS = 10  # for a fold and its validation rows to hold something
MAX_LEARNING_ROWS = 20_000  # these rules gain little from more, and time then stops growing
CELLS = 10**8  # learning rows times features that are held at once


def can_learn(rule: Rule, learning: LearningRows) -> bool:
    return not rule.learns or len(np.unique(learning.groups[usable(rule, learning.outputs)])) >= MIN_GROUPS


def fitted(rule: Rule, learning: LearningRows, parts: Sequence[tuple[Mask, int]]) -> Iterator[Rule]:
    """A copy of the rule fitted on each part, which is given as its rows and its seed."""
    if not rule.learns:
        yield from (rule for _ in parts)
        return
    scorable = usable(rule, learning.outputs)
    width = 2048 if rule.reads_embeddings else 128
    together = max(1, CELLS // (width * min(len(learning), MAX_LEARNING_ROWS)))
    for first in range(0, len(parts), together):
        learning_sets = []
        for rows, seed in parts[first : first + together]:
            chosen = rows & scorable
            if chosen.sum() > MAX_LEARNING_ROWS:
                chosen[chosen] = portion(learning.groups[chosen], MAX_LEARNING_ROWS / chosen.sum(), seed)
            learning_sets.append(replace(learning.take(chosen), seed=seed))
        yield from rule.fit_each(learning_sets)


def out_of_fold(rule: Rule, learning: LearningRows, runs: int = 1) -> list[Floats]:
    """For each run, every row's score from a copy of the rule that never saw it, as a rank from 0 to 1."""
    if not rule.learns:
        return [scores(rule, learning.outputs)]
    scorable = usable(rule, learning.outputs)
    held_out = []
    for run in range(runs):
        for fold in folds(learning.groups[scorable], FOLDS, learning.seed + run):
            rows = scorable.copy()
            rows[scorable] = fold
            held_out.append((run, rows))
    results = [np.full(len(learning), -np.inf) for _ in range(runs)]
    copies = fitted(rule, learning, [(~rows, learning.seed + run) for run, rows in held_out])
    for (run, rows), copy in zip(held_out, copies, strict=True):
        # Ranking among all rows reads no quality, and is exact where every fold picks the same fixed rule.
        among = np.ones_like(rows) if rule.picks_fixed_rule else rows
        results[run][rows] = _ranks(scores(copy, learning.outputs.take(among)))[rows[among]]
    return results


def _ranks(values: Floats) -> Floats:
    """Each copy has a scale and an offset of its own, so only ranks can be pooled."""
    return np.where(values == -np.inf, -np.inf, midranks(values))

"""What more rows would do. Nothing here is promised."""

from collections.abc import Sequence

import numpy as np

from smallfirst.cascade.fit_summary import Forecast
from smallfirst.cascade.replay_runner import ReplayRunner
from smallfirst.cascade.target import Target
from smallfirst.fitting.candidate_chains import Chain, spaced
from smallfirst.fitting.candidate_order import moments
from smallfirst.fitting.certification import margins_by_draw
from smallfirst.fitting.chain_trials import Trials
from smallfirst.fitting.promise_margins import Margins, baseline
from smallfirst.stats.betting_test import rows_to_pass

WORTH_MORE_ROWS = 0.05  # a saving
MAX_ROWS_NEEDED = 1_000_000
TIMES_THE_ROWS = 4
CANDIDATES = 48
WORTH_SAYING = 0.01  # of the last model's cost


def with_more_rows(
    line: Sequence[Chain], source: ReplayRunner, target: Target, untested: float, rows: int, cost: float
) -> Forecast | None:
    """How far down the line a larger test would get as often as not, if the test rows' margins are the true ones."""
    margins = Margins(source.replay, target)
    lowest = cost
    for place in spaced(np.arange(len(line)), CANDIDATES):
        draws, candidate_cost = margins_by_draw(line[place], source, margins, untested)
        needed = rows_to_pass(float(draws.mean()), float(draws.var()), margins.alpha, power=0.5)
        if needed > TIMES_THE_ROWS * len(draws):
            break
        lowest = min(lowest, candidate_cost)
    large = float(source.replay.cost[-1].mean())
    if cost - lowest < WORTH_SAYING * large:
        return None
    return Forecast(rows=int(float(f"{TIMES_THE_ROWS * rows:.2g}")), relative_cost=lowest / large)


def rows_needed(trials: Trials, margins: Margins, tested_share: float, rows: int) -> int | None:
    """About how many rows would certify half of the saving that these suggest. None where they suggest none."""
    replay = margins.replay
    mean, variance = moments(trials, margins)
    saving = 1 - trials.cost / replay.cost[-1].mean()
    if saving.max() < WORTH_MORE_ROWS:
        return None
    least = margins.rows_without_losses(float(baseline(replay).mean()) or 1.0)
    likely = saving[mean > 0].max(initial=0)
    if likely >= WORTH_MORE_ROWS:
        options = np.flatnonzero((mean > 0) & (saving >= likely / 2))
        needed = max(least, min(rows_to_pass(mean[index], variance[index], margins.alpha) for index in options))
    elif len(replay) < min(least, 100):
        needed = 4 * least  # so few rows can show neither that it pays nor that it does not
    else:
        return None
    needed = max(needed / tested_share, 1.5 * rows)
    return int(float(f"{needed:.2g}")) if needed <= max(MAX_ROWS_NEEDED, 2 * rows) else None

"""What more rows would do. Nothing here is promised."""

import numpy as np

from smallfirst.fitting.line import moments
from smallfirst.fitting.margins import Margins, baseline
from smallfirst.fitting.search import Trials
from smallfirst.stats.betting import rows_to_pass

WORTH_MORE_ROWS = 0.05  # a saving
MAX_ROWS_NEEDED = 1_000_000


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

"""From cached states to a head for each target, on the frozen encoder or on a tuned one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from smallfirst.core.arrays import Floats, Ints, Mask
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.formatting import count
from smallfirst.core.progress import log
from smallfirst.core.saved_state import Arrays
from smallfirst.proxies.head_training import TrainedHead, merit, train
from smallfirst.proxies.layer_tuning import Tuner
from smallfirst.proxies.novelty import Novelty
from smallfirst.proxies.proxy_options import ProxyOptions
from smallfirst.proxies.proxy_targets import NOVELTY, Values
from smallfirst.proxies.state_cache import StateCache, state_cache
from smallfirst.stats.folds import portion

MIN_ROWS = 20
MIN_GROUPS = 5
VALIDATION_SHARE = 0.15

Heads = dict[str, TrainedHead]


@dataclass(frozen=True)
class ProxyRows:
    """Each array has a place for every learning row. NaN is unknown."""

    values: Values
    groups: Ints
    hints: Sequence[Floats]  # what else was recorded of the model, which only tuning learns from

    def known(self, target: str, readable: Mask) -> Ints:
        rows = np.flatnonzero(readable & ~np.isnan(self.values[target]))
        if len(rows) < MIN_ROWS or len(np.unique(self.groups[rows])) < MIN_GROUPS:
            raise SmallfirstError(
                f"A proxy needs {MIN_ROWS} rows in {MIN_GROUPS} groups to learn {target} from, apart from the held-out "
                f"ones, and there are {count(len(rows), 'row')}. Record more."
            )
        return rows

    def validation(self, readable: Mask, seed: int) -> Mask:
        """The rows that tuning leaves out, to be judged on."""
        chosen = portion(self.groups, VALIDATION_SHARE, seed) & readable
        for target in self.values:
            rows = self.known(target, readable)
            if min(chosen[rows].sum(), (~chosen[rows]).sum()) < MIN_ROWS:
                raise SmallfirstError(
                    f"--tune is judged on {VALIDATION_SHARE:.0%} of the training set and needs {MIN_ROWS} of them, "
                    f"which the {count(len(rows), 'row')} for {target} do not give. Record more, or leave out --tune."
                )
        return chosen


def train_heads(cache: StateCache, learning: ProxyRows, settings: ProxyOptions) -> Heads:
    """Here `left_out` has a place for every learning row."""
    heads = {}
    for target, wanted in learning.values.items():
        rows = learning.known(target, cache.lengths > 0)
        left_out = np.full(len(wanted), np.nan)
        if target == NOVELTY:
            heads[target] = TrainedHead(Novelty.fit(cache, rows), np.ones(1), 0.0, left_out, None)
        else:
            trained = train(cache, rows, wanted[rows], learning.groups[rows], settings.recipe(target))
            left_out[rows] = trained.left_out
            heads[target] = replace(trained, left_out=left_out)
    return heads


def train_tuned(tuner: Tuner, frozen: StateCache, learning: ProxyRows, settings: ProxyOptions) -> tuple[Heads, Arrays]:
    """Heads and the encoder's tuned weights, or the frozen encoder's heads and no weights where those do better."""
    readable = frozen.lengths > 0
    validation = learning.validation(readable, settings.seed)
    imitated = {target: values for target, values in learning.values.items() if target != NOVELTY}
    before = train_heads(frozen, learning, settings)
    signals = [*imitated.values(), *learning.hints]
    weights = tuner.tune(frozen, np.flatnonzero(readable & ~validation), signals, settings.seed)
    with state_cache(len(readable), settings.pooling == "mean") as cache:
        tuner.encode_into(cache)
        after = train_heads(cache, learning, settings)
    gain = 0.0
    for target, wanted in imitated.items():
        # Only on these rows is a head's `left_out` new to the tuned layers as well.
        rows = validation & ~np.isnan(wanted)
        loss = settings.recipe(target).loss
        frozen_merit = merit(before[target].left_out[rows], wanted[rows], loss) or 0.0
        tuned_merit = merit(after[target].left_out[rows], wanted[rows], loss)
        log.info(
            f"On {rows.sum():,} validation rows, the correlation with {target} is {frozen_merit:.3f} frozen and "
            f"{tuned_merit or 0:.3f} tuned."
        )
        gain += (tuned_merit or 0.0) - frozen_merit
        head = _rescaled(after[target], wanted, rows)
        after[target] = replace(head, left_out=before[target].left_out, validation=tuned_merit)
    if gain <= 0:
        log.warning("Tuning did not help on the validation rows, so the encoder stays frozen. More rows may help.")
        return before, {}
    return after, weights


def _rescaled(trained: TrainedHead, wanted: Floats, rows: Mask) -> TrainedHead:
    """Heads that met the tuned layers' own rows are too bold. Shrink them to the slope that holds on `rows`."""
    predicted = trained.left_out[rows] - trained.left_out[rows].mean()
    slope = float(np.clip(predicted @ wanted[rows] / max(predicted @ predicted, 1e-12), 1e-3, 1))
    centre = float(np.nanmean(trained.left_out))
    return replace(trained, slopes=trained.slopes * slope, offset=centre + slope * (trained.offset - centre))

"""A server's prompt cache. It holds a conversation only as far as that server's model has read it."""

import numpy as np

from smallfirst.core.arrays import Floats, Ints, Mask
from smallfirst.models.list_prices import list_prices_of
from smallfirst.recording.replay import Replay


def prompt_cache_discount(replay: Replay) -> float:
    """What a cached token of the last model's saves. Nothing where no conversation of these rows had any."""
    has_turns = len(replay) and int(replay.clusters.max()) + 1 < len(replay)
    if replay.unit != "money" or not has_turns or not (replay.outputs[-1].numbers("cached_tokens") > 0).any():
        return 0.0
    last = replay.models[-1]
    prices = last.prices or list_prices_of(last.name)
    if not prices or prices.per_million_cached_tokens is None:
        return 0.0
    uncached = prices.per_million_cache_write_tokens or prices.per_million_input_tokens
    return (uncached - prices.per_million_cached_tokens) / 1e6


def _turns(replay: Replay) -> tuple[Ints, Ints]:
    """The rows by conversation and turn, and for each of those the place where its conversation begins."""
    order = np.lexsort((np.nan_to_num(replay.outputs[-1].numbers("input_tokens")), replay.clusters))
    clusters = replay.clusters[order]
    return order, np.searchsorted(clusters, clusters)


def _latest_before(marked: Mask, begins: Ints) -> Ints:
    """The place of the latest marked turn before each, in its own conversation, or -1."""
    latest = np.r_[-1, np.maximum.accumulate(np.where(marked, np.arange(len(marked)), -1))[:-1]]
    return np.where(latest >= begins, latest, -1)


def lost_tokens(replay: Replay, by_last: Mask) -> Floats:
    """Of each row's cached tokens, those that would not be, since another model took the turns before it."""
    order, begins = _turns(replay)
    read, cached = (
        np.nan_to_num(replay.outputs[-1].numbers(name))[order] for name in ("input_tokens", "cached_tokens")
    )
    latest = _latest_before(by_last[order], begins)
    still_held = np.where(latest >= 0, read[latest], cached[begins])
    follows_another = by_last[order] & (latest < np.arange(len(order)) - 1)
    lost = np.zeros(len(order))
    lost[order] = (cached - still_held).clip(0) * follows_another
    return lost


def after_the_last_model(replay: Replay, by_last: Mask) -> Mask:
    """The turns of conversations in which it has answered before."""
    order, begins = _turns(replay)
    later = np.zeros(len(order), dtype=bool)
    later[order] = _latest_before(by_last[order], begins) >= 0
    return later

"""Telling that greedy decoding is going round in a circle."""

from collections.abc import Sequence

LEAST_TOKENS = 36
LEAST_ROUNDS = 3
LONGEST_ROUND = 32  # tokens


def ends_in_a_loop(written: list[int], read: Sequence[int]) -> bool:
    """A phrase that the input repeats too may be rightly repeated."""
    if len(written) < LEAST_TOKENS:
        return False
    for period in range(1, min(LONGEST_ROUND, len(written) // LEAST_ROUNDS) + 1):
        span = max(LEAST_TOKENS, LEAST_ROUNDS * period)
        if written[-1] == written[-1 - period] and written[-span:-period] == written[period - span :]:
            return not _repeats(list(read))
    return False


def _repeats(ids: list[int]) -> bool:
    """Whether any phrase comes three times in a row, over at least eight tokens. A translation's may be longer."""
    for period in range(1, LONGEST_ROUND + 1):
        run = 0
        for one, other in zip(ids, ids[period:], strict=False):
            run = run + 1 if one == other else 0
            if run + period >= max(8, LEAST_ROUNDS * period):
                return True
    return False

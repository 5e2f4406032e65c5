"""The opening that a decoder-only model's inputs share, such as a system prompt or shots."""

from collections.abc import Collection
from itertools import takewhile

MIN_TOKENS = 16
MAX_KEPT = 4  # CTranslate2 never lets go of the state of a prefix that it has cached
OWN_TOKENS = 2  # left to each input: beside a one-token prompt, a Generator mixes up the others


class PrefixCache:
    def __init__(self) -> None:
        self._kept: list[list[int]] = []
        self._previous: list[list[int]] = []

    def of(self, inputs: Collection[list[int]]) -> tuple[list[int], bool]:
        """The tokens to compute once, and whether to keep their state for later calls."""
        shared = _shared(inputs)
        # A lone request shows what is shared only beside the one before it.
        again, self._previous = _shared([shared, *self._previous]) if self._previous else [], [shared]
        shared = shared[: max(min(map(len, inputs), default=0) - OWN_TOKENS, 0)]
        known = max((one for one in self._kept if one == shared[: len(one)]), key=len, default=[])
        fresh = shared if len(inputs) > 1 else shared[: len(again)]
        if len(fresh) < len(known) + MIN_TOKENS:
            return known, True
        if len(self._kept) < MAX_KEPT:
            self._kept.append(fresh)
            return fresh, True
        return (fresh, False) if len(inputs) > 1 else (known, True)


def _shared(inputs: Collection[list[int]]) -> list[int]:
    first, last = min(inputs, default=[]), max(inputs, default=[])
    return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, last, strict=False))]

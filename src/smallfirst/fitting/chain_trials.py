"""The chains that were tried on the learning rows, as arrays. A chain is only built when it is chosen."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from smallfirst.core.arrays import Floats, Ints
from smallfirst.fitting.candidate_chains import Chain, Gate
from smallfirst.recording.replay import Replay

LOSS, EXPECTED_LOSS, EXPECTED_SQUARE, COST = range(4)  # the terms that are summed over the rows


@dataclass(frozen=True)
class TrialBlock:
    """A trial for each cut of the final gate, each opening and each last model, in that order."""

    openings: list[tuple[Chain, ...]]
    gate: Gate | None
    cuts: list[int]
    lasts: list[int]
    totals: Floats  # shaped [trials, terms]

    def chain(self, index: int) -> Chain:
        cut, opening, last = np.unravel_index(index, (len(self.cuts), len(self.openings), len(self.lasts)))
        chain = Chain(self.lasts[last])
        for place, stage in enumerate(reversed(self.openings[opening])):
            chain = replace(stage, deferred=stage.deferred if place else self.cuts[cut], rest=chain)
        return chain

    def first_deferred(self, rows: int) -> Floats:
        """The share that the first stage passes on. Where it both skips and defers, the two are taken as unrelated."""
        shape = (len(self.cuts), len(self.openings), len(self.lasts))
        if not self.gate:
            return np.zeros(len(self.totals))
        skipped = np.array([opening[0].skipped for opening in self.openings])[None, :, None]
        deferred = np.array([opening[0].deferred for opening in self.openings])[None, :, None]
        if len(self.openings[0]) == 1:
            deferred = np.array(self.cuts)[:, None, None]
        return np.broadcast_to(1 - (1 - skipped / rows) * (1 - deferred / rows), shape).ravel()


class Trials:
    """Means over the learning rows. A loss is against the baseline."""

    def __init__(self, blocks: list[TrialBlock], replay: Replay) -> None:
        self.blocks = blocks
        self.replay = replay
        self._sizes = np.array([len(block.totals) for block in blocks], dtype=np.int64)
        self._starts = self._sizes.cumsum() - self._sizes
        means = np.vstack([np.zeros((0, COST + 1)), *(block.totals for block in blocks)]).T / len(replay)
        self.loss: Floats = means[LOSS]
        self.expected_loss: Floats = means[EXPECTED_LOSS]
        self.expected_square: Floats = means[EXPECTED_SQUARE]
        self.cost: Floats = means[COST]

    def chain(self, index: int) -> Chain:
        block = int(self.block[index])
        return self.blocks[block].chain(index - int(self._starts[block]))

    @cached_property
    def block(self) -> Ints:
        return np.repeat(np.arange(len(self.blocks)), self._sizes)

    @cached_property
    def first_model(self) -> Ints:
        firsts = [block.openings[0][0].model if block.gate else block.lasts[0] for block in self.blocks]
        return np.repeat(firsts, self._sizes)

    @cached_property
    def thresholds(self) -> Ints:
        return np.repeat([block.chain(0).thresholds for block in self.blocks], self._sizes)

    @cached_property
    def deferred(self) -> Floats:
        return np.concatenate([block.first_deferred(len(self.replay)) for block in self.blocks])

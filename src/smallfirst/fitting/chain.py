"""Candidate cascades: which models, which rules, and how many rows each rule defers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from smallfirst.cascade.stage import Skip, Stage, Threshold
from smallfirst.core.arrays import Floats, Ints
from smallfirst.recording.replay import Replay
from smallfirst.rules.base import Rule
from smallfirst.rules.router import RouteOnly, Router


@dataclass(frozen=True, eq=False)
class Ranking:
    """Some rows in the order that they are deferred. It turns a number of them into a threshold."""

    scores: Floats
    ties: Floats

    @cached_property
    def order(self) -> Ints:
        return np.lexsort((self.ties, self.scores))

    @cached_property
    def cuts(self) -> Ints:
        """The numbers of rows that a threshold can defer. Missing signals always defer, and equal inputs together."""
        scores = self.scores[self.order]
        ties = self.ties[self.order]
        steps = np.r_[True, (scores[1:] != scores[:-1]) | (ties[1:] != ties[:-1])]
        return np.flatnonzero(steps & (scores > -np.inf))

    def threshold(self, deferred: int) -> Threshold:
        """Halfway between two rows, where the last bits of a live score cannot matter."""
        # Among the copies of one input it rounds up, which is the safe side.
        cut = int(self.cuts[min(int(np.searchsorted(self.cuts, deferred)), len(self.cuts) - 1)])
        above = self.order[cut]
        below = self.order[cut - 1]
        score = float(self.scores[above])
        if cut == self.cuts[0]:
            return Threshold(score - 1e-3 * abs(score))
        if self.scores[below] == score:
            return Threshold(score, float(self.ties[below] + self.ties[above]) / 2)
        middle = float(self.scores[below]) / 2 + score / 2
        return Threshold(middle if middle > self.scores[below] else score)


@dataclass(frozen=True, eq=False)
class Gate:
    """A fitted rule after `model`, for chains that end at `last`."""

    model: int
    last: int
    rule: Rule
    ranking: Ranking  # the learning rows under this rule
    held_out_scores: Callable[[], Floats]

    @cached_property
    def honest(self) -> Ranking:
        """The same rows, each under a copy of the rule that never saw it."""
        return Ranking(self.held_out_scores(), self.ranking.ties)


@dataclass(frozen=True, eq=False)
class Route:
    """A proxy before `model`."""

    model: int
    router: Router
    ranking: Ranking


@dataclass(frozen=True)
class Chain:
    """A model alone, or a model that defers the lowest `deferred` of a gate's rows to the `rest`.

    The lowest `skipped` of a route's rows go to the rest without it.
    """

    model: int
    gate: Gate | None = None
    deferred: int = 0
    rest: "Chain | None" = None
    route: Route | None = None
    skipped: int = 0

    @property
    def only_routes(self) -> bool:
        return self.gate is not None and isinstance(self.gate.rule, RouteOnly)

    @property
    def thresholds(self) -> int:
        return self.rest.thresholds + (2 if self.route and not self.only_routes else 1) if self.rest else 0

    @property
    def models(self) -> tuple[int, ...]:
        return (self.model, *self.rest.models) if self.rest else (self.model,)

    def stages(self, replay: Replay) -> list[Stage]:
        model = replay.models[self.model]
        if not self.gate or not self.rest:
            return [Stage(model.name, model.signature, model.prices)]
        skip = Skip(self.route.router, self.route.ranking.threshold(self.skipped)) if self.route else None
        threshold = self.gate.ranking.threshold(self.deferred)
        stage = Stage(model.name, model.signature, model.prices, self.gate.rule, threshold, skip)
        return [stage, *self.rest.stages(replay)]

"""Candidate cascades: which models, which rules, and how many rows each rule defers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from smallfirst.cascade.stage import Skip, Stage, Threshold
from smallfirst.core.arrays import Floats, Ints, Mask
from smallfirst.recording.replay import Replay
from smallfirst.rules.agreement import SecondOpinion
from smallfirst.rules.proxy_router import RouteOnly, Router
from smallfirst.rules.risk import standard_ranks
from smallfirst.rules.rule import Rule
from smallfirst.rules.signals import Verdict


def spaced(cuts: Ints, most: int) -> list[int]:
    return list(np.unique(cuts[np.linspace(0, len(cuts) - 1, min(most, len(cuts))).astype(np.int64)]).tolist())


@dataclass(frozen=True, eq=False)
class ScoreRanking:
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

    @cached_property
    def standard_ranks(self) -> Floats:
        return standard_ranks(self.scores)

    def kept(self, cuts: list[int]) -> Mask:
        """For each number of deferred rows, the others."""
        return np.argsort(self.order) >= np.array(cuts, dtype=np.int64)[:, None]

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
    """A fitted rule after `model`, and how it ranks some rows. Most gates are never chosen, so scoring waits."""

    model: int
    rule: Rule
    ties: Floats
    scores: Callable[[], Floats]
    held_out_scores: Callable[[], Floats] | None = None
    following: int | None = None  # the only model that may come next, where the rule reads its start

    @cached_property
    def ranking(self) -> ScoreRanking:
        return ScoreRanking(self.scores(), self.ties)

    @cached_property
    def honest(self) -> ScoreRanking:
        """The same rows, each under a copy of the rule that never saw it."""
        return ScoreRanking(self.held_out_scores(), self.ties) if self.held_out_scores else self.ranking

    @property
    def only_routes(self) -> bool:
        return isinstance(self.rule, RouteOnly)

    @property
    def never_answers(self) -> bool:
        return isinstance(self.rule, SecondOpinion)

    def threshold(self, deferred: int) -> Threshold:
        return Threshold(SecondOpinion.THRESHOLD) if self.never_answers else self.ranking.threshold(deferred)

    def ranking_by(self, scores: Floats, ties: Floats) -> "Gate":
        """The same rule, with its thresholds among other rows."""
        return Gate(self.model, self.rule, ties, lambda: scores, None, self.following)


@dataclass(frozen=True, eq=False)
class RouteGate:
    """A proxy before `model`."""

    model: int
    router: Router
    ranking: ScoreRanking


@dataclass(frozen=True)
class Chain:
    """A model alone, or a model that defers the lowest `deferred` of a gate's rows to the `rest`.

    The lowest `skipped` of a route's rows go to the rest without it.
    """

    model: int
    gate: Gate | None = None
    deferred: int = 0
    rest: "Chain | None" = None
    route: RouteGate | None = None
    skipped: int = 0

    @property
    def only_routes(self) -> bool:
        return self.gate is not None and self.gate.only_routes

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
        threshold = self.gate.threshold(self.deferred)
        verifier = model.verifier if Verdict() in self.gate.rule.paid_calls else None
        stage = Stage(model.name, model.signature, model.prices, self.gate.rule, threshold, skip, verifier=verifier)
        return [stage, *self.rest.stages(replay)]

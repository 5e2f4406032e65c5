"""Trying chains on the learning rows.

Chains grow from the front, since a rule may read the answers of the stages before it. Each opening is a set of rows
that are still unanswered, so one sweep tries a gate at every rate, behind many openings and before every last model.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from smallfirst.core.arrays import Floats, Ints, Mask
from smallfirst.fitting.candidate_chains import Chain, Gate, RouteGate, spaced
from smallfirst.fitting.chain_trials import COST, TrialBlock, Trials
from smallfirst.fitting.rule_fitting import Gates, Models, cheapest_first
from smallfirst.recording.replay import Replay
from smallfirst.students.student_engine import STUDENT

MAX_GATES = 3
RATES = (100, 40, 25)  # tried for the gate before the last model, by its place in the chain
OPENING_RATES = (6, 3)  # and for a gate before another
SKIP_RATES = 12  # beside a rule's rates
MAX_OPENINGS = 48
SHORTLIST = 6  # models that are tried in chains of several gates
PRICES = np.geomspace(0.3, 30, 9)  # of the whole quality, in costs of the last model


def can_end_chain(replay: Replay, model: int) -> bool:
    """A student needs a model behind it for unfamiliar inputs. So does any model whose answer may break a schema."""
    if (replay.constraints or replay.needs_last) and model != len(replay.models) - 1:
        return False
    signature = replay.models[model].signature
    return not signature or signature.engine != STUDENT


@dataclass(frozen=True)
class Openings:
    """Beginnings of chains that have the same models. Their stages are `Chain`s without a rest."""

    stages: list[tuple[Chain, ...]]
    unanswered: Mask  # shaped [openings, rows]
    totals: Floats  # shaped [openings, terms]
    readable: Models = ()  # the models that no proxy skips


class Search:
    def __init__(self, gates: Gates, route: RouteGate | None) -> None:
        self.gates = gates
        self.route = route
        self.replay = replay = gates.typical
        self.order = cheapest_first(replay)
        self.lasts = [model for model in self.order if can_end_chain(replay, model)]
        # For each model, what each row adds to the terms if that model ends the chain.
        self.endings = np.stack(
            [np.vstack([gates.losses(model).stacked, cost]) for model, cost in enumerate(replay.cost)]
        )
        self.start = Openings([()], np.ones((1, len(replay)), dtype=bool), np.zeros((1, COST + 1)))

    def trials(self) -> Trials:
        early = [model for model in self.order[:-1] if model != self.gates.last]
        singles = [TrialBlock([()], None, [0], [model], self.endings[model].sum(axis=1)[None]) for model in self.lasts]
        blocks = []
        grown = {}
        for model in early:
            finished, grown[model] = self._add(model, self.start, place=0)
            blocks += finished
        shortlist = self._shortlist(early, Trials(blocks, self.replay))
        for model in shortlist:
            for openings in grown[model]:
                blocks += self._longer(openings, shortlist[shortlist.index(model) + 1 :], place=1)
        return Trials([*singles, *blocks], self.replay)

    def _longer(self, openings: Openings, later: list[int], place: int) -> Iterator[TrialBlock]:
        for index, model in enumerate(later):
            finished, grown = self._add(model, openings, place)
            yield from finished
            for longer in grown:
                yield from self._longer(longer, later[index + 1 :], place + 1)

    def _shortlist(self, early: list[int], pairs: Trials) -> list[int]:
        """The models that come nearest to leading the best pair, at some price of quality."""
        if len(early) <= SHORTLIST or not pairs.blocks:
            return early[:SHORTLIST]
        outlay = pairs.cost / self.replay.cost[-1].mean() + PRICES[:, None] * pairs.expected_loss
        led = [outlay[:, pairs.first_model == model].min(axis=1, initial=np.inf) for model in early]
        ranks = np.argsort(np.argsort(led, axis=0), axis=0)
        # A weak model leads no good pair, but the cheapest of all is a second opinion for next to nothing.
        merit = np.r_[-1, (ranks.min(axis=1) + ranks.mean(axis=1) / len(early))[1:]]
        return [early[index] for index in np.sort(np.argsort(merit)[:SHORTLIST])]

    def _add(self, model: int, openings: Openings, place: int) -> tuple[list[TrialBlock], list[Openings]]:
        """The chains that end after this model's gate, and the openings that may go on to another gate."""
        finished = []
        grown = []
        may_grow = place + 1 < MAX_GATES and len(self.order) > 2
        for gate, ways, asked in self._ways_in(model, openings):
            losses = self.gates.losses_behind(gate, openings.readable).stacked
            started = np.zeros(len(self.replay)) if gate.following is None else self.replay.start_cost(gate.following)
            kept = np.vstack([losses, started])
            finished.append(self._finish(gate, ways, asked, kept, place))
            # What a later rule would compare with is the model's own answer, and not a majority's.
            if may_grow and gate.following is None and not (gate.rule.votes and self.gates.reads_opinions):
                grown.append(self._grow(gate, ways, asked, kept, place))
        if may_grow and self.gates.reads_opinions:
            grown.append(self._as_second_opinion(model, openings))
        return finished, _merged(grown)

    def _ways_in(self, model: int, openings: Openings) -> Iterator[tuple[Gate, Openings, Mask]]:
        """Each gate, with the openings once its model has run, and the rows that it ran on."""
        gates = self.gates.after(model, openings.readable)
        for gate in gates:
            yield gate, *self._run(Chain(model, gate), openings, [0])
        if self.route and self.route.model == model:
            cuts = self.route.ranking.cuts[self.route.ranking.cuts > 0]
            route_only = self.gates.route_only(model)
            for gate in [*(gate for gate in gates if not gate.only_routes), *filter(None, [route_only])]:
                rates = spaced(cuts, RATES[0]) if gate.only_routes else spaced(cuts, SKIP_RATES + 2)[1:-1]
                if rates:
                    yield gate, *self._run(Chain(model, gate, route=self.route), openings, rates)

    def _run(self, stage: Chain, openings: Openings, skips: list[int]) -> tuple[Openings, Mask]:
        replay = self.replay
        unanswered = np.repeat(openings.unanswered, len(skips), axis=0)
        totals = np.repeat(openings.totals, len(skips), axis=0)
        asked = unanswered
        if stage.route:
            asked = unanswered & np.tile(stage.route.ranking.kept(skips), (len(openings.stages), 1))
            totals[:, COST] += unanswered @ stage.route.router.costs(replay.proxy_seconds, replay.unit)
        totals[:, COST] += asked @ self.gates.cost_with_signals(stage)
        stages = [(*before, replace(stage, skipped=skip)) for before in openings.stages for skip in skips]
        readable = openings.readable if stage.route else (*openings.readable, stage.model)
        return Openings(stages, unanswered, totals, readable), asked

    def _finish(self, gate: Gate, openings: Openings, asked: Mask, kept: Floats, place: int) -> TrialBlock:
        ranking = gate.honest
        cuts = _cuts(gate, RATES[place])
        later = self.order[self.order.index(gate.model) + 1 :] if gate.following is None else [gate.following]
        lasts = [model for model in later if model in self.lasts] or [self.gates.last]
        endings = self.endings[lasts]
        changes = (kept - endings).reshape(-1, len(self.replay)).T[ranking.order]
        ranked = asked[:, ranking.order].astype(np.float64)
        bands = [ranked[:, low:high] @ changes[low:high] for low, high in zip(cuts, [*cuts[1:], None], strict=True)]
        by_keeping = np.cumsum(bands[::-1], axis=0)[::-1]
        all_deferred = openings.unanswered @ endings.reshape(-1, len(self.replay)).T
        totals = (all_deferred + by_keeping).reshape(len(cuts), len(asked), len(lasts), -1) + openings.totals[:, None]
        return TrialBlock(openings.stages, gate, cuts, lasts, totals.reshape(-1, COST + 1))

    def _grow(self, gate: Gate, openings: Openings, asked: Mask, kept: Floats, place: int) -> Openings:
        # The ends are left out: they are nearly the chain without this model, or without the rest.
        cuts = _cuts(gate, 1) if gate.only_routes else _cuts(gate, OPENING_RATES[place] + 2)[1:-1]
        answered = (asked[:, None] & gate.honest.kept(cuts)).reshape(-1, len(self.replay))
        return Openings(
            [(*before, replace(stage, deferred=cut)) for *before, stage in openings.stages for cut in cuts],
            np.repeat(openings.unanswered, len(cuts), axis=0) & ~answered,
            np.repeat(openings.totals, len(cuts), axis=0) + answered @ kept.T,
            openings.readable,
        )

    def _as_second_opinion(self, model: int, openings: Openings) -> Openings:
        return self._run(Chain(model, self.gates.second_opinion(model), len(self.replay)), openings, [0])[0]


def _cuts(gate: Gate, most: int) -> list[int]:
    """A gate defers something, or else the chain would end at its model. A pure router leaves that to its proxy."""
    cuts: Ints = gate.honest.cuts
    return spaced(cuts[:1] if gate.only_routes or cuts[-1] == 0 else cuts[cuts > 0], most)


def _merged(grown: list[Openings]) -> list[Openings]:
    """Openings whose next gate reads the same models share one sweep."""
    merged = []
    for readable in dict.fromkeys(openings.readable for openings in grown if openings.stages):
        alike = [openings for openings in grown if openings.readable == readable]
        stages = [opening for openings in alike for opening in openings.stages]
        chosen = spaced(np.arange(len(stages)), MAX_OPENINGS)
        unanswered = np.vstack([openings.unanswered for openings in alike])[chosen]
        totals = np.vstack([openings.totals for openings in alike])[chosen]
        merged.append(Openings([stages[index] for index in chosen], unanswered, totals, readable))
    return merged

"""Fitting the rule for each pair of models on the learning rows."""

from dataclasses import replace
from functools import cache
from itertools import combinations

import numpy as np

from smallfirst.cascade.replayed import learning_rows
from smallfirst.fitting.chain import Gate, Ranking, Route
from smallfirst.recording.replay import Replay
from smallfirst.rules.auto import Auto
from smallfirst.rules.base import Rule, scores
from smallfirst.rules.fixed import ChowSum
from smallfirst.rules.learning import can_learn, fitted, out_of_fold
from smallfirst.rules.router import Router


def cheapest_first(replay: Replay) -> list[int]:
    """Two models keep the order that the user gave."""
    return [0, 1] if len(replay.models) == 2 else np.argsort(replay.cost.mean(axis=1), kind="stable").tolist()


def unlearned(rule: Rule) -> Rule:
    """What stands in for a rule that has too few rows to learn from."""
    return ChowSum() if rule.learns else rule


def fit_route(router: Router, replay: Replay) -> Route | None:
    """The proxy stands before the model that it imitates, or else before the cheapest."""
    names = [model.name for model in replay.models]
    ranking = Ranking(replay.proxy_score, replay.ties)
    model = names.index(router.model) if router.model in names else cheapest_first(replay)[0]
    return Route(model, router, ranking) if len(ranking.cuts) else None


def fit_gates(rule: Rule, replay: Replay, seed: int, per_cost: bool) -> list[Gate]:
    """Every row teaches. The gates rank those that were drawn at random, if there are any."""
    pairs = list(combinations(cheapest_first(replay), 2))
    gates = [_fit_gate(rule, replay, pair, seed, per_cost) for pair in pairs]
    if isinstance(rule, Auto):
        gates = [
            gate or _fit_gate(unlearned(rule), replay, pair, seed, per_cost)
            for gate, pair in zip(gates, pairs, strict=True)
        ]
        # Whether the next model's embedding repays its cost is for the search to find.
        gates += [_fit_gate(Auto(reads_next=True), replay, pair, seed, per_cost) for pair in pairs]
    return [gate for gate in gates if gate]


def _fit_gate(rule: Rule, replay: Replay, pair: tuple[int, int], seed: int, per_cost: bool) -> Gate | None:
    model, last = pair
    # Folds go by draw, as the cut does: a frequent input will have been learned when it comes again.
    rows = replace(learning_rows(rule, replay, model, last, seed, per_cost), groups=replay.clusters)
    if isinstance(rule, Auto):
        rows = replace(rows, small=replay.credit[model], large=replay.credit[last])
    if not can_learn(rule, rows):
        return None
    [final] = fitted(rule, rows, [(np.ones(len(rows), dtype=bool), seed)])
    typical = replay.random if replay.random.any() else ~replay.random
    ranking = Ranking(scores(final, rows.outputs)[typical], replay.ties[typical])
    if not len(ranking.cuts):
        return None
    return Gate(model, last, final, ranking, cache(lambda: out_of_fold(rule, rows)[0][typical]))

"""Fitting the rule for each pair of models on the learning rows."""

from itertools import combinations

import numpy as np

from smallfirst.cascade.replayed import learning_rows
from smallfirst.fitting.chain import Gate, Ladder, Route
from smallfirst.recording.replay import Replay
from smallfirst.rules.auto import Auto
from smallfirst.rules.base import Rule, scores
from smallfirst.rules.learning import can_learn, fitted, out_of_fold
from smallfirst.rules.router import Router


def cheapest_first(replay: Replay) -> list[int]:
    """Two models keep the order that the user gave."""
    return [0, 1] if len(replay.models) == 2 else np.argsort(replay.cost.mean(axis=1), kind="stable").tolist()


def fit_route(router: Router, replay: Replay) -> Route | None:
    """The proxy stands before the model that it imitates, or else before the cheapest."""
    names, ladder = [model.name for model in replay.models], Ladder(replay.proxy_score, replay.ties)
    model = names.index(router.model) if router.model in names else cheapest_first(replay)[0]
    return Route(model, router, ladder) if len(ladder.cuts) else None


def fit_gates(rule: Rule, replay: Replay, seed: int, per_cost: bool) -> list[Gate]:
    gates = []
    # Whether the next model's embedding repays its cost is for the search to find.
    for variant in [rule, Auto(reads_next=True)] if isinstance(rule, Auto) else [rule]:
        for model, last in combinations(cheapest_first(replay), 2):
            rows = learning_rows(variant, replay, model, last, seed, per_cost)
            if not can_learn(variant, rows):
                continue
            [final] = fitted(variant, rows, [(np.ones(len(rows), dtype=bool), seed)])
            ladder = Ladder(scores(final, rows.outputs), replay.ties)
            if len(ladder.cuts):
                honest = Ladder(out_of_fold(variant, rows)[0], replay.ties) if variant.learns else ladder
                gates.append(Gate(model, last, final, ladder, honest))
    return gates

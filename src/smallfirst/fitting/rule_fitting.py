"""Fitting the rule that follows each model on the learning rows, and a smooth estimate of what it loses.

Testing ends at the first candidate that fails, so one that was lucky on the learning rows can cost all behind it. The
estimate has little such luck. It only orders the candidates, so a poor one cannot break the promise.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from smallfirst.cascade.replay_runner import kept_quality, learning_rows, seen_by, signal_costs
from smallfirst.core.arrays import Floats
from smallfirst.fitting.candidate_chains import Chain, Gate, RouteGate, ScoreRanking
from smallfirst.fitting.promise_margins import baseline
from smallfirst.recording.replay import Replay
from smallfirst.rules import risk
from smallfirst.rules.agreement import Agreement, SecondOpinion
from smallfirst.rules.answer_similarity import Likeness
from smallfirst.rules.auto import Auto
from smallfirst.rules.chow_rules import ChowSum
from smallfirst.rules.consistency import Consistency
from smallfirst.rules.paid_rules import paid_forms
from smallfirst.rules.proxy_router import RouteOnly, Router
from smallfirst.rules.rule import Rule, scores
from smallfirst.rules.rule_registry import lacking
from smallfirst.rules.rule_training import can_learn, fitted, out_of_fold

ROWS_FOR_HALF = 1000  # with this many, the rows' own results count as much as the smooth estimate
Models = tuple[int, ...]


@dataclass(frozen=True)
class Losses:
    """Each row's loss against the baseline."""

    observed: Floats
    expected: Floats
    square: Floats  # expected

    @classmethod
    def of(cls, observed: Floats, risk: Floats | None = None) -> "Losses":
        """The models differ in proportion to the risk, and a steady share of those differences is lost."""
        size = np.abs(observed)
        if not size.any():
            return cls(observed, observed, observed)
        typical = size[size > 0].mean()
        lost_share = (observed.sum() + typical) / (size.sum() + 2 * typical)
        relative = size / size.mean() if risk is None else risk / risk.mean()
        smooth = lost_share * size.mean() * relative
        if risk is not None:
            smooth = smooth + _clear_trend(risk, observed - smooth)
        trust = len(observed) / (len(observed) + ROWS_FOR_HALF)
        square = np.mean(observed**2) * relative
        return cls(observed, trust * observed + (1 - trust) * smooth, trust * observed**2 + (1 - trust) * square)

    @property
    def stacked(self) -> Floats:
        return np.stack([self.observed, self.expected, self.square])


def _clear_trend(risk: Floats, residual: Floats) -> Floats:
    """The residual's line on the risk, shrunk to nothing unless it is two standard errors from flat."""
    centred = risk - risk.mean()
    products = centred * residual
    if products.sum() ** 2 <= 4 * (products @ products):
        return np.zeros(len(risk))
    shrinkage = 1 - 4 * (products @ products) / products.sum() ** 2
    return np.asarray(shrinkage * products.sum() / (centred @ centred) * centred)


def cheapest_first(replay: Replay) -> list[int]:
    """Two models keep the order that the user gave."""
    return [0, 1] if len(replay.models) == 2 else np.argsort(replay.cost.mean(axis=1), kind="stable").tolist()


def unlearned(rule: Rule) -> Rule:
    """What stands in for a rule that has too few rows to learn from."""
    return ChowSum() if rule.learns else rule


def fit_route(router: Router, replay: Replay) -> RouteGate | None:
    """The proxy stands before the model that it imitates, or else before the cheapest."""
    names = [model.name for model in replay.models]
    ranking = ScoreRanking(replay.proxy_score, replay.ties)
    model = names.index(router.model) if router.model in names else cheapest_first(replay)[0]
    return RouteGate(model, router, ranking) if len(ranking.cuts) else None


class Gates:
    """Makes each gate once, when the search asks for it. `before` are the earlier stages whose answers it may read.

    Every learning row teaches. The gates rank the typical ones, since rows that were picked for a reason would mislead.
    """

    def __init__(self, rule: Rule, learning: Replay, seed: int, per_cost: bool) -> None:
        self.rule = rule
        self.learning = learning
        self.seed = seed
        self.per_cost = per_cost
        self._is_typical = learning.random if learning.random.any() else ~learning.random
        self.typical = learning.take(self._is_typical)
        self.last = len(learning.models) - 1
        self._alone = cache(self._fit_alone)
        self._paid = cache(self._fit_paid)
        self._signal_costs = cache(lambda rule, model: signal_costs(rule, self.typical, model))
        self._kept = cache(lambda rule, model: kept_quality(rule, self.typical, model))
        self._own_columns = cache(self._find_own_columns)
        self._opinion_columns = cache(self._find_opinion_columns)
        self._confidence_curve = cache(lambda model: risk.confidence_curve(self.typical.outputs[model]))

    @property
    def reads_opinions(self) -> bool:
        return isinstance(self.rule, Auto) or self.rule.reads_earlier

    def after(self, model: int, before: Models = ()) -> list[Gate]:
        if isinstance(self.rule, Agreement):
            gates = [self._fit(Agreement(self._likeness), model, self.last, before)] if before else []
        elif self.rule.reads_next_model:
            gates = self._for_each_next(self.rule, model, before)
        elif self.rule.reads_earlier and before:
            gates = [self._fit(self.rule, model, self.last, before)]
        elif isinstance(self.rule, Auto) and before:
            gates = [self._with_opinions(model, before)]
        else:
            paid = self._for_each_next(Auto(reads_next=True), model, before) if isinstance(self.rule, Auto) else []
            gates = [self._alone(model), *paid]
        return [gate for gate in (*gates, *self._paid(model)) if gate]

    def route_only(self, model: int) -> Gate | None:
        return self._fit(RouteOnly(), model, self.last)

    def second_opinion(self, model: int) -> Gate:
        rule = SecondOpinion(logprobs=isinstance(self.rule, Auto) and self._confidence_curve(model) is not None)
        return Gate(model, rule, self.typical.ties, lambda: np.zeros(len(self.typical)))

    def cost_with_signals(self, stage: Chain) -> Floats:
        """For each row that the stage's model runs on, with the samples or the verdict that its rule reads."""
        assert stage.gate
        return np.asarray(self.typical.cost[stage.model] + self._signal_costs(stage.gate.rule, stage.model))

    def losses(self, model: int) -> Losses:
        """For a model that ends a chain."""
        return Losses.of(baseline(self.typical) - self.typical.credit[model])

    def losses_behind(self, gate: Gate, before: Models) -> Losses:
        """For the answers that a gate keeps. Earlier stages' doubts count, since they chose the rows that reach it."""
        quality, value = self._kept(gate.rule, gate.model)
        observed = baseline(self.typical) - self.typical.credit_for(quality, value)
        columns = self._columns(gate.model, before)
        if gate is not self._alone(gate.model) and not (isinstance(gate.rule, Auto) and gate.rule.opinions):
            columns.append(risk.Column(gate.honest.standard_ranks, -0.4, 4))
        columns += [risk.Column(self._score_rank(model), 0, 16) for model in before]
        weights = risk.fit_risk(columns, quality, observed)
        return Losses.of(observed, risk.risk(columns, weights))

    def _fit(self, rule: Rule, model: int, following: int, before: Models = ()) -> Gate | None:
        replay = self.learning
        if lacking(rule, seen_by(rule, replay, model, following, before)):
            return None
        rows = learning_rows(rule, replay, model, following, self.seed, self.per_cost, before)
        # Folds go by draw, as the cut does: a frequent input will have been learned when it comes again.
        rows = replace(rows, groups=replay.clusters)
        if isinstance(rule, Auto):
            rows = replace(rows, small=replay.credit[model], large=replay.credit[following])
        if not can_learn(rule, rows):
            return None
        [final] = fitted(rule, rows, [(np.ones(len(rows), dtype=bool), self.seed)])
        held_out = (lambda: out_of_fold(rule, rows)[0][self._is_typical]) if rule.learns else None
        only_before = following if rule.reads_next_model else None
        gate = Gate(
            model, final, self.typical.ties, self._scorer(final, model, following, before), held_out, only_before
        )
        return gate if len(gate.ranking.cuts) else None

    def _scorer(self, rule: Rule, model: int, following: int, before: Models) -> Callable[[], Floats]:
        return lambda: scores(rule, seen_by(rule, self.typical, model, following, before))

    def _fit_alone(self, model: int) -> Gate | None:
        if self.rule.reads_next_model or isinstance(self.rule, Consistency):
            return None
        gate = self._fit(self.rule, model, self.last)
        return gate or (self._fit(unlearned(self.rule), model, self.last) if isinstance(self.rule, Auto) else None)

    def _fit_paid(self, model: int) -> list[Gate | None]:
        """Whether a signal repays its cost is for the search to find. One without a known cost is not tried."""
        forms = paid_forms(self.rule, self.learning, model)
        return [
            self._fit(form, model, self.last) for form in forms if not np.isnan(self._signal_costs(form, model)).any()
        ]

    def _for_each_next(self, rule: Rule, model: int, before: Models) -> list[Gate | None]:
        order = cheapest_first(self.learning)
        embedded = [later for later in order[order.index(model) + 1 :] if later in self._with_embeddings]
        return [self._fit(rule, model, later, before) for later in embedded]

    @cached_property
    def _with_embeddings(self) -> set[int]:
        return {model for model, outputs in enumerate(self.learning.outputs) if outputs.has("first_embedding").any()}

    def _with_opinions(self, model: int, before: Models) -> Gate | None:
        """`auto` alone is fitted once for each model, and each set of earlier stages adds a few weights to it."""
        alone = self._alone(model)
        if not alone or not isinstance(alone.rule, Auto):
            return alone
        columns = self._columns(model, before)
        gain = baseline(self.typical) - self.typical.credit[model]
        weights = risk.fit_risk(columns, self.typical.quality[model], gain)
        rule = alone.rule.with_opinions(
            self._likeness,
            {self.typical.models[earlier].name: self._confidence_curve(earlier) for earlier in before},
            self._confidence_curve(model),
            alone.ranking.scores,
            weights,
        )
        held_out = np.where(alone.honest.scores == -np.inf, -np.inf, -risk.log_odds(columns, weights))
        return Gate(model, rule, self.typical.ties, self._scorer(rule, model, self.last, before), lambda: held_out)

    @cached_property
    def _likeness(self) -> Likeness:
        return Likeness.for_recording(self.learning.manifest.scoring, self.learning.outputs[-1])

    def _columns(self, model: int, before: Models) -> list[risk.Column]:
        opinions = [column for earlier in before for column in self._opinion_columns(model, earlier)]
        return [*self._own_columns(model), *opinions]

    def _score_rank(self, model: int) -> Floats:
        alone = self._alone(model)
        return alone.honest.standard_ranks if alone else np.zeros(len(self.typical))

    def _confidence(self, model: int) -> Floats | None:
        return risk.confidence(self.typical.outputs[model], self._confidence_curve(model))

    def _find_own_columns(self, model: int) -> list[risk.Column]:
        return risk.own_columns(
            self._score_rank(model), risk.blank(self.typical.outputs[model]), self._confidence(model)
        )

    def _find_opinion_columns(self, model: int, earlier: int) -> list[risk.Column]:
        agreement = self._likeness.between(self.typical.outputs[model], self.typical.outputs[earlier])
        return risk.opinion_columns(agreement, self._confidence(earlier))

"""The steps from rows to a chain: cut, fit the gates, search, line up, test."""

from dataclasses import dataclass
from functools import cached_property

from smallfirst.cascade.fit_summary import Safeguard
from smallfirst.cascade.replay_runner import ReplayRunner
from smallfirst.cascade.target import Target
from smallfirst.core.arrays import Mask
from smallfirst.fitting import split as cutting
from smallfirst.fitting.budget_targets import best_within
from smallfirst.fitting.candidate_chains import Chain
from smallfirst.fitting.candidate_order import THRESHOLDS, every_threshold, learned_thresholds, line_up
from smallfirst.fitting.certification import passing_chains
from smallfirst.fitting.chain_search import Search, can_end_chain
from smallfirst.fitting.chain_trials import Trials
from smallfirst.fitting.label_targets import LabelTargetSearch
from smallfirst.fitting.promise_margins import Margins
from smallfirst.fitting.rare_labels_and_bursts import Safeguards
from smallfirst.fitting.rule_fitting import Gates, fit_route, unlearned
from smallfirst.recording.replay import Replay
from smallfirst.rules.proxy_router import Router
from smallfirst.rules.rule import Rule


@dataclass(frozen=True)
class Candidates:
    """What some rows teach. It holds for any promise, and each part is worked out when it is first needed."""

    learning: Replay
    rule: Rule
    router: Router | None
    seed: int
    per_cost: bool = True

    @cached_property
    def gates(self) -> Gates:
        return Gates(self.rule, self.learning, self.seed, self.per_cost)

    @property
    def typical(self) -> Replay:
        return self.gates.typical

    @cached_property
    def trials(self) -> Trials:
        return Search(self.gates, fit_route(self.router, self.typical) if self.router else None).trials()


@dataclass(frozen=True)
class PreparedSplit:
    """One cut of the rows, with what its learning side teaches and its test side ready to replay."""

    cut: cutting.Split
    candidates: Candidates
    source: ReplayRunner


class FitProcedure:
    """Fits one set of rows to any target. Targets that call for the same cut share its work.

    Where the first model is a student, `taught` is the cut that it was trained under.
    """

    def __init__(
        self,
        rows: Replay,
        may_learn: Mask,
        rule: Rule,
        router: Router | None,
        seed: int,
        taught: cutting.Split | None = None,
    ) -> None:
        self.taught = taught
        self.rows = rows
        self.may_learn = may_learn
        self.rule = rule
        self.router = router
        self.seed = seed
        self.large = Chain(len(rows.models) - 1)
        self.held_back_by: dict[Target, Safeguard] = {}
        self._lines: dict[Target, list[Chain]] = {}
        self._prepared: dict[tuple[float, bool, bool], PreparedSplit] = {}

    def prepare(self, target: Target) -> PreparedSplit:
        untestable = self.router and cutting.why_proxy_is_untestable(self.router, self.rows, target)
        router = None if untestable else self.router
        share = 0 if self.taught else cutting.learning_share(self.rows, self.rule, target, routed=router is not None)
        per_cost = target.kind != "defer"
        key = (share, router is not None, per_cost)
        if key not in self._prepared:
            if self.taught:
                cut = self.taught
            elif router:
                cut = cutting.cut_around(router, self.rows, self.may_learn, share, self.seed)
            else:
                cut = cutting.cut(self.rows, self.may_learn, share, self.seed)
            self._prepared[key] = PreparedSplit(cut, self._candidates(cut, router, per_cost), ReplayRunner(cut.tested))
        return self._prepared[key]

    def _candidates(self, cut: cutting.Split, router: Router | None, per_cost: bool) -> Candidates:
        if cut.learning:
            return Candidates(cut.learning, self.rule, router, self.seed, per_cost)
        # Here no quality may reach the rule, so it is one that learns nothing.
        return Candidates(cut.tested, unlearned(self.rule), router, self.seed, per_cost)

    def best_chain(self, target: Target) -> Chain:
        prepared = self.prepare(target)
        if not target.confidence:
            return best_within(prepared.candidates.trials, prepared.source, target)
        passing = passing_chains(self.line(target), prepared.source, target, self.seed, prepared.cut.untested)
        for chain in reversed(passing):
            if not (objection := self._safeguards.objection(chain, target)):
                return chain
            self.held_back_by[target] = objection
        return self.large

    @cached_property
    def _safeguards(self) -> Safeguards:
        return Safeguards(self.rows, self.seed)

    def line(self, target: Target) -> list[Chain]:
        if target not in self._lines:
            self._lines[target] = self._line(target)
        return self._lines[target]

    def _line(self, target: Target) -> list[Chain]:
        prepared = self.prepare(target)
        candidates = prepared.candidates
        learning = prepared.cut.learning
        if target.floors:
            return LabelTargetSearch(candidates.gates, target, len(prepared.cut.tested)).chains() if learning else []
        gates = candidates.gates.after(0) if len(self.rows.models) == 2 and not candidates.router else None
        one_rule = gates is not None and len(gates) <= 1
        if learning and not (one_rule and cutting.can_start_at_safest(self.rows, target)):
            return line_up(candidates.trials, Margins(candidates.typical, target), len(prepared.cut.tested))
        alone = [Chain(0)] if one_rule and can_end_chain(self.rows, 0) else []
        if not gates:
            return alone
        if learning and learning.random.sum() >= THRESHOLDS:
            return [*learned_thresholds(gates[0]), *alone]
        return [*every_threshold(gates[0], prepared.source), *alone]

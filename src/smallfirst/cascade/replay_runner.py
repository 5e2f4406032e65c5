"""A cascade over recorded outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from smallfirst.cascade.decision import Bypass, DecisionProcess, Decisions
from smallfirst.cascade.decision_steps import Done, FetchStep, GenerateStep, RouteStep, ScoreStep, Step
from smallfirst.cascade.prompt_cache import after_the_last_model, lost_tokens, prompt_cache_discount
from smallfirst.cascade.stage import Stage
from smallfirst.core.arrays import Floats
from smallfirst.core.output_table import Outputs
from smallfirst.core.request import Request
from smallfirst.metrics.rescoring import scored
from smallfirst.recording.replay import Replay
from smallfirst.rules.rule import LearningRows, Rule, scores, voted
from smallfirst.rules.signals import StartOfNext, signal_named


@dataclass(frozen=True)
class RecordedEvidence:
    replay: Replay
    following: int
    before: Sequence[int]

    def requests(self) -> Sequence[Request]:
        return self.replay.requests

    def earlier(self) -> Mapping[str, Outputs]:
        return {self.replay.models[model].name: self.replay.outputs[model] for model in self.before}

    def next_start(self) -> Outputs:
        return self.replay.outputs[self.following]


def seen_by(rule: Rule, replay: Replay, model: int, following: int, before: Sequence[int] = ()) -> Outputs:
    """A model's outputs with the rule's signals. `before` are the models that run earlier in the chain."""
    return rule.with_signals(replay.outputs[model], RecordedEvidence(replay, following, before))


def learning_rows(
    rule: Rule,
    replay: Replay,
    model: int,
    following: int,
    seed: int,
    per_cost: bool = False,
    before: Sequence[int] = (),
) -> LearningRows:
    outputs = seen_by(rule, replay, model, following, before)
    for name in rule.may_read(outputs):
        outputs = signal_named(name).added(outputs, RecordedEvidence(replay, following, before))
    cost = replay.cost[following] if per_cost else None
    return LearningRows(outputs, replay.quality[model], replay.quality[following], replay.groups, seed, cost)


def signal_costs(rule: Rule, replay: Replay, model: int) -> Floats:
    """What the rule's samples or verdict cost on each row that the model answers."""
    calls = [call for call in rule.paid_calls if not isinstance(call, StartOfNext)]
    costs = (call.recorded_costs(replay.outputs[model], replay.cost[model], replay.unit) for call in calls)
    return sum(costs, np.zeros(len(replay)))


def kept_quality(rule: Rule, replay: Replay, model: int) -> tuple[Floats, Floats]:
    """Each row's quality and value if the stage keeps it: of the model's own answer, or of the majority's."""
    replaced = voted(rule, replay.outputs[model])
    quality = replay.quality[model].copy()
    value = replay.value[model].copy()
    if replaced:
        rows = list(replaced)
        answers = [replaced.get(row, "") for row in range(len(replay))]
        quality[rows], value[rows] = (values[rows] for values in scored(replay, replay.whole_examples, answers))
    return quality, value


@dataclass(frozen=True)
class Outcome:
    decisions: Decisions
    quality: Floats
    value: Floats


class ReplayRunner:
    """Performs steps on a replay to which the policy has been applied.

    It remembers each rule's scores, so that trying another threshold is cheap.
    """

    def __init__(self, replay: Replay) -> None:
        self.replay = replay
        self.ties = replay.ties
        self._discount = prompt_cache_discount(replay)
        self._index = {model.name: index for index, model in enumerate(replay.models)}
        self._voted: dict[Rule, tuple[Floats, Floats]] = {}
        self._scores: dict[tuple[Rule, int, int | None, tuple[int, ...]], Floats] = {}

    def outcome(self, stages: Sequence[Stage], bypass: Bypass | None = None) -> Outcome:
        decisions = DecisionProcess(stages, self.ties, bypass).by(self._perform)
        if self._discount:
            decisions = self._with_prompt_cache(stages, decisions, bypass)
        answered_by = np.array([self._index[model] for model in decisions.models])[decisions.stage]
        where = answered_by, np.arange(len(self.ties))
        quality = self.replay.quality[where]
        value = self.replay.value[where]
        for index, stage in enumerate(stages):
            if stage.rule and stage.rule.votes:
                if stage.rule not in self._voted:
                    self._voted[stage.rule] = kept_quality(stage.rule, self.replay, self._index[stage.model])
                kept = decisions.stage == index
                quality[kept], value[kept] = (values[kept] for values in self._voted[stage.rule])
        return Outcome(decisions, quality, value)

    def _with_prompt_cache(self, stages: Sequence[Stage], decisions: Decisions, bypass: Bypass | None) -> Decisions:
        last = self.replay.models[-1].name
        if last not in decisions.models:
            return decisions
        if self.replay.keeps_conversations:
            staying = after_the_last_model(self.replay, decisions.stage == decisions.models.index(last))
            direct, unfit = Bypass(staying | bypass.rows if bypass else staying, last), decisions.bypassed
            decisions = DecisionProcess(stages, self.ties, direct).by(self._perform)
            decisions.bypassed = unfit
        place = decisions.models.index(last)
        decisions.costs[place] += self._discount * lost_tokens(self.replay, decisions.stage == place)
        return decisions

    def scores(self, rule: Rule, model: int, following: int, before: Sequence[int] = ()) -> Floats:
        """Every row's."""
        key = rule, model, following if rule.reads_next_model else None, tuple(before) if rule.reads_earlier else ()
        if key not in self._scores:
            self._scores[key] = scores(rule, seen_by(rule, self.replay, model, following, before))
        return self._scores[key]

    def _perform(self, step: Step) -> Done:
        replay = self.replay
        model = self._index[step.stage.model]
        match step:
            case RouteStep(stage, rows):
                assert stage.skip
                return Done(stage.skip.router.costs(replay.proxy_seconds[rows], replay.unit), replay.proxy_score[rows])
            case GenerateStep(_, rows):
                return Done(replay.cost[model][rows])
            case FetchStep(StartOfNext(), _, following, rows):
                return Done(replay.start_cost(self._index[following.model])[rows])
            case FetchStep(call, _, _, rows):
                assert not isinstance(call, StartOfNext)
                return Done(call.recorded_costs(replay.outputs[model], replay.cost[model], replay.unit)[rows])
            case ScoreStep(stage, following, earlier, rows):
                assert stage.rule
                before = [self._index[name] for name in earlier]
                return Done(
                    np.zeros(len(rows)), self.scores(stage.rule, model, self._index[following.model], before)[rows]
                )

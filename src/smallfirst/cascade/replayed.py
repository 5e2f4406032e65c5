"""A cascade over recorded outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from smallfirst.cascade.decision import Bypass, Deciding, Decisions
from smallfirst.cascade.stage import Stage
from smallfirst.cascade.steps import Done, Fetch, Generate, Route, Score, Step
from smallfirst.core.arrays import Floats
from smallfirst.core.outputs import Outputs
from smallfirst.core.request import Request
from smallfirst.recording.replay import Replay
from smallfirst.rules.base import LearningRows, Rule, scores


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
    cost = replay.cost[following] if per_cost else None
    return LearningRows(outputs, replay.quality[model], replay.quality[following], replay.groups, seed, cost)


@dataclass(frozen=True)
class Outcome:
    decisions: Decisions
    quality: Floats
    value: Floats


class Replayed:
    """Performs steps on a replay to which the policy has been applied.

    It remembers each rule's scores, so that trying another threshold is cheap.
    """

    def __init__(self, replay: Replay) -> None:
        self.replay = replay
        self.ties = replay.ties
        self._index = {model.name: index for index, model in enumerate(replay.models)}
        self._scores: dict[tuple[Rule, int, int | None, tuple[int, ...]], Floats] = {}

    def outcome(self, stages: Sequence[Stage], bypass: Bypass | None = None) -> Outcome:
        decisions = Deciding(stages, self.ties, bypass).by(self._perform)
        answered_by = np.array([self._index[model] for model in decisions.models])[decisions.stage]
        where = answered_by, np.arange(len(self.ties))
        return Outcome(decisions, self.replay.quality[where], self.replay.value[where])

    def scores(self, rule: Rule, model: int, following: int, before: Sequence[int] = ()) -> Floats:
        """Every row's."""
        key = rule, model, following if rule.paid_calls else None, tuple(before) if rule.reads_earlier else ()
        if key not in self._scores:
            self._scores[key] = scores(rule, seen_by(rule, self.replay, model, following, before))
        return self._scores[key]

    def _perform(self, step: Step) -> Done:
        replay = self.replay
        model = self._index[step.stage.model]
        match step:
            case Route(stage, rows):
                assert stage.skip
                return Done(stage.skip.router.costs(replay.proxy_seconds[rows], replay.unit), replay.proxy_score[rows])
            case Generate(_, rows):
                return Done(replay.cost[model][rows])
            case Fetch(_, _, following, rows):
                return Done(replay.start_cost(self._index[following.model])[rows])
            case Score(stage, following, earlier, rows):
                assert stage.rule
                before = [self._index[name] for name in earlier]
                return Done(
                    np.zeros(len(rows)), self.scores(stage.rule, model, self._index[following.model], before)[rows]
                )

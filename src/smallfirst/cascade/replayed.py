"""A cascade over recorded outputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from smallfirst.cascade.decision import Decisions, decide
from smallfirst.cascade.stage import Stage
from smallfirst.core.arrays import Floats, Ints
from smallfirst.core.outputs import Outputs
from smallfirst.recording.replay import Replay
from smallfirst.rules.base import Lesson, Rule, scores


def seen_by(rule: Rule, replay: Replay, model: int, following: int) -> Outputs:
    outputs = replay.outputs[model]
    return outputs.with_next(replay.outputs[following]) if rule.reads_next_model else outputs


def lesson(rule: Rule, replay: Replay, model: int, following: int, seed: int, per_cost: bool = False) -> Lesson:
    outputs, cost = seen_by(rule, replay, model, following), replay.cost[following] if per_cost else None
    return Lesson(outputs, replay.quality[model], replay.quality[following], replay.groups, seed, cost)


@dataclass(frozen=True)
class Outcome:
    decisions: Decisions
    quality: Floats
    value: Floats


class Replayed:
    """A source that remembers each rule's scores, so that trying another threshold is cheap."""

    def __init__(self, replay: Replay) -> None:
        self.replay = replay
        self.ties = replay.ties
        self._index = {model.name: index for index, model in enumerate(replay.models)}
        self._scored: dict[tuple[Rule, int], tuple[Floats, Floats]] = {}

    def route(self, stage: Stage, rows: Ints) -> tuple[Floats, Floats]:
        assert stage.skip
        return self.replay.proxy_score[rows], stage.skip.router.costs(self.replay.proxy_seconds[rows], self.replay.unit)

    def run(self, stage: Stage, rows: Ints) -> Floats:
        return self.replay.cost[self._index[stage.model]][rows]  # type: ignore[no-any-return]

    def score(self, stage: Stage, following: Stage, rows: Ints) -> tuple[Floats, Floats]:
        assert stage.rule
        found, started = self.scored(stage.rule, self._index[stage.model], self._index[following.model])
        return found[rows], started[rows]

    def scored(self, rule: Rule, model: int, following: int) -> tuple[Floats, Floats]:
        if (rule, model) not in self._scored:
            started = self.replay.start_cost(following) if rule.reads_next_model else np.zeros(len(self.replay))
            self._scored[rule, model] = scores(rule, seen_by(rule, self.replay, model, following)), started
        return self._scored[rule, model]

    def outcome(self, stages: Sequence[Stage]) -> Outcome:
        decisions = decide(stages, self)
        where = np.array([self._index[stage.model] for stage in stages])[decisions.stage], np.arange(len(self.ties))
        return Outcome(decisions, self.replay.quality[where], self.replay.value[where])

"""`--min-recall` and `--min-precision`: a line of candidates that heeds them."""

import copy
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from smallfirst.cascade.target import Floor, Target
from smallfirst.core.arrays import Floats
from smallfirst.core.errors import SmallfirstError, unknown
from smallfirst.fitting.candidate_chains import Chain, Gate, spaced
from smallfirst.fitting.chain_search import can_end_chain
from smallfirst.fitting.promise_margins import Margins, floor_margins
from smallfirst.fitting.rule_fitting import Gates
from smallfirst.metrics.label_answers import UNKNOWN, labelled
from smallfirst.recording.replay import Replay
from smallfirst.rules.auto_features import whole_answers

THRESHOLDS = 100
OFFSETS = 12  # tried for each label
PASSING = 2.0  # standard errors, at which a test is passed more often than not
WORTH_AN_OFFSET = 0.02  # of the last model's cost


def named_floors(replay: Replay, target: Target) -> Target:
    """The target with its labels spelled as the recording does."""
    labels = labelled(replay, required=True) if target.floors else None
    if target.floors and not labels:
        raise SmallfirstError(
            f"--min-{target.floors[0].measure} needs answers that are labels, with one reference a row or none, under "
            "the metric choice or exact. Score the recording so, or drop it."
        )
    floors = []
    for floor in target.floors:
        assert labels
        if (place := labels.place(floor.label)) == UNKNOWN:
            raise unknown("label", floor.label, labels.names[:100])
        floors.append(floor.model_copy(update={"label": labels.names[place]}))
    return target.with_floors(tuple(floors))


def last_model_misses(replay: Replay, target: Target) -> bool:
    labels = labelled(replay, required=True) if target.floors else None
    return any(floor_margins(floor, labels, labels.answers[-1]).sum() < 0 for floor in target.floors if labels)


@dataclass(frozen=True)
class _ThresholdFamily:
    """A gate before the last model at each of some cuts, as the learning rows judge it."""

    chains: list[Chain]
    safety: Floats  # the lowest of the targets' margins, in standard errors of the test
    cost: Floats

    @property
    def merit(self) -> tuple[float, float]:
        """The lower the better: the cost that can be hoped for, and failing that, how near it comes to passing."""
        return float(self.cost[self.safety >= PASSING].min(initial=np.inf)), -float(self.safety.max())


class LabelTargetSearch:
    """Only one model before the last is tried, with one rule."""

    def __init__(self, gates: Gates, target: Target, tested_rows: int) -> None:
        self._gates = gates
        self._replay = gates.typical
        self._target = target
        self._tested_rows = tested_rows
        self._labels = labelled(self._replay, required=True)

    def chains(self) -> list[Chain]:
        """From the safest down."""
        if not self._labels:
            return []
        gates = (gate for model in range(self._gates.last) for gate in self._gates.after(model))
        families = [self._best_for(gate) for gate in gates if not gate.rule.votes and gate.following is None]
        if not families:
            return []
        family = min(families, key=lambda family: family.merit)
        return family.chains[int(family.safety.argmax()) :]

    def _best_for(self, gate: Gate) -> _ThresholdFamily:
        """Each floor's label may get a threshold of its own."""
        best = self._family(gate)
        for floor in self._target.floors:
            cost, danger = best.merit
            current = best.chains[0].gate
            assert current
            other = min(map(self._family, self._shifted(current, floor)), key=lambda f: f.merit, default=best)
            if other.merit < (cost - WORTH_AN_OFFSET, danger):
                best = other
        return best

    def _shifted(self, gate: Gate, floor: Floor) -> Iterator[Gate]:
        assert self._labels
        answers = np.array(whole_answers(self._replay.outputs[gate.model]), dtype=object)
        spellings = Counter(answers[self._labels.answers[gate.model] == self._labels.place(floor.label)])
        known = gate.honest.scores[gate.honest.scores > -np.inf]
        if not spellings or not len(known):
            return
        # Keeping a label's own answers cannot lose its recall, and only they can lose its precision.
        sign = 1 if floor.measure == "recall" else -1
        for size in np.geomspace(0.02, 1, OFFSETS) * np.ptp(known):
            rule = copy.copy(gate.rule)
            added = {spelling: sign * float(size) for spelling, _ in spellings.most_common(3)}
            rule.offsets = dict(gate.rule.offsets or {})
            rule.offsets |= {name: rule.offsets.get(name, 0.0) + value for name, value in added.items()}
            shift = np.array([added.get(answer, 0.0) for answer in answers])
            scores, honest = gate.ranking.scores + shift, gate.honest.scores + shift
            yield replace(gate, rule=rule, scores=scores.copy, held_out_scores=honest.copy)

    def _family(self, gate: Gate) -> _ThresholdFamily:
        replay = self._replay
        labels = self._labels
        assert labels
        cuts = spaced(gate.honest.cuts, THRESHOLDS)[::-1]
        chains = [Chain(gate.model, gate, cut, Chain(self._gates.last)) for cut in cuts]
        kept = gate.honest.kept(cuts)
        if can_end_chain(replay, gate.model):
            chains.append(Chain(gate.model))
            kept = np.vstack([kept, np.ones(len(replay), dtype=bool)])
        main = Margins(replay, self._target)
        sides = [(main.of(replay.credit[gate.model]), main.of(replay.credit[-1]))] + [
            (floor_margins(floor, labels, labels.answers[gate.model]), floor_margins(floor, labels, labels.answers[-1]))
            for floor in self._target.floors
        ]
        safety = np.full(len(chains), np.inf)
        for if_kept, if_deferred in sides:
            margins = np.where(kept, if_kept, if_deferred)
            # The variance is raised by one total loss, which few rows may happen to lack.
            error = np.sqrt((margins.var(axis=1) + 1 / len(replay)) / self._tested_rows)
            safety = np.minimum(safety, margins.mean(axis=1) / error)
        cost = self._gates.cost_with_signals(chains[0]).mean() + ~kept @ replay.cost[-1] / len(replay)
        return _ThresholdFamily(chains, safety, cost / replay.cost[-1].mean())

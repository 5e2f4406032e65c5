"""Why a rule works: its cost, its bias toward long or short outputs, and what it defers first."""

from dataclasses import dataclass

import numpy as np

from smallfirst.core.arrays import Floats, Ints
from smallfirst.evaluation.compare_rules import RATES
from smallfirst.evaluation.comparison import Comparison
from smallfirst.rules.output_features import LEVELS
from smallfirst.stats.deferral_curves import Curve, pearson

BINS = 10
MIN_ROWS_AT_POSITION = 10


def deferral_order(comparison: Comparison, rule: str) -> Ints:
    return np.lexsort((comparison.replay.ties, comparison.rankings[rule].runs[0]))


def relative_costs(comparison: Comparison, rule: str) -> Floats:
    """The whole cost at each of `RATES`, as a share of the large model's (Figure 14)."""
    replay, ranking = comparison.replay, comparison.rankings[rule]
    small = replay.cost[0] + ranking.signal_cost
    large = replay.cost[-1]
    kept = small + replay.start_cost(-1) if ranking.reads_next_model else small
    deferred = small + large
    if ranking.seconds_before is not None:
        # A proxy's time has no price, so it has no place on an axis of money.
        own = ranking.seconds_before if replay.unit == "seconds" else np.nan
        kept, deferred = own + small, own + large
    curves = [Curve.of(run, kept, deferred).at(RATES) for run in ranking.runs]
    return np.asarray(np.mean(curves, axis=0) / large.mean())


def binned(x: Floats, y: Floats) -> tuple[Floats, Floats]:
    """The means of both in up to `BINS` groups of about equal size along x. Equal x stay together."""
    edges = np.unique(np.quantile(x, np.linspace(0, 1, BINS + 1)[:-1], method="higher"))
    bins = np.searchsorted(edges, x, side="right") - 1
    sizes = np.bincount(bins)
    return np.bincount(bins, x) / sizes, np.bincount(bins, y) / sizes


@dataclass(frozen=True)
class LengthBias:
    """The paper's Figures 4, 8, 12 and 13 and Table 3, over the small model's outputs that have log-probs."""

    comparison: Comparison

    def lengths(self, model: int = 0) -> Floats:
        """In tokens, and NaN where unknown."""
        outputs = self.comparison.replay.outputs[model]
        lengths, known = outputs.numbers("output_tokens").copy(), outputs.has("logprobs")
        lengths[known] = outputs.take(known).ragged("logprobs").lengths
        return lengths

    @property
    def varies(self) -> bool:
        return len(np.unique(self.lengths()[self.comparison.replay.outputs[0].has("logprobs")])) > 1

    def in_deferral_order(self, rule: str) -> Floats:
        lengths = self.lengths()[deferral_order(self.comparison, rule)]
        return lengths[~np.isnan(lengths)]

    def by_score_quantile(self, rule: str) -> tuple[Floats, Floats]:
        lengths = self.in_deferral_order(rule)
        return binned((np.arange(len(lengths)) + 0.5) / len(lengths), lengths)

    def of_deferred(self, rule: str, rate: float) -> Floats:
        lengths = self.in_deferral_order(rule)
        return np.sort(lengths[: max(1, round(rate * len(lengths)))])

    def probability_by_position(self) -> Floats:
        outputs = self.comparison.replay.outputs[0]
        logprobs = outputs.take(outputs.has("logprobs")).ragged("logprobs")
        sizes = np.bincount(logprobs.positions)
        means = np.bincount(logprobs.positions, np.exp(logprobs.values)) / sizes
        return np.asarray(means[sizes >= min(MIN_ROWS_AT_POSITION, sizes[0])])

    def by_level(self) -> tuple[list[float], list[float | None]]:
        """For each of the 20 quantile levels: its AUC-DF, and its correlation with length."""
        replay = self.comparison.replay
        known = replay.outputs[0].has("logprobs")
        scores = np.full((len(LEVELS), len(replay)), -np.inf)
        scores[:, known] = replay.outputs[0].take(known).ragged("logprobs").quantiles(LEVELS).T
        lengths = self.lengths()[known]
        areas = [Curve.of(one, replay.quality[0], replay.quality[-1]).area for one in scores]
        return areas, [pearson(one[known], lengths) for one in scores]

    def quality_by_length(self, model: int) -> tuple[Floats, Floats, float | None] | None:
        """Binned lengths and qualities of one model's own outputs, and their correlation."""
        lengths, quality = self.lengths(model), self.comparison.replay.quality[model]
        known = ~np.isnan(lengths)
        return (
            (*binned(lengths[known], quality[known]), pearson(lengths[known], quality[known])) if known.any() else None
        )

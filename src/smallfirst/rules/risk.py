"""The risk in keeping an answer, from a few strong signals: doubt, and agreement with earlier stages.

A gain is the difference of two noisy qualities, and a few hundred rows say little about it. They say much more about
whether an answer is wrong, so that is most of what is learned here.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from smallfirst.core.arrays import Floats
from smallfirst.core.output_table import Outputs
from smallfirst.rules.answer_similarity import answers_of
from smallfirst.stats.deferral_curves import midranks
from smallfirst.stats.logistic import logistic

KNOTS = 33
HALF_RANGE = 3**0.5  # of ranks with unit variance
RANK_PRECISION = 1 / 3  # a rank varies a third as much as a coin, so its rows outweigh the prior three times as fast

Curve = Sequence[Floats]  # values, and their ranks


@dataclass(frozen=True)
class Column:
    """A feature, with what is believed of its weight in the log-odds before any row is seen."""

    values: Floats
    prior: float
    precision: float


def rank_curve(values: Floats) -> tuple[Floats, Floats]:
    """Points through which a value maps to its rank, scaled to unit variance."""
    distinct, sizes = np.unique(values, return_counts=True)
    ends = sizes.cumsum()
    chosen = np.unique(np.searchsorted(ends, np.round(np.linspace(0, len(values) - 1, KNOTS)), side="right"))
    return distinct[chosen], ((ends - sizes / 2)[chosen] / len(values) - 0.5) * 2 * HALF_RANGE


def standard_ranks(scores: Floats) -> Floats:
    return (midranks(scores) - 0.5) * 2 * HALF_RANGE


def _chow_sums(outputs: Outputs) -> Floats:
    sums = np.full(len(outputs), np.nan)
    known = outputs.has("logprobs")
    if known.any():
        sums[known] = outputs.take(known).ragged("logprobs").sum()
    return sums


def confidence_curve(outputs: Outputs) -> Curve | None:
    """None where most outputs have no log-probs."""
    sums = _chow_sums(outputs)
    return rank_curve(sums[~np.isnan(sums)]) if np.isnan(sums).mean() < 0.5 else None


def confidence(outputs: Outputs, curve: Curve | None) -> Floats | None:
    """The rank of Chow-Sum. An output without log-probs ranks lowest."""
    return np.nan_to_num(np.interp(_chow_sums(outputs), curve[0], curve[1]), nan=-HALF_RANGE) if curve else None


def blank(outputs: Outputs) -> Floats:
    return np.array([not text.strip() for text in answers_of(outputs)], dtype=np.float64)


def own_columns(score_rank: Floats, blank: Floats, confidence: Floats | None) -> list[Column]:
    """`score_rank` is the rank of the answer's score under a rule that reads no other stage."""
    columns = [Column(np.ones(len(blank)), 0, 1e-3), Column(blank, 2, 0.3)]
    if confidence is None:
        return [*columns, Column(score_rank, -0.1, 16)]
    return [*columns, Column(score_rank, -0.3, 8), Column(confidence, -0.5, 8), Column(confidence**2 - 1, 0, 16)]


def opinion_columns(agreement: Floats, confidence: Floats | None) -> list[Column]:
    """An earlier answer counts for more, either way, the more confident it was."""
    sign = 2 * agreement - 1
    if confidence is None:
        return [Column(sign, -0.5, 4)]
    return [Column(sign, -0.5, 4), Column(sign * (1 + confidence / HALF_RANGE), -0.2, 8), Column(confidence, 0, 16)]


def fit_risk(columns: Sequence[Column], quality: Floats, gain: Floats) -> Floats:
    """The columns' weights."""
    prior = np.array([column.prior for column in columns], dtype=np.float64)
    precision = np.array([column.precision for column in columns], dtype=np.float64)
    features = np.column_stack([column.values for column in columns])
    if np.isin(quality, (0, 1)).mean() > 0.5:
        return logistic(features, (1 - quality + gain.clip(0, 1)) / 2, prior, precision)
    # A graded quality mostly follows the input's difficulty, which the last model shares, and its gains are less noisy.
    return logistic(features, midranks(gain), prior * RANK_PRECISION, precision * RANK_PRECISION)


def log_odds(columns: Sequence[Column], weights: Floats) -> Floats:
    """Summed column by column, so that a row's last bits do not depend on the size of its batch."""
    return np.asarray(sum(column.values * weight for column, weight in zip(columns, weights, strict=True)))


def risk(columns: Sequence[Column], weights: Floats) -> Floats:
    return np.asarray(expit(log_odds(columns, weights)))

"""Each statistic against an independent computation."""

import itertools

import numpy as np
import pytest
import scipy.optimize
import scipy.stats
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

from smallfirst.core.ragged import Ragged
from smallfirst.rules.output_features import LEVELS
from smallfirst.stats import betting_test, folds
from smallfirst.stats.bootstrap import interval, resampled_areas
from smallfirst.stats.confidence_sequence import STAKES, ConfidenceSequence
from smallfirst.stats.deferral_curves import Curve, auroc, spearman
from smallfirst.stats.logistic import logistic
from smallfirst.stats.ridge import PENALTIES, ridge

seeds = pytest.mark.parametrize("seed", range(8))


@seeds
def test_ragged_rows_match_numpy(seed):
    random = np.random.default_rng(seed)
    rows = [-random.exponential(size=random.integers(1, 40)) for _ in range(30)]
    ragged = Ragged(np.concatenate(rows), np.array([len(row) for row in rows]))
    np.testing.assert_allclose(ragged.quantiles(LEVELS), [np.quantile(row, LEVELS) for row in rows], atol=1e-12)
    np.testing.assert_allclose(ragged.mean(), [row.mean() for row in rows])
    np.testing.assert_array_equal(ragged.padded(5), [np.r_[row, np.zeros(5)][:5] for row in rows])


@seeds
def test_the_area_is_the_mean_over_every_way_to_break_ties(seed):
    random = np.random.default_rng(seed)
    scores, small, large = random.choice([-np.inf, 0, 1], 6), random.random(6), random.random(6)
    areas = []
    for order in itertools.permutations(range(6)):
        if list(scores[list(order)]) == sorted(scores):
            means = [np.where(np.isin(range(6), order[:k]), large, small).mean() for k in range(7)]
            areas.append(np.trapezoid(means, dx=1 / 6))
    assert Curve.of(scores, small, large).area == pytest.approx(np.mean(areas))


def test_summaries_of_a_curve_worked_by_hand():
    small, large = np.array([0.0, 1, 0, 1]), np.ones(4)
    curve = Curve.of(np.arange(4.0), small, large)  # 0.5, 0.75, 0.75, 1, 1
    assert (curve.area, curve.apgr) == (0.8125, 0.625)
    assert (curve.cpt(0.5), curve.cpt(0.8)) == pytest.approx((0.25, 0.65))
    level = Curve.of(np.zeros(4), small, large)
    assert (level.area, level.apgr, level.cpt(0.8)) == pytest.approx((0.75, 0.5, 0.8))
    no_gap = Curve.of(np.arange(4.0), large, small)
    assert (no_gap.apgr, no_gap.cpt(0.5)) == (None, None)


@seeds
def test_auroc_and_spearman_match_the_libraries(seed):
    random = np.random.default_rng(seed)
    values, other, positive = random.integers(0, 9, 80).astype(float), random.random(80), random.random(80) < 0.3
    assert auroc(values, positive) == pytest.approx(roc_auc_score(positive, values))
    assert spearman(values, other) == pytest.approx(scipy.stats.spearmanr(values, other).statistic)
    assert auroc(values, np.zeros(80, dtype=bool)) is None


@pytest.mark.slow
def test_the_interval_matches_scipys_bootstrap_and_widens_for_groups():
    random = np.random.default_rng(0)
    scores = random.random(300).round(1)
    small, large = (random.random(300) < scores).astype(float), (random.random(300) < 0.9).astype(float)
    theirs = scipy.stats.bootstrap(
        (scores, small, large),
        lambda *rows: Curve.of(*rows).area,
        paired=True,
        vectorized=False,
        method="percentile",
        n_resamples=2000,
        rng=random,
    ).confidence_interval
    assert interval(resampled_areas([scores], small, large, np.arange(300), 0)[0]) == pytest.approx(theirs, abs=0.006)
    copies = [np.repeat(values, 9) for values in (scores, small, large, np.arange(300))]
    assert interval(resampled_areas(copies[:1], *copies[1:], 0)[0]) == pytest.approx(theirs, abs=0.006)


@pytest.mark.parametrize("loss_rate", [0.002, 0.05, 0.5])
@pytest.mark.parametrize(("rows", "alpha"), [(60, 0.1), (1000, 0.1), (1000, 0.01)])
def test_a_mean_of_zero_passes_no_more_often_than_alpha(loss_rate, rows, alpha):
    losses = np.random.default_rng(0).random((4000, rows)) < loss_rate
    passed = betting_test.above_zero(np.where(losses, -1, loss_rate / (1 - loss_rate)), alpha).sum()
    assert scipy.stats.binomtest(int(passed), 4000, alpha, alternative="greater").pvalue > 0.01


def test_the_exact_chance_of_a_false_pass_is_within_alpha():
    every = np.array(list(itertools.product([-1.0, 1.0], repeat=14)))
    assert 0.05 < betting_test.above_zero(every, 0.1).mean() <= 0.1


def test_the_estimate_of_rows_is_enough_and_not_wasteful():
    def power(rows):
        return betting_test.above_zero(
            np.random.default_rng(0).choice([-1, 0.07], (500, rows), p=[0.04, 0.96]), 0.1
        ).mean()

    mean = 0.96 * 0.07 - 0.04
    rows = round(betting_test.rows_to_pass(mean, 0.04 + 0.96 * 0.07**2 - mean**2, 0.1))
    assert power(rows) > 0.7 > power(rows // 2)


@seeds
def test_folds_cover_the_rows_and_never_part_a_group(seed):
    groups = np.random.default_rng(seed).integers(0, 40, 300)
    parts = folds.folds(groups, 5, seed)
    assert (np.sum(parts, axis=0) == 1).all()
    for part in [*parts, folds.portion(groups, 0.2, seed)]:
        assert not set(groups[part]) & set(groups[~part])
        assert 40 < part.sum() < 80


def test_groups_that_share_an_input_are_joined():
    labels = folds.joined(np.array([0, 1, 1, 2, 3]), np.array([0, 0, 1, 1, 2]))
    assert len(set(labels[:4])) == 1
    assert labels[4] != labels[0]


def test_a_stock_phrase_joins_no_groups_and_stays_on_one_side_itself():
    groups, inputs = np.arange(60) // 3, np.arange(60)
    inputs[:30:3] = 0
    inputs[57] = 54
    labels = folds.joined(inputs, groups)
    parts = {tuple(np.flatnonzero(labels == label)) for label in labels}
    assert parts == {
        tuple(range(0, 30, 3)),
        *((first + 1, first + 2) for first in range(0, 30, 3)),
        *((first, first + 1, first + 2) for first in range(30, 54, 3)),
        tuple(range(54, 60)),
    }


@pytest.mark.parametrize("shape", [(120, 6), (30, 50)])
def test_ridge_is_scikit_learns_at_the_most_likely_penalty(shape):
    random = np.random.default_rng(0)
    x = random.normal(size=shape)
    y = x[:, 0] + random.normal(size=len(x)) + 3
    centred, residual = x - x.mean(0), y - y.mean()

    def likelihood(penalty):
        covariance = np.eye(len(x)) + centred @ centred.T / penalty
        fit = residual @ np.linalg.solve(covariance, residual)
        return -(len(x) - 1) * np.log(fit) - np.linalg.slogdet(covariance)[1]

    theirs, ours = Ridge(max(PENALTIES, key=likelihood)).fit(x, y), ridge(x, y)
    np.testing.assert_allclose([*ours.weights, ours.intercept], [*theirs.coef_, theirs.intercept_], atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("mean", [0.5, 0.97])
def test_the_confidence_sequence_holds_however_often_it_is_read(mean):
    random, misses, widths = np.random.default_rng(0), 0, []
    for _ in range(30):
        sequence, missed = ConfidenceSequence(0.8), False
        for number, value in enumerate(random.random(200) < mean):
            sequence.add(float(value))
            low, high = sequence.interval if number % 4 == 3 else (0, 1)
            missed |= not low <= mean <= high
        misses, widths = misses + missed, [*widths, high - low]
    assert misses <= 0.2 * 30
    assert 1 < np.mean(widths) / (2 * 1.28 * np.sqrt(mean * (1 - mean) / 200)) < 3  # beside an interval read once


def test_the_sequences_ends_are_where_the_bets_reach_their_goal():
    values, sequence = np.random.default_rng(0).beta(5, 2, 100), ConfidenceSequence(0.9)
    for value in values:
        sequence.add(value)

    def wealth(mean, room):
        return np.mean([np.prod(1 + stake * (values - mean) / room) for stake in STAKES[:, 0]])

    low = scipy.optimize.brentq(lambda mean: wealth(mean, mean) - 20, 0.3, values.mean())
    high = scipy.optimize.brentq(lambda mean: wealth(mean, mean - 1) - 20, values.mean(), 0.95)
    assert sequence.interval == pytest.approx((low - 0.00025, high + 0.00025), abs=0.00025)


def test_logistic_regression_finds_the_most_probable_weights():
    random = np.random.default_rng(0)
    features = np.c_[np.ones(80), random.normal(size=(80, 2)), np.arange(80) < 10]
    targets = np.where(np.arange(80) < 10, 0, random.random(80) * (features[:, 1] > 0))
    prior = np.array([0, -0.5, 0.3, 6])
    precision = np.array([1e-3, 4, 8, 0.3])

    def surprise(weights):
        odds = features @ weights
        return np.sum(np.logaddexp(0, odds) - targets * odds) + precision @ (weights - prior) ** 2 / 2

    theirs = scipy.optimize.minimize(surprise, np.zeros(4), tol=1e-10).x
    np.testing.assert_allclose(logistic(features, targets, prior, precision), theirs, atol=1e-4)

"""The head's numerics, against scikit-learn."""

import numpy as np
import pytest
from scipy.sparse import random_array
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import cosine_similarity, rbf_kernel
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.preprocessing import normalize

from smallfirst.stats.calibration import Calibration
from smallfirst.students.familiarity import out_of_fold_familiarity
from smallfirst.students.kernel import CONSTANT, Kernel
from smallfirst.students.kernel_ridge import kernel_ridge, one_hot
from smallfirst.students.predictions import best_and_margin
from smallfirst.students.student_features import GRID, Features
from smallfirst.students.student_head import StudentHead

ROWS = 90
KERNEL = Kernel(sharpness=2.0, ngram_share=0.3)


@pytest.fixture
def features(monkeypatch):
    monkeypatch.setattr("smallfirst.students.kernel.BLOCK_ROWS", 32)
    random = np.random.default_rng(0)
    vectors = np.rint(normalize(random.normal(size=(ROWS, 8))) * GRID).astype(np.float32)
    ngrams = random_array((ROWS, 200), density=0.03, format="csr", dtype=np.float32, random_state=random)
    return Features(vectors, ngrams, np.ones(ROWS, dtype=int), np.zeros(ROWS, dtype=bool))


def test_the_kernel_is_gaussian_plus_linear(features):
    gaussian = rbf_kernel(features.vectors / GRID, gamma=KERNEL.sharpness / 2)
    linear = (features.ngrams @ features.ngrams.T).toarray()
    # Rounding to the grid leaves lengths a little off 1.
    np.testing.assert_allclose(KERNEL.matrix(features), 0.7 * gaussian + 0.3 * linear + CONSTANT, atol=2e-3)


def test_out_of_fold_scores_equal_refitting_without_each_group(features):
    random = np.random.default_rng(1)
    targets = one_hot(random.integers(3, size=ROWS), 3)
    groups = random.integers(50, size=ROWS)
    matrix = KERNEL.matrix(features).astype(np.float64)
    reference = KernelRidge(alpha=0.1, kernel="precomputed")
    expected = cross_val_predict(reference, matrix, targets, groups=groups, cv=LeaveOneGroupOut())
    fitted = kernel_ridge(KERNEL.matrix(features), targets, groups, penalty=0.1)
    np.testing.assert_allclose(fitted.out_of_fold, expected, atol=1e-4)


def test_the_head_scores_unseen_rows_as_kernel_ridge_does(features):
    targets = one_hot(np.arange(60) % 4, 4)
    learned = features.take(np.arange(60))
    matrix = KERNEL.matrix(features).astype(np.float64)
    expected = KernelRidge(alpha=0.3, kernel="precomputed").fit(matrix[:60, :60], targets).predict(matrix[60:, :60])
    weights = kernel_ridge(KERNEL.matrix(learned), targets, np.arange(60), penalty=0.3).weights
    scores, _ = StudentHead.from_weights(KERNEL, learned, weights).scores_and_familiarity(
        features.take(np.arange(60, ROWS))
    )
    np.testing.assert_allclose(scores, expected, atol=1e-4)


def test_out_of_fold_familiarity_ignores_a_rows_own_group(features):
    groups = np.arange(ROWS) // 9
    others = groups[:, None] != groups
    expected = (cosine_similarity(features.vectors) * others).max(axis=1)
    np.testing.assert_allclose(out_of_fold_familiarity(features, groups), expected, atol=2e-3)
    dense = features.ngrams.toarray()
    without_encoder = Features(None, features.ngrams, features.tokens, features.overlong)
    expected = (dense**2 * (others @ dense > 0)).sum(axis=1)
    np.testing.assert_allclose(out_of_fold_familiarity(without_encoder, groups), expected, atol=1e-5)


def test_the_rare_class_is_a_rival_and_never_the_answer():
    best, margins = best_and_margin(np.array([[0.1, 0.7, 0.2], [0.3, 0.1, 0.6]]))
    assert best.tolist() == [1, 0]
    np.testing.assert_allclose(margins, [0.5, -0.3])


def test_calibration_is_logistic_regression_that_never_claims_certainty():
    random = np.random.default_rng(2)
    margins = random.random(5000)
    right = random.random(5000) < 0.5 + margins / 2
    expected = LogisticRegression(C=1e6).fit(margins[:, None], right).predict_proba(margins[:, None])[:, 1]
    np.testing.assert_allclose(Calibration.fit(margins, right).probability(margins), expected, atol=2e-3)
    flawless = Calibration.fit(margins[:18], np.ones(18, dtype=bool))
    np.testing.assert_allclose(flawless.probability(margins), 19 / 20, atol=1e-3)

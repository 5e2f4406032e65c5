import numpy as np
from scipy.stats import binom

from smallfirst.cascade.target import Target
from smallfirst.jobs.plan.model_trials import sequential_test

TARGET = Target(kind="keep", value=0.95, confidence=0.9)


def draws_to_pass(quality, seed):
    test = sequential_test(TARGET, 0.99, 1)
    for right in np.random.default_rng(seed).random(800) < quality:
        test.add([(right - 0.95) / 0.95])
        if test.passed:
            return test.draws
    return None


def test_looking_after_every_draw_passes_a_bad_model_no_more_often_than_stated():
    assert sum(draws_to_pass(0.9499, seed) is not None for seed in range(300)) <= binom.ppf(0.99, 300, 0.1)


def test_a_good_model_passes_early_but_never_before_an_exact_test_could():
    draws = [draws_to_pass(0.99, seed) for seed in range(100)]
    assert np.log(0.1) / np.log(0.95) <= min(draws) <= np.median(draws) < 150

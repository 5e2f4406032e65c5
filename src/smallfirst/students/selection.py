"""Choosing the kernel and the penalty that rank a student's errors best."""

import numpy as np

from smallfirst.core.arrays import Floats, Ints, Mask
from smallfirst.students.features import Features
from smallfirst.students.kernel import Kernel, sharpness_for
from smallfirst.students.predictions import best_and_margin
from smallfirst.students.ridge import kernel_ridge, one_hot

NGRAM_SHARES = (0.0, 0.25, 0.5, 0.8)
PENALTIES = (0.1, 0.3, 1.0)
MAX_ROWS = 2000  # each trial takes their cube


def choose_settings(
    features: Features, classes: Ints, class_count: int, groups: Ints, honest: Mask, seed: int
) -> tuple[Kernel, float]:
    """By the out-of-fold scores of the `honest` rows, which are those that the encoder was not tuned on."""
    shuffled = np.random.default_rng(seed).permutation(len(features))
    honest_first = shuffled[np.argsort(~honest[shuffled], kind="stable")]
    # Where the encoder was tuned, half of the sample is left for the rows that it was tuned on, as in the full fit.
    honest_count = min(int(honest.sum()), MAX_ROWS if honest.all() else MAX_ROWS // 2)
    rows = np.concatenate([honest_first[:honest_count], honest_first[honest.sum() :]])[:MAX_ROWS]
    sample = features.take(rows)
    targets = one_hot(classes[rows], class_count)
    sharpness = sharpness_for(features)
    trials = []
    for share in (1.0,) if features.vectors is None else NGRAM_SHARES:
        kernel = Kernel(sharpness=sharpness, ngram_share=share)
        matrix = kernel.matrix(sample)
        for penalty in PENALTIES:
            scores = kernel_ridge(matrix.copy(), targets, groups[rows], penalty).out_of_fold
            trials.append((_mean_loss(scores[:honest_count], classes[rows[:honest_count]]), kernel, penalty))
    _, kernel, penalty = min(trials, key=lambda trial: trial[0])
    return kernel, penalty


def _mean_loss(scores: Floats, classes: Ints) -> float:
    """The share of all rows that a cascade gets wrong, as a mean over every share that it might defer."""
    best, margins = best_and_margin(scores)
    wrong = (best != classes)[np.argsort(-margins, kind="stable")]
    return float(wrong.cumsum().mean() / len(wrong))

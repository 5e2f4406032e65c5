"""Samples from a recording that stands for the whole traffic, and what becomes of cascades fitted on them."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import scipy.stats

from smallfirst.cascade.replay_runner import ReplayRunner
from smallfirst.cascade.target import Target
from smallfirst.fitting import fit_cascade as fitting
from smallfirst.rules.rule_registry import make_rule

TARGET = Target(kind="keep", value=0.95, confidence=0.9)


def draws(population, rows, seed):
    """Independent draws, so that the population's own means are the truth."""
    return np.random.default_rng(seed).integers(len(population), size=rows)


def drawn(population, rows, seed):
    return rows_at(population, draws(population, rows, seed))


def rows_at(population, chosen):
    return replace(
        population,
        examples=population.examples.take(chosen),
        routing=None if population.routing is None else population.routing[:, chosen],
        weight=population.weight[chosen],
        outputs=[outputs.take(chosen) for outputs in population.outputs],
        **{name: getattr(population, name)[:, chosen] for name in ("quality", "value", "cost")},
    )


def with_hot_input(population, row, share):
    """The same inputs, of which one is `share` of the traffic."""
    copies = round(share / (1 - share) * len(population))
    return rows_at(population, np.r_[np.arange(len(population)), np.full(copies, row)])


def with_zipf_repeats(population, seed=0):
    """The same inputs in a random order, with the nth 1/n as frequent as the first."""
    size = len(population)
    copies = np.round(size / np.arange(1, size + 1)).astype(int)
    return rows_at(population, np.repeat(np.random.default_rng(seed).permutation(size), copies))


def on_population(cascade, population):
    outcome = ReplayRunner(cascade.fitted.policy.applied(population)).outcome(cascade.fitted.stages)
    return outcome.quality.mean(), outcome.decisions.cost.mean()


def fitted_on_draws(population, rows, samples, target=TARGET, rule="auto", first_seed=0):
    """A cascade for each sample. Nobody reads their alternatives, so none are worked out."""
    with patch.object(fitting, "OTHER_KEEPS", ()):
        for seed in range(first_seed, first_seed + samples):
            yield fitting.fit_cascade(
                drawn(population, rows, seed), fitting.FitOptions(target, make_rule(rule), seed)
            ).cascade


def resampled(population, rows, samples, target=TARGET, rule="auto", first_seed=0):
    """For each sample: whether the promise broke on the population, and the relative cost there."""
    cascades = fitted_on_draws(population, rows, samples, target, rule, first_seed)
    quality, cost = np.array([on_population(cascade, population) for cascade in cascades]).T
    floor = target.factor * population.quality[-1].mean() - target.allowance
    return quality < floor, cost / population.cost[-1].mean()


def too_many(broke, confidence):
    """Whether chance alone would give this many misses less than once in 50 times."""
    return scipy.stats.binomtest(int(sum(broke)), len(broke), 1 - confidence, alternative="greater").pvalue < 0.02


def with_error(values):
    return f"{values.mean():.3f} ± {values.std() / len(values) ** 0.5:.3f}"


def misses_and_cost(results, population):
    """Two cells of a table, from each cascade's quality and cost on the population."""
    quality, cost = np.array(results).T
    missed = int((quality < TARGET.value * population.quality[-1].mean()).sum())
    return [f"{missed} of {len(results)}", with_error(cost / population.cost[-1].mean())]

"""Samples from a recording that stands for the whole traffic, and what becomes of cascades fitted on them."""

from dataclasses import replace

import numpy as np

from smallfirst.cascade.replayed import Replayed
from smallfirst.cascade.target import Target

TARGET = Target(kind="keep", value=0.95, confidence=0.9)


def draws(population, rows, seed):
    """Independent draws, so that the population's own means are the truth."""
    return np.random.default_rng(seed).integers(len(population), size=rows)


def drawn(population, rows, seed):
    chosen = draws(population, rows, seed)
    return replace(
        population,
        examples=population.examples.take(chosen),
        routing=None if population.routing is None else population.routing[:, chosen],
        weight=population.weight[chosen],
        outputs=[outputs.take(chosen) for outputs in population.outputs],
        **{name: getattr(population, name)[:, chosen] for name in ("quality", "value", "cost")},
    )


def on_population(cascade, population):
    outcome = Replayed(population).outcome(cascade.fitted.stages)
    return outcome.quality.mean(), outcome.decisions.cost.mean()


def with_error(values):
    return f"{values.mean():.3f} ± {values.std() / len(values) ** 0.5:.3f}"


def misses_and_cost(found, population):
    """Two cells of a table, from each cascade's quality and cost on the population."""
    quality, cost = np.array(found).T
    missed = int((quality < TARGET.value * population.quality[-1].mean()).sum())
    return [f"{missed} of {len(found)}", with_error(cost / population.cost[-1].mean())]

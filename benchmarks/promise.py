"""How often the promise fails, and what it costs, on recorded answers.

A file's rows are the population. Each sample draws from them with replacement and is fitted with --confidence 0.9. The
cascade is then judged on the whole population.
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa

import smallfirst as sf
from benchmarks.common import arguments, markdown, parser
from benchmarks.peers.client import ask_peers
from smallfirst.core.hashing import digest
from smallfirst.fitting import fit_cascade
from smallfirst.recording.replay import load_replay
from smallfirst.rules.rule_registry import make_rule
from tests.support.resampling import (
    TARGET,
    drawn,
    draws,
    misses_and_cost,
    on_population,
    with_hot_input,
    with_zipf_repeats,
)

PAIR = ["gpt-4o-mini", "gpt-4o"]
ROWS = 1000
HOT_SHARE = 0.09
MOST_ROWS_SAMPLES = 40


def nine_models(given):
    return sf.import_(given.data / "recorded" / "mmlu_nine_models.jsonl", given.out / "nine-models")


def fitted(population, rows, samples, rule="auto", sample=drawn):
    cascades = (
        fit_cascade.fit_cascade(
            sample(population, rows, seed), fit_cascade.FitOptions(TARGET, make_rule(rule), seed)
        ).cascade
        for seed in range(samples)
    )
    return misses_and_cost([on_population(cascade, population) for cascade in cascades], population)


def drawn_distinct(population, rows, seed):
    """Each draw is an input of its own, with the outputs of a recorded one."""
    sample = drawn(population, rows, seed)
    hashes = pa.array([digest(seed, row) for row in range(rows)])
    column = sample.examples.column_names.index("input_hash")
    return replace(sample, examples=sample.examples.set_column(column, "input_hash", hashes))


def traffic(given):
    """The hot input is the one in the middle, by confidence, of those that only the small model gets wrong."""
    population = load_replay(nine_models(given), PAIR)
    lost = np.flatnonzero(population.quality[0] < population.quality[1])
    hot = lost[np.argsort(population.outputs[0].ragged("logprobs").sum()[lost])[len(lost) // 2]]
    sizes = [(ROWS // 10, given.samples), (ROWS, given.samples), (ROWS * 10, min(given.samples, MOST_ROWS_SAMPLES))]
    rows = [
        [label, *(cell for size, samples in sizes for cell in fitted(inputs, size, samples, sample=sample))]
        for label, inputs, sample in [
            ("distinct inputs", population, drawn_distinct),
            ("one hot input", with_hot_input(population, hot, HOT_SHARE), drawn),
            ("Zipf repeats", with_zipf_repeats(population), drawn),
        ]
    ]
    return markdown(["traffic", *(cell for size, _ in sizes for cell in (f"{size:,} rows: missed", "cost"))], rows)


def deferring(rows, deferred):
    return np.where(deferred, *rows.quality[::-1]).mean(), (rows.cost[0] + deferred * rows.cost[1]).mean()


def unbounded(sample, population):
    """The lowest Chow-Sum threshold that merely meets the target on the sample."""
    sampled, everyone = (rows.outputs[0].ragged("logprobs").sum() for rows in (sample, population))
    enough = TARGET.value * sample.quality[1].mean()
    threshold = next(t for t in [*np.unique(sampled), np.inf] if deferring(sample, sampled < t)[0] >= enough)
    return deferring(population, everyone < threshold)


def peers(given):
    recording = nine_models(given)
    population = load_replay(recording, PAIR)
    samples = [draws(population, ROWS, seed).tolist() for seed in range(given.samples)]
    answers = ask_peers(given, recording, population, "promise", samples=samples, keep=0.95, alpha=0.1)
    rows = []
    for name, deferred in answers.items():
        results = [deferring(population, np.isin(np.arange(len(population)), some)) for some in deferred]
        rows.append([name, *misses_and_cost(results, population)])
    return markdown(["fitted with", "promise missed", "cost"], rows)


def rules(given):
    population = load_replay(nine_models(given), PAIR)
    results = [unbounded(drawn(population, ROWS, seed), population) for seed in range(given.samples)]
    rows = [["a threshold with no bound", *misses_and_cost(results, population)]]
    rows += [[f"`--rule {rule}`", *fitted(population, ROWS, given.samples, rule)] for rule in ("chow-sum", "auto")]
    return markdown(["fitted with", "promise missed", "cost"], rows)


TABLES = {table.__name__: table for table in (traffic, peers, rules)}


def main():
    options = parser(__doc__)
    options.add_argument("tables", nargs="*", default=list(TABLES), help=", ".join(TABLES))
    options.add_argument("--samples", type=int, default=200)
    given = arguments(options)
    fit_cascade.OTHER_KEEPS = ()  # no table here shows them
    for name in given.tables:
        print(TABLES[name](given), end="\n\n", flush=True)


if __name__ == "__main__":
    main()

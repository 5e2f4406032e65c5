"""How often the promise fails, and what it costs, on recorded MMLU outputs, beside the peers.

The file's rows are the population. Each sample draws 1,000 of them with replacement and is fitted with --keep 0.95
--confidence 0.9. The cascade is then judged on the whole population.
"""

import numpy as np

import smallfirst as sf
from benchmarks.common import arguments, markdown, parser
from benchmarks.peers.client import ask_peers
from smallfirst.fitting.fit import fit_cascade
from smallfirst.recording.replay import load_replay
from smallfirst.rules.registry import make_rule
from tests.support.resampling import TARGET, drawn, draws, misses_and_cost, on_population

PAIR = ["gpt-4o-mini", "gpt-4o"]
ROWS = 1000
SEEDS = 30


def fitted(rule):
    return lambda sample, population, seed: on_population(
        fit_cascade(sample, TARGET, make_rule(rule), seed), population
    )


def deferring(rows, deferred):
    return np.where(deferred, *rows.quality[::-1]).mean(), (rows.cost[0] + deferred * rows.cost[1]).mean()


def unbounded(sample, population, seed):
    """The lowest Chow-Sum threshold that merely meets the target on the sample."""
    own, everyone = (rows.outputs[0].ragged("logprobs").sum() for rows in (sample, population))
    enough = TARGET.value * sample.quality[1].mean()
    return deferring(
        population, everyone < next(t for t in [*np.unique(own), np.inf] if deferring(sample, own < t)[0] >= enough)
    )


def peers(given, recording):
    population = load_replay(recording, PAIR)
    samples = [draws(population, ROWS, seed).tolist() for seed in range(given.samples)]
    found = ask_peers(given, recording, population, "promise", samples=samples, keep=0.95, alpha=0.1)
    for name, deferred in found.items():
        results = [deferring(population, np.isin(np.arange(len(population)), rows)) for rows in deferred]
        yield [f"two models, {name}", *misses_and_cost(results, population)]


def main():
    options = parser(__doc__)
    options.add_argument("--samples", type=int, default=200)
    given = arguments(options)
    recording = sf.import_(given.data / "recorded" / "mmlu_nine_models.jsonl", given.out / "nine-models")
    rows = list(peers(given, recording))
    for label, models, method in [
        ("two models, a threshold with no bound", PAIR, unbounded),
        ("two models, `--rule chow-sum`", PAIR, fitted("chow-sum")),
        ("two models, `--rule auto`", PAIR, fitted("auto")),
        ("nine models, `--rule auto`", None, fitted("auto")),
    ]:
        population = load_replay(recording, models)
        found = [method(drawn(population, ROWS, seed), population, seed) for seed in range(given.samples)]
        rows.append([label, *misses_and_cost(found, population)])
    print(markdown(["fitted with", "promise missed", "mean cost, as a share of the last model's"], rows), flush=True)
    whole = [on_population(sf.fit(recording, keep=0.95, seed=seed), population) for seed in range(SEEDS)]
    print(f"\nFitted on the whole file, over {SEEDS} seeds, nine models cost {misses_and_cost(whole, population)[1]}.")


if __name__ == "__main__":
    main()

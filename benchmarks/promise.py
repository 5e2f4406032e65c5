"""How often the promise fails, and what it costs, on recorded MMLU outputs.

The file's rows are the population. Each sample draws 1,000 of them with replacement and is fitted with --keep 0.95
--confidence 0.9. The cascade is then judged on the whole population.
"""

import tempfile
from dataclasses import replace

import numpy as np

import smallfirst as sf
from benchmarks.common import markdown, parser
from smallfirst.cascade.replayed import Replayed
from smallfirst.cascade.target import Target
from smallfirst.fitting.fit import fit_cascade
from smallfirst.recording.replay import load_replay
from smallfirst.rules.registry import make_rule

TARGET = Target(kind="keep", value=0.95, confidence=0.9)
PAIR = ["gpt-4o-mini", "gpt-4o"]


def drawn(population, rows, seed):
    """Independent draws, so that the population's own means are the truth."""
    chosen = np.random.default_rng(seed).integers(len(population), size=rows)
    return replace(
        population,
        examples=population.examples.take(chosen),
        weight=population.weight[chosen],
        outputs=[outputs.take(chosen) for outputs in population.outputs],
        **{name: getattr(population, name)[:, chosen] for name in ("quality", "value", "cost")},
    )


def fitted(rule):
    def method(sample, population, seed):
        outcome = Replayed(population).outcome(fit_cascade(sample, TARGET, make_rule(rule), seed)._stages)
        return outcome.quality.mean(), outcome.decisions.cost.mean()

    return method


def unbounded(sample, population, seed):
    """The lowest Chow-Sum threshold that merely meets the target on the sample."""

    def means(rows, threshold):
        deferred = rows.outputs[0].ragged("logprobs").sum() < threshold
        return np.where(deferred, *rows.quality[::-1]).mean(), (rows.cost[0] + deferred * rows.cost[1]).mean()

    thresholds = [*np.unique(sample.outputs[0].ragged("logprobs").sum()), np.inf]
    return means(
        population, next(t for t in thresholds if means(sample, t)[0] >= TARGET.value * sample.quality[1].mean())
    )


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--samples", type=int, default=200)
    given = arguments.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        recording = sf.import_(given.data / "recorded" / "mmlu_nine_models.jsonl", f"{folder}/mmlu")
        for label, models, method in [
            ("two models, a threshold with no bound", PAIR, unbounded),
            ("two models, `--rule chow-sum`", PAIR, fitted("chow-sum")),
            ("two models, `--rule auto`", PAIR, fitted("auto")),
            ("nine models, `--rule auto`", None, fitted("auto")),
        ]:
            population = load_replay(recording, models)
            found = [method(drawn(population, 1000, seed), population, seed) for seed in range(given.samples)]
            quality, cost = np.array(found).T
            missed = int((quality < TARGET.value * population.quality[-1].mean()).sum())
            rows.append([label, f"{missed} of {given.samples}", f"{cost.mean() / population.cost[-1].mean():.3f}"])
    print(markdown(["fitted with", "promise missed", "mean cost, as a share of the last model's"], rows))


if __name__ == "__main__":
    main()

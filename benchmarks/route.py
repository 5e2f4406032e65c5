"""Route-then-defer beside each half alone, with costs in measured seconds. Run it on an idle machine.

A proxy learns from spare rows. Costs are on the tested rows, over seeds. For the misses, the recorded rows are the
population: each sample draws 1,000 of them with replacement, and its cascade is judged on them all.
"""

from itertools import product

import numpy as np

import smallfirst as sf
from benchmarks.common import arguments, fast_precision, markdown, parser
from benchmarks.tasks import BASE, LARGE, TASKS, TRIVIA, WMT
from smallfirst.cascade.target import Target
from smallfirst.fitting import fit_cascade
from smallfirst.models.engine import Hardware
from smallfirst.recording.reader import RecordingReader
from smallfirst.recording.replay import load_replay
from smallfirst.rules.proxy_router import Router
from smallfirst.rules.rule_registry import make_rule
from tests.support.resampling import drawn, on_population, with_error

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SEEDS = 30
HEADER = ["task", "proxy for", "keep", "defer only", "route only", "both", "kept the proxy", "promise missed"]


def cells(population, router, keep, samples):
    def fitted(rows, seed, rule="auto", router=router):
        return fit_cascade.fit_cascade(
            rows, fit_cascade.FitOptions(Target(kind="keep", value=keep, confidence=0.9), make_rule(rule), seed, router)
        ).cascade

    ways = [
        [fitted(population, seed, *way).expected for seed in range(SEEDS)]
        for way in (("auto", None), ("proxy", router), ("auto", router))
    ]
    cascades = (fitted(drawn(population, 1000, seed), seed) for seed in range(samples))
    missed = sum(on_population(one, population)[0] < keep * population.quality[-1].mean() for one in cascades)
    return [
        *(with_error(np.array([one.cost / one.large_cost for one in way])) for way in ways),
        f"{sum(one.proxy is not None for one in ways[-1])} of {SEEDS}",
        f"{missed} of {samples}",
    ]


def main():
    options = parser(__doc__)
    options.add_argument("tasks", nargs="*", default=[WMT.name, TRIVIA.name])
    options.add_argument("--samples", type=int, default=200)
    given, rows = arguments(options), []
    fit_cascade.OTHER_KEEPS = ()  # no table here shows them
    for task, target in product((task for task in TASKS if task.name in given.tasks), ("confidence", "quality")):
        proxy = sf.Proxy.fit(task.spare_recorded(given), [BASE], [target], encoder=ENCODER, precision=fast_precision())
        recording, router = task.recorded(given), Router.of(proxy.predictor)
        population = router.on(RecordingReader(recording), load_replay(recording, [BASE, LARGE]), Hardware())
        rows += [
            [task.name, target, str(keep), *cells(population, router, keep, given.samples)] for keep in (0.95, 0.98)
        ]
    print(markdown(HEADER, rows))


if __name__ == "__main__":
    main()

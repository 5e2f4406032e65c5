"""Route-then-defer beside each half alone, under --keep 0.95, with costs in measured seconds.

A proxy learns the small model's confidence from spare rows. The recorded rows are the population: each sample draws
1,000 of them with replacement, and its cascade is judged on them all. Record on an otherwise idle machine.
"""

import smallfirst as sf
from benchmarks.common import arguments, fast_precision, markdown, parser
from benchmarks.resampling import TARGET, drawn, misses_and_cost, on_population
from benchmarks.tasks import BASE, LARGE, TASKS, TRIVIA, WMT
from smallfirst.engines.base import Hardware
from smallfirst.fitting import fit
from smallfirst.recording.recording import Reader
from smallfirst.recording.replay import load_replay
from smallfirst.rules.registry import make_rule
from smallfirst.rules.router import Router

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
WAYS = {"defer only": ("auto", False), "route only": ("proxy", True), "route, then defer": ("auto", True)}


def proxy_for(given, task):
    return sf.Proxy.fit(task.spare_recorded(given), [BASE], ["confidence"], encoder=ENCODER, precision=fast_precision())


def main():
    options = parser(__doc__)
    options.add_argument("tasks", nargs="*", default=[TRIVIA.name, WMT.name])
    options.add_argument("--samples", type=int, default=200)
    given, rows = arguments(options), []
    fit.OTHER_KEEPS = ()  # no table here shows them
    for task in (task for task in TASKS if task.name in given.tasks):
        recording, router = task.recorded(given), Router.of(proxy_for(given, task)._predictor)
        population = router.on(Reader(recording), load_replay(recording, [BASE, LARGE]), Hardware())
        for way, (rule, routes) in WAYS.items():
            cascades = [
                fit.fit_cascade(
                    drawn(population, 1000, seed), TARGET, make_rule(rule), seed, router if routes else None
                )
                for seed in range(given.samples)
            ]
            used = sum(cascade.expected.proxy is not None for cascade in cascades)
            found = [on_population(cascade, population) for cascade in cascades]
            rows.append([task.name, way, *misses_and_cost(found, population), str(used) if routes else ""])
    print(markdown(["task", "fitted to", "promise missed", "mean cost, of Large's", "used the proxy"], rows))


if __name__ == "__main__":
    main()

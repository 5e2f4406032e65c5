"""Fitted cascades end to end, and what the product itself adds to the models' time."""

import statistics
import tempfile
import timeit

import smallfirst as sf
from benchmarks.common import spread, timed
from benchmarks.speed import sides
from benchmarks.speed.engines import job_of
from benchmarks.speed.turns import contest, quality_of
from benchmarks.tasks import LARGE, MNLI, MODELS, WMT
from smallfirst.core.output_table import Outputs
from smallfirst.models import engine_registry
from smallfirst.models.engine import Hardware, in_order
from smallfirst.recording.replay import load_replay
from smallfirst.rules.rule import scores


def cascades(given):
    """Fitted on the recorded rows, and run on spare ones."""
    for task, size in ((MNLI, 600), (WMT, 600)):
        cascade, job, costs = (
            sf.fit(task.recorded(given), keep=0.95, models=MODELS),
            job_of(given, task, LARGE, size),
            [],
        )
        with tempfile.TemporaryDirectory() as folder:
            cascade.save(folder)

            def run(job, task=task, folder=folder, costs=costs):
                lines = sides.run(folder, task.rows(given)[0][: len(job.examples)])
                costs.append(statistics.mean(line["cost"] for line in lines))
                return [line["answer"] for line in lines]

            chain = " → ".join(stage.model.rpartition("-")[2] for stage in cascade.expected.stages)
            rows = list(
                contest(given, task.name, job, {chain: run}, {"Large alone": sides.record}, quality_of(task.name))
            )
            unloaded = sf.Cascade.load(folder)
            loading, _ = timed(unloaded.loader.runner, unloaded.fitted)
        yield from rows
        predicted, wall = cascade.expected.cost * size, float(rows[0][3].split()[0])
        yield (
            f"On {task.name}, `fit` predicted {predicted:.1f} s. The lines' costs came to "
            f"{spread([cost * size / predicted for cost in costs[1:]])} that, and the wall time without "
            f"{loading:.1f} s of loading to {(wall - loading) / predicted:.2f}×."
        )


def decision(given):
    """From the engine's outputs to the verdict of `auto`."""
    for task in (MNLI, WMT):
        recording = task.recorded(given)
        first = sf.fit(recording, keep=0.95, models=MODELS).fitted.stages[0]
        replay = load_replay(recording, [first.model])
        outputs = list(replay.outputs[0])

        def decide(some, first=first, ties=replay.ties):
            return first.threshold.defers(scores(first.rule, Outputs.of(some)), ties[: len(some)])

        batch = min(timeit.repeat(lambda o=outputs: decide(o), number=1, repeat=5)) / len(outputs)
        lone = statistics.mean(timed(decide, [one])[0] for one in outputs[:300])
        with engine_registry.loaded(first.signature, Hardware("cpu", 1)) as engine:
            own = timed(in_order, engine.generate(job_of(given, task, first.model, 20).examples))[0] / 20
        yield (
            f"On {task.name}, after {first.model}, a decision takes {1000 * batch:.3f} ms in a batch, which is "
            f"{batch / replay.cost.mean():.2%} of the model's time, and {1000 * lone:.2f} ms alone, "
            f"which is {lone / own:.2%}."
        )

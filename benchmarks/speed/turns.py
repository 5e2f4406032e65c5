"""Taking turns on the same inputs, so that a slow minute hits every side."""

import statistics
from dataclasses import replace

from benchmarks.common import spread, timed
from smallfirst.data.presets import Preset, preset
from smallfirst.metrics.metric_registry import make_metric

HEADER = ["work", "ours", "beside", "seconds", "quality", "our speed over it"]


def quality_of(task=None, metric=None):
    own = preset(task) if task else Preset(metric=metric)
    scorer = make_metric(own.metric, own.fixed_labels)
    return lambda texts, examples: scorer.quality(scorer.score(texts, [one.references for one in examples])).mean()


def contest(given, work, job, ours, peers, quality):
    """A row for each of our sides beside each peer."""
    sides = ours | peers
    seconds, scores = {name: [] for name in sides}, {}
    for side in sides.values():  # converts, imports, and fills the disk's cache
        side(replace(job, examples=job.examples[:1]))
    for _ in range(given.repeats):
        for name, side in sides.items():
            elapsed, texts = timed(side, job)
            seconds[name].append(elapsed)
            scores[name] = quality(texts, job.examples)
    for peer in peers:
        for own in ours:
            yield [
                f"{work}, {len(job.examples)} rows",
                own,
                peer,
                " / ".join(f"{statistics.median(seconds[name]):.1f}" for name in (own, peer)),
                f"{scores[own]:.3f} / {scores[peer]:.3f}",
                spread([theirs / mine for theirs, mine in zip(seconds[peer], seconds[own], strict=True)]),
            ]

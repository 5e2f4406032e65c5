"""APGR of `auto`, our other rules and the peers' scores, on the same recordings and folds."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from benchmarks.common import arguments, markdown, parser
from benchmarks.peers.client import ask_peers
from benchmarks.tasks import DETAILED, LARGE, TASKS
from smallfirst.core.output_table import Outputs
from smallfirst.evaluation.compare_rules import compare_rules
from smallfirst.recording.replay import load_replay
from smallfirst.rules.rule_training import FOLDS
from smallfirst.stats.bootstrap import interval, resampled_areas
from smallfirst.stats.deferral_curves import Curve
from smallfirst.stats.folds import folds

RUNS = 5
FIXED = ["chow-sum", "chow-average", *(f"chow-quantile-{level}" for level in (0, 0.4, 0.8)), "margin", "entropy"]
PAIRS = {"S→B": DETAILED, "B→L": (DETAILED[1], LARGE)}


def ours(replay, rules):
    return {name: one.runs for name, one in compare_rules(replay, rules, RUNS, "fast", 0).rankings.items()}


def without_embeddings(replay):
    table = replay.outputs[0].table
    column = table.schema.field("decoder_embedding")
    table = table.set_column(table.schema.get_field_index(column.name), column, pa.nulls(len(table), column.type))
    return replace(replay, outputs=[Outputs(table), replay.outputs[1]])


def judged(given, recording, models):
    """Each rule's APGR, and the paired interval of `auto` less the best fixed rule."""
    replay = load_replay(recording, models)
    runs = [[fold.tolist() for fold in folds(replay.groups, FOLDS, run)] for run in range(RUNS)]
    scores = ours(replay, [*FIXED, "post-hoc-quantile", "auto"])
    scores["auto, without embeddings"] = ours(without_embeddings(replay), ["auto"])["auto"]
    scores |= {name: np.array(one) for name, one in ask_peers(given, recording, replay, "ranking", runs=runs).items()}
    apgr = {name: np.mean([Curve.of(run, *replay.quality).apgr for run in one]) for name, one in scores.items()}
    best = max(FIXED, key=apgr.get)
    areas = resampled_areas([*scores["auto"], *scores[best]], *replay.quality, replay.groups, 0)
    gap = np.diff(replay.quality.mean(axis=1))[0]
    apgr["the best fixed rule, in hindsight"] = apgr[best]
    return apgr, interval((areas[:-1].mean(axis=0) - areas[-1]) / gap)


def main():
    given, found = arguments(parser(__doc__)), {}
    for task in TASKS:
        task.detailed(given)
        recording = task.recorded(given, [LARGE])
        found |= {f"{task.name} {pair}": judged(given, recording, models) for pair, models in PAIRS.items()}
    names = [name for name in next(iter(found.values()))[0] if name not in (*FIXED, "random", "oracle")]
    columns = [[apgr[name] for apgr, _ in found.values()] for name in names]
    rows = [[name, *(f"{one:.3f}" for one in [np.mean(own), *own])] for name, own in zip(names, columns, strict=True)]
    rows.append(["auto less that, 95%", "", *("{:+.2f} to {:+.2f}".format(*one) for _, one in found.values())])
    print(markdown(["APGR", "mean", *found], rows))


if __name__ == "__main__":
    main()

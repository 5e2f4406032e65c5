"""The main job on real input: record 2,000 MNLI rows, fit, and run on 1,000 others beside the large model alone.

Run it on an idle machine. Wall times include loading the models.
"""

import json
import random
import tempfile
from pathlib import Path

import smallfirst as sf
from benchmarks.common import hardware, markdown, parser, timed
from smallfirst.data.presets import preset
from smallfirst.metrics.metric_registry import make_metric
from smallfirst.recording.replay import load_replay

MODELS = ["google/flan-t5-base", "google/flan-t5-large"]


def main():
    given = parser(__doc__).parse_args()
    rows = [json.loads(line) for line in (given.data / "mnli.jsonl").read_bytes().splitlines()]
    random.Random(0).shuffle(rows)
    recorded, others = rows[:2000], rows[2000:3000]
    task = preset("mnli")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        recording_seconds, recording = timed(sf.record, recorded, MODELS, folder / "fit", task="mnli", shots=0)
        cascade = sf.fit(recording, keep=0.95, student="none")
        print(f"{hardware()}\nRecording took {recording_seconds:.0f} s.\n\n{cascade}\n", flush=True)

        cascade_seconds, summary = timed(sf.run, cascade, others, folder / "answers.jsonl")
        texts = [json.loads(line)["answer"] for line in (folder / "answers.jsonl").read_bytes().splitlines()]
        references = [[task.labels[str(row["label"])]] for row in others]
        quality = sum(make_metric("choice", task.fixed_labels).score(texts, references)) / len(others)
        large_seconds, alone = timed(sf.record, others, MODELS[1:], folder / "alone", task="mnli", shots=0)
        large_quality = load_replay(alone).quality.mean()

    predicted = [f"{cost * len(others):.0f} s" for cost in (cascade.expected.cost, cascade.expected.large_cost)]
    table = [
        [
            "the cascade",
            f"{quality:.3f}",
            f"{cascade_seconds:.0f} s",
            predicted[0],
            f"{summary.deferred / len(others):.1%}",
        ],
        ["Large alone", f"{large_quality:.3f}", f"{large_seconds:.0f} s", predicted[1], ""],
    ]
    print(markdown(["1,000 other rows", "accuracy", "wall time", "predicted by `fit`", "deferred"], table))


if __name__ == "__main__":
    main()

"""Whisper Tiny's errors on every clip, each predicted by heads that never heard its speaker."""

import numpy as np

import smallfirst as sf
from benchmarks.proxy_paper import heads
from smallfirst.metrics.rescoring import scored_replay
from smallfirst.models.checkpoints import fetch
from smallfirst.models.engine import Hardware
from smallfirst.proxies import proxy_targets
from smallfirst.proxies.state_encoders import load_encoder
from smallfirst.recording.reader import RecordingReader
from smallfirst.stats.folds import folds

TINY = "openai/whisper-tiny"
TARGETS = ("wer", "errors")
HEADS = ("ours, mean", "paper's, mean")  # attention over 50 frames a second would take hours
FOLDS = 5


def scores(given):
    options = {"reference": "text", "language": "en", "group": "speaker_id"}
    path = sf.record(given.data / "librispeech" / "manifest.jsonl", [TINY], given.out / "tiny", **options).path
    reader, replay = RecordingReader(path), scored_replay(path, [TINY], "seconds")
    truth = proxy_targets.recorded(reader, replay)
    found = {"group": replay.groups, "words": replay.weight, "decoded confidence": truth["confidence"]}
    found |= {f"true {target}": truth[target] for target in TARGETS}
    encoder = load_encoder(fetch(TINY), "float32", Hardware())
    with heads.encoded(encoder, reader.examples(replay.examples["id"])) as caches:
        found["length"] = caches["mean"].lengths
        for head in HEADS:
            for target in TARGETS:
                predicted = found[f"{head}: {target}"] = np.empty(len(replay))
                for held in folds(replay.groups, FOLDS, 0):
                    learning, wanted = np.flatnonzero(~held), np.flatnonzero(held)
                    predicted[held], _ = heads.predictions(
                        caches, head, target, learning, truth[target][learning], replay.groups[learning], wanted
                    )
    return found

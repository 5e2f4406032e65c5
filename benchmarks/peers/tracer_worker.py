"""Runs inside TRACER's own environment. See tracer.py."""

import json
import sys
from pathlib import Path

import numpy as np
import tracer

TREES = ("dt", "rf", "et", "gbt")  # which its own command line leaves out by default


def main(folder, agreement, seed):
    vectors = np.load(folder / "vectors.npz")
    config = tracer.FitConfig(
        target_teacher_agreement=agreement,
        frontier_targets=(agreement,),
        skip_candidates=TREES,
        seed=seed,
        verbose=False,
    )
    result = tracer.fit(folder / "traces.jsonl", folder / "policy", embeddings=vectors["learning"], config=config)
    answers = None
    if result.manifest.selected_method is not None:
        answers = tracer.load_router(folder / "policy").predict_batch(vectors["unseen"])["labels"]
    (folder / "answers.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3]))

"""TRACER (`tracer-llm`), fitted on a large model's answers and asked about unseen rows."""

import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import environment

PACKAGES = ("tracer-llm==0.3.3",)


def tracer_answers(venv, texts, answers, vectors, unseen_vectors, *, agreement=0.95, seed=0):
    """Its answer to each unseen row, or None where it defers. None in place of the list where it finds no policy.

    It is given the student's own sentence vectors, and is installed into the folder `venv` on first use. Its target
    is the agreement on the rows that it answers, which is stricter than `--keep`, where deferred rows agree.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        lines = [json.dumps({"input": text, "teacher": answer}) for text, answer in zip(texts, answers, strict=True)]
        (folder / "traces.jsonl").write_text("\n".join(lines))
        np.savez(folder / "vectors.npz", learning=vectors, unseen=unseen_vectors)
        # Isolated, or this file would be imported in place of the package of the same name.
        python = [environment(venv, PACKAGES) / "python", "-I"]
        worker = Path(__file__).with_name("tracer_worker.py")
        subprocess.run([*python, worker, folder, str(agreement), str(seed)], check=True)
        return json.loads((folder / "answers.json").read_text())

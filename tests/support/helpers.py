"""Seeded recordings with known properties, and the command line in this process."""

import contextlib
import io
import json
import logging
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

import smallfirst as sf
from smallfirst.cli.main import main

SHARED = Path(__file__).parents[3] / "shared" / "data"
needs_shared_data = pytest.mark.skipif(not SHARED.is_dir(), reason=f"the public data sets are not in {SHARED}")
WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["transformers", "ctranslate2", "datasets"]))
class NoTorch:
    def find_spec(self, name, *_):
        if name == "torch":
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, NoTorch())
from smallfirst.cli.main import main
main()
"""


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def simulated(rows, seed=0, large=0.92, skill=1.0, small_cost=0.1):
    """The small model is right with the probability that it states, to the power `skill`."""
    random = np.random.default_rng(seed)
    lines = []
    for number in range(rows):
        sure, length = random.beta(2, 0.7), int(random.integers(1, 6))
        logprobs = (np.log(sure) * random.dirichlet(np.ones(length))).tolist()
        small = {"text": "s", "logprobs": logprobs, "quality": int(random.random() < sure**skill), "cost": small_cost}
        outputs = {"small": small, "large": {"text": "l", "quality": int(random.random() < large), "cost": 1.0}}
        lines.append({"id": f"q{number}", "prompt": f"question {seed}-{number}", "outputs": outputs})
    return lines


def imported(folder, lines, name="recording", **options):
    return sf.import_(write_lines(folder / f"{name}.jsonl", lines), folder / name, **options)


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


def cli(*arguments):
    out, err = io.StringIO(), io.StringIO()
    log = logging.getLogger("smallfirst")
    with (
        patch.object(sys, "argv", ["smallfirst", *map(str, arguments)]),
        patch.multiple(log, handlers=[], propagate=True),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as stopped,
    ):
        main()
    return Result(stopped.value.code or 0, out.getvalue(), err.getvalue())


def chat(text):
    return [{"role": "user", "content": text}]


def eventually(condition):
    """Wait for what another process does. On a busy machine, Ray's workers take over a minute to start."""
    deadline = time.monotonic() + 150
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)

"""BARGAIN (`bargain`), with a proxy whose answers and scores are given."""

import json
import subprocess

from benchmarks.common import environment

PACKAGES = ("bargain==0.1.3",)
WORKER = """
import json, sys
from BARGAIN import BARGAIN_A, Oracle, Proxy

guesses, scores, truth, target, seed = json.load(sys.stdin)

class Guessing(Proxy):
    def proxy_func(self, row):
        return guesses[int(row)], scores[int(row)]

class Knowing(Oracle):
    def oracle_func(self, row, guess):
        return guess == truth[int(row)], truth[int(row)]

method = BARGAIN_A(Guessing(verbose=False), Knowing(verbose=False), target, 0.1, verbose=False, seed=seed)
json.dump(method.process([str(row) for row in range(len(truth))], return_oracle_usage=True), sys.stdout)
"""


def bargain_answers(venv, guesses, scores, truth, target, seed):
    """Each row's answer, and whether the large model was asked for it."""
    given = json.dumps([guesses, scores, truth, target, seed])
    python = [environment(venv, PACKAGES) / "python", "-I", "-c", WORKER]
    return json.loads(subprocess.run(python, input=given, text=True, check=True, stdout=subprocess.PIPE).stdout)

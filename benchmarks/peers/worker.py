"""Runs the peers, in their own environment. It reads one JSON job from standard input, and writes one result."""

import json
import logging
import math
import sys

import numpy as np
from BARGAIN import BARGAIN_A, Oracle, Proxy
from cascadeflow.quality import QualityConfig
from cascadeflow.quality.confidence import ProductionConfidenceEstimator
from ucci import InfeasibleTargetError, UCCIRouter
from ucci.signal import uncertainty_from_logprobs


def confidence(rows):
    """cascadeflow's score."""
    estimate = ProductionConfidenceEstimator("vllm").estimate
    fields = ("text", "prompt", "logprobs", "tokens")
    return np.array(
        [estimate(*(row[name] for name in fields), 0, row["finish_reason"]).final_confidence for row in rows]
    )


def probability(rows):
    """The score that BARGAIN's own OpenAI proxy gives: that of the whole output."""
    return np.array([math.exp(sum(row["logprobs"])) for row in rows])


def ranking(rows, runs):
    """Each peer's scores for each run. UCCI's calibrated one comes from the other folds."""
    doubt = np.array([uncertainty_from_logprobs(row["logprobs"], row["runner_up_logprobs"]) for row in rows])
    errors, calibrated = 1 - np.array([row["small"] for row in rows]), []
    for folds in runs:
        calibrated.append(np.zeros(len(rows)))
        for fold in map(np.array, folds):
            calibrated[-1][fold] = -UCCIRouter().calibrate(doubt[~fold], errors[~fold]).error_probability(doubt[fold])
    found = {"cascadeflow": [confidence(rows)], "BARGAIN": [probability(rows)], "UCCI": calibrated}
    return {name: np.array(scores).tolist() for name, scores in (found | {"UCCI's margin": [-doubt]}).items()}


def promise(rows, samples, keep, alpha):
    """For each peer and sample, the rows of the population that it would defer."""
    sure, small, large = probability(rows), *(np.array([row[key] for row in rows]) for key in ("small", "large"))

    class Small(Proxy):
        def proxy_func(self, row):
            return rows[row]["text"], sure[row]

    class Large(Oracle):
        def oracle_func(self, row, answer):
            return answer == rows[row]["large_text"], rows[row]["large_text"]

    def ucci(sample):
        # The file has no runners-up, so the doubt that UCCI calibrates is 1 less the answer's probability.
        first, second = np.split(sample, [len(sample) * 3 // 5])
        router = UCCIRouter().calibrate(1 - sure[first], 1 - small[first])
        try:
            router.choose_threshold(1 - sure[second], small[second], large[second], keep * large[second].mean())
        except InfeasibleTargetError:
            return np.ones(len(rows), dtype=bool)
        return router.escalate(1 - sure)

    def bargain(sample, seed):
        # It answers the sample itself. Its threshold is the lowest score that it left to the small model.
        method = BARGAIN_A(Small(False, 1), Large(False, 1), keep, alpha, verbose=False, seed=seed)
        _, used = method.process(sample, return_oracle_usage=True)
        return sure < sure[sample][~np.array(used)].min(initial=np.inf)

    found = {
        "UCCI": [ucci(np.array(sample)) for sample in samples],
        "BARGAIN": [bargain(np.array(sample), seed) for seed, sample in enumerate(samples)],
        # It fits nothing. This is its default for a query of moderate difficulty.
        "cascadeflow": [confidence(rows) < QualityConfig.for_cascade().confidence_thresholds["moderate"]]
        * len(samples),
    }
    return {name: [np.flatnonzero(mask).tolist() for mask in masks] for name, masks in found.items()}


if __name__ == "__main__":
    logging.disable()
    job = json.load(sys.stdin)
    json.dump({"ranking": ranking, "promise": promise}[job.pop("job")](**job), sys.stdout)

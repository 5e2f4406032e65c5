"""The paper's features of an output (Language Model Cascades, appendix C)."""

import numpy as np

from smallfirst.core.arrays import Floats
from smallfirst.core.output_table import Outputs
from smallfirst.core.ragged import Ragged

LEVELS = (*(step / 100 for step in range(10)), *(step / 10 for step in range(1, 11)))


def quantile_features(outputs: Outputs) -> Floats:
    """Chow-Sum, Chow-Average and 20 quantiles."""
    logprobs = outputs.ragged("logprobs")
    return np.column_stack([logprobs.sum(), logprobs.mean(), logprobs.quantiles(LEVELS)])


def probabilities(outputs: Outputs) -> Ragged:
    logprobs = outputs.ragged("logprobs")
    return logprobs.like(np.exp(logprobs.values))


def margins(outputs: Outputs) -> Ragged:
    chosen = probabilities(outputs)
    return chosen.like(chosen.values - np.exp(outputs.ragged("runner_up_logprobs").values))


def spread(features: Floats) -> Floats:
    """Each column's deviation, or 1 where it is constant."""
    shifted = features - features[0]  # a constant column is then exactly zero, even in float32
    squares = np.einsum("ij,ij->j", shifted, shifted) / len(features)
    deviation = np.sqrt(np.maximum(squares - shifted.mean(axis=0) ** 2, 0))
    return np.asarray(np.where(deviation > 1e-6, deviation, 1.0))

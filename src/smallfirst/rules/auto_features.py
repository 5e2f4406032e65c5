"""All that an output tells for free, as features for `auto`. None of them reads the prompt."""

from collections.abc import Collection
from itertools import pairwise

import numpy as np

from smallfirst.core.arrays import Floats
from smallfirst.core.outputs import Outputs
from smallfirst.core.ragged import Ragged
from smallfirst.rules.features import margins, probabilities

OPTIONAL = ("text", "input_tokens", "finish_reason", "runner_up_logprobs", "entropies", "overlong")
LEVELS = (0.0, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8, 1.0)
MAX_ANSWER_LENGTH = 80


def features(outputs: Outputs, available: Collection[str]) -> Floats:
    """A column for each signal. The first two are Chow-Sum and Chow-Average."""
    logprobs = outputs.ragged("logprobs")
    length = logprobs.lengths.astype(np.float64)
    columns = [logprobs.sum(), logprobs.mean(), *logprobs.quantiles(LEVELS).T, *_ends(logprobs)]
    columns += [probabilities(outputs).mean(), length]
    if "input_tokens" in available:
        read = outputs.numbers("input_tokens")
        columns += [read, length / np.maximum(read, 1)]
    if "runner_up_logprobs" in available:
        lead = margins(outputs)
        columns += [lead.mean(), lead.quantiles([0])[:, 0], _ends(lead)[0]]
    if "entropies" in available:
        entropy = outputs.ragged("entropies")
        columns += [entropy.mean(), entropy.sum(), entropy.quantiles([1])[:, 0], _ends(entropy)[0]]
    if "finish_reason" in available:
        columns.append(np.array([reason == "length" for reason in outputs.values("finish_reason")], dtype=np.float64))
    if "overlong" in available:
        columns.append(outputs.numbers("overlong"))
    if "text" in available:
        columns.append(np.array([_repetition(text) for text in outputs.values("text")]))
    return np.column_stack(columns)


def _ends(values: Ragged) -> tuple[Floats, Floats]:
    return values.values[values.starts], values.values[values.starts + values.lengths - 1]


def _repetition(text: str) -> float:
    """The share of word pairs that stood earlier in the text too."""
    pairs = list(pairwise(text.split()))
    return 1 - len(set(pairs)) / len(pairs) if pairs else 0.0


def answers(outputs: Outputs) -> list[str]:
    return [text.strip().casefold()[:MAX_ANSWER_LENGTH] for text in outputs.values("text")]

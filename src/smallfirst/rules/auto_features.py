"""All that an output tells for free, as features for `auto`. None of them reads the input."""

import math
import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np

from smallfirst.core.arrays import Floats, Ints
from smallfirst.core.hashing import digest
from smallfirst.core.output_table import Outputs
from smallfirst.core.ragged import Ragged
from smallfirst.rules.answer_similarity import answers_of
from smallfirst.rules.output_features import margins, probabilities

OPTIONAL = ("text", "input_tokens", "finish_reason", "runner_up_logprobs", "entropies", "overlong")
LEVELS = (0.0, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8, 1.0)
MAX_ANSWER_LENGTH = 80
COMPOSITION_LENGTH = 400  # characters
_WORD = re.compile(r"[^\W\d_]+")
_DIGIT = re.compile(r"\d")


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
    words = text.split()
    return 0.0 if len(set(words)) == len(words) else 1 - len(set(pairwise(words))) / (len(words) - 1)


def answer_features(
    outputs: Outputs, available: Collection[str], known_answers: Sequence[str], known_forms: Sequence[str]
) -> Floats:
    """For outputs without log-probs. The first two say how usual the answer and its form are."""
    texts = answers_of(outputs)
    composition = {text: _composition(text) for text in set(texts)}
    columns = [
        -np.log1p(places(answers_and_calls(outputs), known_answers)),
        -np.log1p(places(forms(outputs), known_forms)),
        np.log1p(characters(outputs)),
        outputs.equals("finish_reason", "length").astype(np.float64),
        *np.array([composition[text] for text in texts]).T,
    ]
    if "input_tokens" in available:
        columns.append(outputs.numbers("input_tokens"))
    return np.column_stack(columns)


def _composition(text: str) -> tuple[float, ...]:
    start = text[:COMPOSITION_LENGTH]
    shares = [sum(map(kind, start)) / max(len(start), 1) for kind in (str.isdigit, str.isupper, str.isalpha)]
    return (math.log1p(len(text.split())), math.log1p(text.count("\n")), _repetition(text), *shares)


def characters(outputs: Outputs) -> Floats:
    return np.array([len(text) for text in answers_of(outputs)], dtype=np.float64)


def places(texts: Sequence[str], known: Sequence[str]) -> Ints:
    """Where each text stands among the known ones. Any other stands after them all."""
    index = {text: place for place, text in enumerate(known)}
    return np.array([index.get(text, len(known)) for text in texts], dtype=np.int64)


def answers(outputs: Outputs) -> list[str]:
    """As hashes, since a rule is saved with the common ones, and one of those may be someone's own."""
    return list(map(_hashed, outputs.values("text")))


def answers_and_calls(outputs: Outputs) -> list[str]:
    return list(map(_hashed, answers_of(outputs)))


@lru_cache(maxsize=4096)
def _hashed(answer: str) -> str:
    return digest(answer.strip().casefold()[:MAX_ANSWER_LENGTH])[:12]


def whole_answers(outputs: Outputs) -> list[str]:
    """In plain text, by which a user gives a label a threshold of its own."""
    return [text.strip().casefold()[:MAX_ANSWER_LENGTH] for text in answers_of(outputs)]


def forms(outputs: Outputs) -> list[str]:
    """Each answer's pattern, in which every digit is 9 and every word is A or a: "Order #4417" is "a #9999"."""
    return [_form(text.strip()[:MAX_ANSWER_LENGTH]) for text in answers_of(outputs)]


@lru_cache(maxsize=4096)
def _form(text: str) -> str:
    return _DIGIT.sub("9", _WORD.sub(lambda word: "A" if word[0].isupper() else "a", text))

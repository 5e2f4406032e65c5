"""A request's decoding settings: the fields that change what a model writes, or how sure it is."""

import json
from collections.abc import Mapping
from typing import Any

from smallfirst.core.hashing import digest
from smallfirst.core.messages import Json

# Each with the value that changes nothing.
NEUTRAL: Json = {
    **dict.fromkeys(("temperature", "frequency_penalty", "presence_penalty", "min_p"), 0),
    **dict.fromkeys(("top_p", "n", "best_of", "repetition_penalty", "repeat_penalty"), 1),
    **dict.fromkeys(("top_k", "logit_bias", "stop", "reasoning_effort", "verbosity", "echo", "suffix", "audio"), None),
    **dict.fromkeys(("grammar", "structured_outputs", "chat_template_kwargs", "functions", "prompt", "language"), None),
    "tool_choice": "auto",
    "response_format": "json",  # of a transcription
}
NAMES = frozenset({*NEUTRAL, "max_tokens"})
FREE_TEXT = ("prompt", "suffix")
LABEL_TOKENS = 16  # a limit this low is a way to ask for a label
MAX_STORED = 60  # characters


def changes(settings: Mapping[str, Any]) -> Json:
    """Those that depart from greedy decoding. The limit on tokens changes nothing but where an output ends."""
    return {name: value for name, value in settings.items() if value and value != NEUTRAL.get(name, value)}


def kind_of(settings: Mapping[str, Any]) -> Json:
    """The changes without the client's texts, which is how a cascade remembers those that it was fitted for."""
    return {
        name: True if name in FREE_TEXT else value if len(json.dumps(value)) <= MAX_STORED else digest(value)
        for name, value in changes(settings).items()
    }


def without_texts(settings: Mapping[str, Any]) -> Json:
    """Without those that are part of one request's input."""
    return {name: value for name, value in settings.items() if name not in FREE_TEXT}


def problem_with(settings: Mapping[str, Any]) -> tuple[str, str] | None:
    """The first setting that smallfirst reads and cannot use, and what it must be."""
    for name in ("max_tokens", "n"):
        value = settings.get(name, 1)
        if type(value) is not int or value < 1:
            return name, "a whole number"
    stop = settings.get("stop", "")
    if not isinstance(stop, str) and not (isinstance(stop, list) and all(isinstance(text, str) for text in stop)):
        return "stop", "a text or a list of texts"
    return None

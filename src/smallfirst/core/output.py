"""One model's answer to one example."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

ROUNDING = 1e-5  # servers report log-probs this far above zero for a certain token
FLOOR = -100.0  # stands for a marker such as -9999, which servers give for a token that they did not measure


@dataclass(slots=True)
class Output:
    """A text with its signals and cost. What the engine did not give is None, and is never estimated."""

    text: str | None = None
    logprobs: Sequence[float] | None = None
    tokens: Sequence[str] | None = None
    runner_up_logprobs: Sequence[float] | None = None
    entropies: Sequence[float] | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    seconds: float | None = None
    cost: float | None = None  # money
    finish_reason: str | None = None
    tool_calls: list[Any] | None = None
    error: str | None = None
    fault: str | None = None  # what kind of thing broke its signal or its server; counted, and not stored

    decoder_embedding: Sequence[float] | None = None  # the last layer, averaged over the output
    encoder_embedding: Sequence[float] | None = None  # the same for the encoder, where there is one
    first_embedding: Sequence[float] | None = None  # the first output position after the first decoder layer
    start_seconds: float | None = None  # the part of `seconds` that produced `first_embedding`

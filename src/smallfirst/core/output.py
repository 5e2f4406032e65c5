"""One model's answer to one request."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from smallfirst.core.messages import Json
from smallfirst.core.request import Request

ROUNDING = 1e-5  # servers report log-probs this far above zero for a certain token
FLOOR = -100.0  # stands for a marker such as -9999, which servers give for a token that they did not measure
PER_TOKEN = ("logprobs", "tokens", "runner_up_logprobs", "entropies")


@dataclass(frozen=True, slots=True)
class Failure:
    """Why a server gave no output. `reason` is ours, and `detail` the server's, which may quote the input."""

    reason: str
    status: int | None = None  # HTTP's for what is meant, such as 402 for an empty account that came as a 400
    detail: str = ""
    code: str | None = None
    param: str | None = None
    retry_headers: Mapping[str, str] = field(default_factory=dict)  # whether and when to try again
    reached: bool = True  # whether the model saw the input, which may then be the cause
    request_id: str | None = None

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}" if self.detail else self.reason

    @property
    def blames_input(self) -> bool:
        return self.status in (400, 413, 422)

    @property
    def blames_setup(self) -> bool:
        """A key, an account or a name, which trying again cannot mend."""
        return self.status in (401, 402, 403, 404)


@dataclass(frozen=True, slots=True)
class Delta:
    """The next piece of an output that is streamed."""

    text: str
    finish_reason: str | None = None
    original: Json | None = None  # the server's own event, where the client speaks its protocol
    request_id: str | None = None  # the server's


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
    fault: str | None = None  # what kind of thing broke its signal, its answer or its server

    decoder_embedding: Sequence[float] | None = None  # the last layer, averaged over the output
    encoder_embedding: Sequence[float] | None = None  # the same for the encoder, where there is one
    first_embedding: Sequence[float] | None = None  # the first output position after the first decoder layer
    start_seconds: float | None = None  # the part of `seconds` that produced `first_embedding`
    overlong: bool | None = None  # whether the model read only a part of the input, where it can do so
    cues: list[Json] | None = None  # of speech: each phrase's `start` and `end` in seconds, and its `text`

    cached_tokens: int | None = None  # the part of `input_tokens` that was read from the server's cache
    cache_write_tokens: int | None = None  # and the part that was written to it
    cache_write_1h_tokens: int | None = None  # the part of those that is kept for an hour, which costs more
    service_tier: str | None = None  # as the reply names it, unless that is the standard one
    called_at: float | None = None  # Unix time, since some prices follow the time of day
    shared_seconds: float | None = None  # its share of the wall time among calls side by side, which `per_hour` prices

    # What was paid for after the answer. Costs are in money.
    samples: Sequence[str] | None = None  # further answers to the same request
    sample_cost: float | None = None  # of each
    sample_seconds: float | None = None
    sample_setup_cost: float | None = None  # paid once, however many are drawn
    sample_setup_seconds: float | None = None
    verdict: float | None = None  # a verifier's: from 0 for a sure no to 1 for a sure yes
    verdict_cost: float | None = None
    verdict_seconds: float | None = None

    # These are not stored.
    other_choices: "Sequence[Output]" = ()  # of a request for several
    from_cache: bool = False  # and so nothing was paid for it this time
    copied: Sequence[str] = ()  # the parts of the request that a student took its values from
    failure: Failure | None = None
    version: str | None = None  # the model's name, as its server gave it
    request_id: str | None = None  # the server's
    waited_seconds: float = 0.0  # before the last try began, which is no part of `seconds`
    thinking_tokens: int | None = None  # the part of `output_tokens` that the server says was reasoning
    thought: bool = False  # whether the model reasoned before its answer
    timeouts: int = 0  # tries that a server may have worked on, and billed, without replying
    reply: Json | None = None  # the server's own, where the client speaks its protocol
    request: Request | None = None  # for a rule that needs it
    earlier: "Mapping[str, Output] | None" = None  # likewise: the outputs of the stages before, by model

    @property
    def was_turned_away(self) -> bool:
        """As by a rate limit. That says nothing of the model or the input, so it is never recorded."""
        return bool(self.failure and not self.failure.reached and not self.failure.blames_input)


def valid_json(text: str | None, tool_calls: Sequence[Any] | None) -> bool:
    """Whether the tool calls' arguments parse, or the text where there are none."""
    try:
        arguments = [call["function"]["arguments"] or "{}" for call in tool_calls or () if "function" in call]
        for written in arguments if tool_calls else [text or ""]:
            if not isinstance(written, dict):
                json.loads(written, parse_constant=int)  # NaN is not JSON
    except (ValueError, LookupError, TypeError, RecursionError):
        return False
    return True

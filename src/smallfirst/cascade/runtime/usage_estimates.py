"""The tokens of a call that a server may bill without reporting them: it timed out, broke off, or its client left."""

from collections import deque
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from smallfirst.core.model_signature import Signature
from smallfirst.core.output import Output
from smallfirst.core.request import Request
from smallfirst.core.spending import TIER_FIELDS, most_tokens

REMEMBERED = 256  # calls
NEIGHBOURS = 8


class _Usage(NamedTuple):
    input_characters: int
    input_tokens: int
    cached_tokens: int
    output_characters: int
    output_tokens: int


class RecentUsage:
    """One model's latest calls on one task. Those whose inputs are nearest in length stand for an unreported one."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._calls: deque[_Usage] = deque(maxlen=REMEMBERED)
        self._default_tier: str | None = None  # an account may have a dearer one

    def add(self, request: Request, output: Output) -> None:
        if output.input_tokens is None or output.output_tokens is None:
            return
        read = _characters(request), output.input_tokens, output.cached_tokens or 0
        self._calls.append(_Usage(*read, len(output.text or ""), output.output_tokens))
        if not self._asked_tier(request):
            self._default_tier = output.service_tier

    def estimated(self, request: Request, output: Output, streamed: int) -> Output:
        """`output` with those tokens added. `streamed` characters had come. With nothing to go by, the worst case."""
        size = _characters(request)
        near = sorted(self._calls, key=lambda call: abs(call.input_characters - size))[:NEIGHBOURS]
        read: float
        written: float
        read, written = most_tokens(request, self._signature)
        cached = 0.0
        if near:
            usual = _Usage(*map(sum, zip(*near, strict=True)))
            read = usual.input_tokens * (size / usual.input_characters if usual.input_characters else 1 / len(near))
            cached = read * usual.cached_tokens / max(usual.input_tokens, 1)
            written = min(written, fmean(call.output_tokens for call in near))
            if streamed and usual.output_characters:
                written = streamed * usual.output_tokens / usual.output_characters
        return replace(
            output,
            input_tokens=round(read) + (output.input_tokens or 0),
            cached_tokens=round(cached) + (output.cached_tokens or 0),
            output_tokens=round(written) + (output.output_tokens or 0),
            service_tier=self._asked_tier(request) or self._default_tier,
        )

    def _asked_tier(self, request: Request) -> str | None:
        original = request.original
        places = (self._signature.extra, (original.body or original.fields) if original else {})
        asked = (place.get(name) for place in places for name in TIER_FIELDS)
        return next((tier for tier in asked if isinstance(tier, str) and tier != "auto"), None)


def _characters(request: Request) -> int:
    return len(request.prompt or "") + sum(len(message.text or "") for message in request.messages or ())

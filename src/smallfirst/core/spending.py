"""What a command has paid, and how much more it may ask for."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from smallfirst.core.audio_spans import file_and_span
from smallfirst.core.errors import SmallfirstError
from smallfirst.core.messages import Json
from smallfirst.core.model_signature import Signature
from smallfirst.core.money_formatting import format_money
from smallfirst.core.output import Output
from smallfirst.core.prices import Prices, output_costs
from smallfirst.core.request import Request

TEMPLATE_TOKENS = 64  # what a chat template may add, beyond the keys and quotes of the messages
ATTACHMENT_TOKENS = 50_000  # more than any provider bills for an image
AUDIO_BYTES_PER_TOKEN = 20  # speech at 6 kbit/s and 32 tokens a second has 23
AUDIO_TOKENS_PER_SECOND = 50
UNLIMITED_TOKENS = 4096  # stands for an output without a limit
TIER_FIELDS = ("service_tier", "speed")


def most_tokens(request: Request, signature: Signature) -> tuple[int, int]:
    """The most that a call can read and write. No token of text is shorter than a byte."""
    limit = min(filter(None, (request.max_tokens, signature.decoding.max_new_tokens)), default=UNLIMITED_TOKENS)
    limit += signature.decoding.thinking_tokens or 0
    if request.audio:
        path, span = file_and_span(request.audio)
        heard = path.stat().st_size // AUDIO_BYTES_PER_TOKEN if path.is_file() else 0
        heard = math.ceil((span.end - span.start) * AUDIO_TOKENS_PER_SECOND) if span else heard
        return heard, max(heard, limit)
    text = json.dumps(
        [signature.system, signature.decoding.choices, *request.stored_input().values()], ensure_ascii=False
    )
    parts = (part for turn in request.messages or () if isinstance(turn.content, tuple) for part in turn.content)
    attached = ATTACHMENT_TOKENS * sum(part.text is None for part in parts)
    choices = request.settings.get("n") or signature.extra.get("n")
    read = len(text.encode(errors="replace")) + attached + TEMPLATE_TOKENS
    return read, limit * (choices if isinstance(choices, int) else 1)


def worst_cost(request: Request, signature: Signature, prices: Prices, seen_tiers: Iterable[str] = ()) -> float:
    """Of its tokens, in the dearest tier that it may run in. Time has no bound."""
    read, written = most_tokens(request, signature)
    original = request.original
    asked: Json = ((original.body or original.fields) if original else {}) | signature.extra
    tiers = {None, *seen_tiers, *(asked[name] for name in TIER_FIELDS if isinstance(asked.get(name), str))}
    hour = read if '"ttl": "1h"' in json.dumps(asked) else None
    ways = (
        Output(input_tokens=read, output_tokens=written, seconds=0.0, service_tier=tier, **cache)
        for tier in tiers
        for cache in list[Json](({}, {"cache_write_tokens": read, "cache_write_1h_tokens": hour}))
    )
    return float(output_costs(list(ways), "money", prices).max())


def charge_timeouts(output: Output, request: Request, signature: Signature, prices: Prices | None) -> None:
    """A server may finish and bill a call that it did not answer in time, so that counts at its worst."""
    if output.timeouts and prices:
        known = np.nan_to_num(output_costs([output], "money", prices)[0])
        output.cost = float(known) + output.timeouts * worst_cost(request, signature, prices)


@dataclass
class Spending:
    limit: float | None = None
    total: float = 0.0
    unaffordable: float = 0.0  # the worst case of the latest call that did not fit
    on_verdict: Callable[[Output, Prices | None], object] | None = None  # is told each call of a judge
    on_spend: Callable[[float], object] | None = None  # is told the cost of every call

    def __post_init__(self) -> None:
        if self.limit is not None and not self.limit > 0:
            raise SmallfirstError(f"--max-spend is {self.limit:g}. Give an amount in US dollars above 0.")

    @property
    def stopped(self) -> bool:
        return self.unaffordable > 0

    def __str__(self) -> str:
        return f"spent {format_money(self.total)}" + ("" if self.limit is None else f" of {format_money(self.limit)}")


@dataclass
class Account:
    """One model's part in a command's spending."""

    spending: Spending
    model: str
    signature: Signature
    prices: Prices | None
    # The highest cost so far for each token that a call could have used. It covers time, and hidden prompts.
    _rate: float | None = None
    _tiers: set[str] = field(default_factory=set)  # an account may have a dearer one as its default

    def add(self, request: Request, output: Output) -> None:
        if not self.prices:
            return
        charge_timeouts(output, request, self.signature, self.prices)
        self._tiers.update(filter(None, [output.service_tier]))
        cost = float(output_costs([output], "money", self.prices)[0])
        if math.isnan(cost) and self.spending.limit is not None:
            raise SmallfirstError(f"{self.model} reports no usage, so --max-spend cannot count it. Price it per_hour.")
        self.spending.total += 0.0 if math.isnan(cost) else cost
        if self.spending.on_spend and cost > 0:
            self.spending.on_spend(cost)
        if not output.error and self.spending.limit is not None:
            self._rate = max(self._rate or 0.0, cost / sum(most_tokens(request, self.signature)))

    def affordable(self, requests: Sequence[Request]) -> int:
        """How many of these may be sent now, in order, with the worst case of each set aside."""
        if self.spending.limit is None or not self.prices:
            return len(requests)
        left = self.spending.limit - self.spending.total
        if self.prices.per_hour:
            left /= 2  # a call may take longer than any before it
        allowed = 0
        for request in requests[:1] if self._rate is None else requests:
            by_rate = (self._rate or 0.0) * sum(most_tokens(request, self.signature))
            worst = max(worst_cost(request, self.signature, self.prices, self._tiers), by_rate)
            if (left := left - worst) < 0:
                if not allowed:
                    self.spending.unaffordable = worst or -left
                break
            allowed += 1
        return allowed

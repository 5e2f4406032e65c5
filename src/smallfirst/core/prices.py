"""What a model costs in money."""

from collections.abc import Callable, Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from smallfirst.core.arrays import Floats, Mask
from smallfirst.core.files import Stored
from smallfirst.core.output import Output

CostUnit = Literal["money", "seconds"]
Price = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Numbers = Callable[[str], Floats]  # a field of some outputs, so that a recording and a live run count in one way

# What the providers charge, for prices that do not say.
TIER_FACTORS = {"flex": 0.5, "priority": 2.0, "fast": 2.0}
HOUR_CACHE_FACTOR = 2.0  # of the price of input


class TokenPrices(Stored):
    """Cached tokens are a part of the input, and cost as much as the rest unless they have a price."""

    per_million_input_tokens: Price = 0.0
    per_million_output_tokens: Price = 0.0
    per_million_cached_tokens: Price | None = None
    per_million_cache_write_tokens: Price | None = None
    per_million_cache_write_1h_tokens: Price | None = None

    def of_tokens(self, used: Numbers) -> Floats:
        read = used("input_tokens")
        rate = self.per_million_input_tokens / 1e6
        cost = _priced(read, rate) + _priced(used("output_tokens"), self.per_million_output_tokens / 1e6)
        for_an_hour = np.fmax(used("cache_write_1h_tokens"), 0)
        stated = self.per_million_cache_write_1h_tokens
        parts = (
            (used("cached_tokens"), self.per_million_cached_tokens),
            (for_an_hour, HOUR_CACHE_FACTOR * self.per_million_input_tokens if stated is None else stated),
            (used("cache_write_tokens") - for_an_hour, self.per_million_cache_write_tokens),
        )
        for amount, price in parts:
            if price is not None and (amount > 0).any():
                part = np.minimum(np.fmax(amount, 0), read)
                cost = cost + part * (price / 1e6 - rate)
                read = read - part
        return cost


class LongInput(Stored):
    """The prices of a whole request that has more than `above` input tokens."""

    above: Annotated[int, Field(ge=0)]
    prices: TokenPrices


class Rates(TokenPrices):
    long_input: LongInput | None = None

    def of_tokens(self, used: Numbers) -> Floats:
        cost = super().of_tokens(used)
        if not self.long_input:
            return cost
        return np.where(used("input_tokens") > self.long_input.above, self.long_input.prices.of_tokens(used), cost)


class OffPeak(Stored):
    """The prices between two hours of each day, in UTC. They may span midnight."""

    start: Annotated[float, Field(ge=0, le=24)]
    end: Annotated[float, Field(ge=0, le=24)]
    prices: Rates

    def covers(self, times: Floats) -> Mask:
        hours = times / 3600 % 24
        begun, ended = hours >= self.start, hours >= self.end
        return np.asarray((times > 0) & (begun & ~ended if self.start <= self.end else begun | ~ended))


class Prices(Rates):
    """Prices for tokens, for time, for each answer, or for several of those."""

    per_hour: Price = 0.0
    per_answer: Price | None = None
    tiers: dict[str, Rates] | None = None  # by service tier; without them, `TIER_FACTORS`
    off_peak: tuple[OffPeak, ...] = ()

    def of(self, used: Numbers, tiers: Sequence[str | None] = ()) -> Floats:
        """NaN where an amount that has a price is unknown. `tiers` has each output's service tier."""
        cost = self.of_tokens(used)
        for hours in self.off_peak:
            cost = np.where(hours.covers(used("called_at")), hours.prices.of_tokens(used), cost)
        for tier in set(TIER_FACTORS if self.tiers is None else self.tiers).intersection(tiers):
            own = cost * TIER_FACTORS[tier] if self.tiers is None else self.tiers[tier].of_tokens(used)
            cost = np.where([given == tier for given in tiers], own, cost)
        cost = cost + self.per_answer if self.per_answer else cost
        if not self.per_hour:
            return cost
        shared = used("shared_seconds")
        return cost + np.where(shared > 0, shared, used("seconds")) * (self.per_hour / 3600)


def _priced(amounts: Floats, rate: float) -> Floats:
    return amounts * rate if rate else np.zeros(len(amounts))


def costs_of(
    numbers: Numbers, failed: Mask, unit: CostUnit, prices: Prices | None, tiers: Sequence[str | None]
) -> Floats:
    """Each output's cost, or NaN where it is unknown. A failed call costs what it is known to have used."""
    any_failed = failed.any()

    def used(name: str) -> Floats:
        amounts = numbers(name)
        return np.where(failed, np.nan_to_num(amounts), amounts) if any_failed else amounts

    if unit == "seconds" or not prices:
        return used("seconds" if unit == "seconds" else "cost")
    costs = numbers("cost")
    return np.where(np.isnan(costs), prices.of(used, tiers), costs)


def output_costs(outputs: Sequence[Output], unit: CostUnit, prices: Prices | None) -> Floats:
    def numbers(name: str) -> Floats:
        return np.array([getattr(output, name) for output in outputs], dtype=np.float64)

    failed = np.array([output.error is not None for output in outputs], dtype=bool)
    return costs_of(numbers, failed, unit, prices, [output.service_tier for output in outputs])

"""What a model costs in money."""

from collections.abc import Callable, Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from smallfirst.core.arrays import Floats, Mask
from smallfirst.core.files import UNLESS_UNSET, Stored
from smallfirst.core.output import Output

CostUnit = Literal["money", "seconds"]
Price = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Numbers = Callable[[str], Floats]  # a field of some outputs, so that a recording and a live run count in one way


class TokenPrices(Stored):
    """Cached tokens are a part of the input, and cost as much as the rest unless they have a price."""

    per_million_input_tokens: Price = 0.0
    per_million_output_tokens: Price = 0.0
    per_million_cached_tokens: Annotated[Price | None, UNLESS_UNSET] = None
    per_million_cache_write_tokens: Annotated[Price | None, UNLESS_UNSET] = None

    def of_tokens(self, used: Numbers) -> Floats:
        read = used("input_tokens")
        rate = self.per_million_input_tokens / 1e6
        cost = _priced(read, rate) + _priced(used("output_tokens"), self.per_million_output_tokens / 1e6)
        for name in ("cached_tokens", "cache_write_tokens"):
            if (price := getattr(self, f"per_million_{name}")) is not None:
                part = np.minimum(np.nan_to_num(used(name)), read)
                cost = cost + part * (price / 1e6 - rate)
                read = read - part
        return cost


class LongInput(Stored):
    """The prices of a whole request that has more than `above` input tokens."""

    above: Annotated[int, Field(ge=0)]
    prices: TokenPrices


class Prices(TokenPrices):
    """Prices for tokens, for time, for each answer, or for several of those."""

    per_hour: Price = 0.0
    per_answer: Annotated[Price | None, UNLESS_UNSET] = None
    long_input: Annotated[LongInput | None, UNLESS_UNSET] = None

    def of(self, used: Numbers) -> Floats:
        """NaN where an amount that has a price is unknown."""
        cost = self.of_tokens(used)
        if self.long_input:
            cost = np.where(used("input_tokens") > self.long_input.above, self.long_input.prices.of_tokens(used), cost)
        cost = cost + self.per_answer if self.per_answer else cost
        return cost + _priced(used("seconds"), self.per_hour / 3600) if self.per_hour else cost


def _priced(amounts: Floats, rate: float) -> Floats:
    return amounts * rate if rate else np.zeros(len(amounts))


def costs_of(numbers: Numbers, failed: Mask, unit: CostUnit, prices: Prices | None) -> Floats:
    """Each output's cost, or NaN where it is unknown. A failed call costs what it is known to have used."""
    any_failed = failed.any()

    def used(name: str) -> Floats:
        amounts = numbers(name)
        return np.where(failed, np.nan_to_num(amounts), amounts) if any_failed else amounts

    if unit == "seconds" or not prices:
        return used("seconds" if unit == "seconds" else "cost")
    costs = numbers("cost")
    return np.where(np.isnan(costs), prices.of(used), costs)


def output_costs(outputs: Sequence[Output], unit: CostUnit, prices: Prices | None) -> Floats:
    def numbers(name: str) -> Floats:
        return np.array([getattr(output, name) for output in outputs], dtype=np.float64)

    return costs_of(numbers, np.array([output.error is not None for output in outputs], dtype=bool), unit, prices)


def format_cost(cost: float, unit: CostUnit) -> str:
    """The mean cost of one example, in a unit that people can read."""
    if unit == "seconds":
        return f"{cost:.3g} s" if cost >= 0.9995 else f"{cost * 1000:.3g} ms"
    return f"{cost * 1000:,.0f} per 1,000" if cost >= 0.9995 else f"{cost * 1000:.3g} per 1,000"


def format_total(cost: float, unit: CostUnit | None) -> str:
    """The cost of many examples."""
    return f"{format_amount(cost / 3600)} hours" if unit == "seconds" else format_amount(cost)


def format_amount(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.2f}" if abs(value) >= 0.1 else f"{value:.2g}"

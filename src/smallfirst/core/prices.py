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


class Prices(Stored):
    """Prices for tokens, for time, or for both."""

    per_million_input_tokens: Price = 0.0
    per_million_output_tokens: Price = 0.0
    per_hour: Price = 0.0

    def of(self, input_tokens: Floats, output_tokens: Floats, seconds: Floats) -> Floats:
        """NaN where an amount that has a price is unknown."""
        rates = self.per_million_input_tokens / 1e6, self.per_million_output_tokens / 1e6, self.per_hour / 3600
        priced = (used * rate for used, rate in zip((input_tokens, output_tokens, seconds), rates, strict=True) if rate)
        return sum(priced, np.zeros_like(seconds))


def costs_of(numbers: Callable[[str], Floats], failed: Mask, unit: CostUnit, prices: Prices | None) -> Floats:
    """Each output's cost, or NaN where it is unknown. A failed call costs what it is known to have used.

    `numbers` gives a field of the outputs, so that a recording and a live run count in one way.
    """
    costs = numbers("seconds" if unit == "seconds" else "cost")
    any_failed = failed.any()
    if unit == "money" and prices:
        used = [numbers(name) for name in ("input_tokens", "output_tokens", "seconds")]
        used = [np.where(failed, np.nan_to_num(amounts), amounts) for amounts in used] if any_failed else used
        costs = np.where(np.isnan(costs), prices.of(*used), costs)
    return np.where(failed, np.nan_to_num(costs), costs) if any_failed else costs


def output_costs(outputs: Sequence[Output], unit: CostUnit, prices: Prices | None) -> Floats:
    def numbers(name: str) -> Floats:
        return np.array([getattr(output, name) for output in outputs], dtype=np.float64)

    return costs_of(numbers, np.array([output.error is not None for output in outputs], dtype=bool), unit, prices)


def format_cost(cost: float, unit: CostUnit) -> str:
    """The mean cost of one example, in a unit that people can read."""
    if unit == "seconds":
        return f"{cost:.3g} s" if cost >= 0.9995 else f"{cost * 1000:.3g} ms"
    return f"{cost * 1000:,.0f} per 1,000" if cost >= 0.9995 else f"{cost * 1000:.3g} per 1,000"

"""What a model costs in money."""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from smallfirst.core.arrays import Floats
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

    def of_one(self, output: Output) -> float:
        """A failed call costs what it is known to have used."""
        used = np.array([[output.input_tokens], [output.output_tokens], [output.seconds]], dtype=np.float64)
        return float(self.of(*np.nan_to_num(used, nan=0 if output.error else np.nan))[0])


def format_cost(cost: float, unit: CostUnit) -> str:
    """The mean cost of one example, in a unit that people can read."""
    if unit == "seconds":
        return f"{cost:.3g} s" if cost >= 0.9995 else f"{cost * 1000:.3g} ms"
    return f"{cost * 1000:,.0f} per 1,000" if cost >= 0.9995 else f"{cost * 1000:.3g} per 1,000"

"""What a model costs in money."""

from typing import Annotated, Literal

from pydantic import Field

from smallfirst.core.arrays import Floats
from smallfirst.core.files import Stored

CostUnit = Literal["money", "seconds"]
Price = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Prices(Stored):
    """Prices for tokens, for time, or for both."""

    per_million_input_tokens: Price = 0.0
    per_million_output_tokens: Price = 0.0
    per_hour: Price = 0.0

    def of(self, input_tokens: Floats, output_tokens: Floats, seconds: Floats) -> Floats:
        tokens = input_tokens * self.per_million_input_tokens + output_tokens * self.per_million_output_tokens
        return tokens / 1e6 + seconds * self.per_hour / 3600


def format_cost(cost: float, unit: CostUnit) -> str:
    """The mean cost of one example, in a unit that people can read."""
    if unit == "seconds":
        return f"{cost:.3g} s" if cost >= 0.9995 else f"{cost * 1000:.3g} ms"
    return f"{cost * 1000:,.0f} per 1,000" if cost >= 0.9995 else f"{cost * 1000:.3g} per 1,000"

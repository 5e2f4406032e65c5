"""What a command has paid, and how much more it may ask for."""

import math
from dataclasses import dataclass, field

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.output import Output
from smallfirst.core.prices import Prices


@dataclass
class Spending:
    limit: float | None = None
    total: float = 0.0
    stopped: bool = False
    _dearest: dict[str, float] = field(default_factory=dict)

    def add(self, model: str, prices: Prices | None, output: Output) -> None:
        cost = prices.of_one(output) if prices else 0.0
        if math.isnan(cost) and self.limit is not None:
            raise SmallfirstError(f"{model} reports no usage, so --max-spend cannot count it. Price it per_hour.")
        self.total += 0.0 if math.isnan(cost) else cost
        if not output.error:
            self._dearest[model] = max(self._dearest.get(model, 0.0), cost)

    def allows(self, model: str, prices: Prices | None, wanted: int) -> int:
        """How many outputs to ask for now: as many as half of what is left would buy at the highest cost so far."""
        if self.limit is None or not prices or self._dearest.get(model) == 0:
            return wanted
        left, dearest = self.limit - self.total, self._dearest.get(model)
        if left <= 0 or left < (dearest or 0):
            self.stopped = True
            return 0
        return min(wanted, max(1, int(left / dearest / 2))) if dearest else 1

    def __str__(self) -> str:
        return f"spent {self.total:,.4g}" + ("" if self.limit is None else f" of {self.limit:g}")

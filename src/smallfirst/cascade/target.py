"""What a cascade is fitted to."""

from typing import Literal

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.files import Stored
from smallfirst.core.text import percent

Kind = Literal["keep", "max-drop", "budget", "defer"]

DEFAULT_KEEP = 0.95
_EXAMPLES = {"keep": "0.95 for 95%", "max-drop": "0.01", "budget": "0.5 for half the cost", "defer": "0.3 for 30%"}


class Target(Stored):
    """A promise about quality (`keep`, `max-drop`), or a limit on cost (`budget`, `defer`), which has no confidence."""

    kind: Kind
    value: float
    confidence: float | None = None

    @classmethod
    def of(
        cls, keep: float | None, max_drop: float | None, budget: float | None, defer: float | None, confidence: float
    ) -> "Target":
        options: dict[Kind, float | None] = {"keep": keep, "max-drop": max_drop, "budget": budget, "defer": defer}
        given = [(kind, value) for kind, value in options.items() if value is not None] or [("keep", DEFAULT_KEEP)]
        if len(given) > 1:
            raise SmallfirstError(f"--{given[0][0]} and --{given[1][0]} are different targets. Give only one.")
        kind, value = given[0]
        valid = {
            "keep": 0 < value <= 1,
            "max-drop": 0 <= value < 1,
            "budget": 0 < value <= 10,
            "defer": 0 <= value <= 1,
        }
        if not valid[kind]:
            raise SmallfirstError(f"--{kind} is {value:g}. Give a share between 0 and 1, such as {_EXAMPLES[kind]}.")
        if not 0 < confidence < 1:
            raise SmallfirstError(f"--confidence is {confidence:g}. Give a probability between 0 and 1, such as 0.9.")
        return cls(kind=kind, value=value, confidence=confidence if kind in ("keep", "max-drop") else None)

    @property
    def factor(self) -> float:
        """The promise is: quality >= factor * the last model's quality - allowance."""
        return self.value if self.kind == "keep" else 1.0

    @property
    def allowance(self) -> float:
        return self.value if self.kind == "max-drop" else 0.0

    def promise(self, large: str, agreement_with: str | None) -> str:
        if agreement_with == large:
            return f"at least {percent(self.factor - self.allowance)} agreement with {large}"
        measure = f"agreement with {agreement_with} that {large} has" if agreement_with else f"quality of {large}"
        if self.kind == "keep":
            return f"at least {percent(self.value)} of the {measure}"
        return f"the {measure}, less {self.value:g} at most"

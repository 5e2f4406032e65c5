"""What a cascade is fitted to."""

from collections.abc import Mapping, Sequence
from typing import Literal

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.files import Stored
from smallfirst.core.formatting import percent
from smallfirst.data.row import as_number, as_text
from smallfirst.task.answer_types import gives_partial_credit, measure_against

Kind = Literal["keep", "max-drop", "budget", "defer"]

DEFAULT_KEEP = 0.95
_EXAMPLES = {"keep": "0.95 for 95%", "max-drop": "0.01", "budget": "0.5 for half the cost", "defer": "0.3 for 30%"}


class Floor(Stored):
    """The least recall or precision of one label."""

    measure: Literal["recall", "precision"]
    label: str
    value: float

    def __str__(self) -> str:
        return f"a {self.measure} of {percent(self.value)} for {self.label!r}"


Floors = Mapping[str, float] | Sequence[str] | None  # or as on the command line: ["LABEL=0.9"]


def floors_of(min_recall: Floors, min_precision: Floors) -> tuple[Floor, ...]:
    floors = []
    for measure, given in (("recall", min_recall or ()), ("precision", min_precision or ())):
        texts = [given] if isinstance(given, str) else given
        for label, value in given.items() if isinstance(given, Mapping) else (t.rpartition("=")[::2] for t in texts):
            number = as_number(value)
            if isinstance(number, str) or not as_text(label).strip() or not 0 < number < 1:
                raise SmallfirstError(f"--min-{measure} takes a label and a share between 0 and 1, such as yes=0.9.")
            floors.append(Floor.model_validate({"measure": measure, "label": as_text(label).strip(), "value": number}))
    return tuple(floors)


class Target(Stored):
    """A promise about quality (`keep`, `max-drop`), or a limit on cost (`budget`, `defer`), which has no confidence."""

    kind: Kind
    value: float
    confidence: float | None = None
    floors: tuple[Floor, ...] = ()

    def with_floors(self, floors: tuple[Floor, ...]) -> "Target":
        if floors and not self.confidence:
            raise SmallfirstError(f"--min-{floors[0].measure} is a promise, and --{self.kind} makes none. Use --keep.")
        return self.model_copy(update={"floors": floors})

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

    @property
    def mean_recall(self) -> float:
        """The share of the last model's mean recall that the search keeps. Labels may lose twice what the mean may."""
        return max(1 - 2 * (1 - self.factor + self.allowance), 0.0)

    def promise(self, large: str, agreement_with: str | None, metric: str | None) -> str:
        floors = f", with {' and '.join(map(str, self.floors))}" if self.floors else ""
        return self._of_the_mean(large, agreement_with, metric) + floors

    def _of_the_mean(self, large: str, agreement_with: str | None, metric: str | None) -> str:
        if agreement_with == large:
            least = percent(self.factor - self.allowance)
            if gives_partial_credit(metric):
                return f"a mean {measure_against(metric, large)} of at least {least}"
            return f"at least {least} agreement with {large}"
        measure = (
            f"{measure_against(metric, agreement_with)} that {large} has" if agreement_with else f"quality of {large}"
        )
        if self.kind == "keep":
            return f"at least {percent(self.value)} of the {measure}"
        return f"the {measure}, less {self.value:g} at most"

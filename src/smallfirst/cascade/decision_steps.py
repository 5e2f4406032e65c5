"""What a cascade can ask for. It does no work itself: a recording or the runner performs each step."""

from dataclasses import dataclass

from smallfirst.cascade.stage import Stage
from smallfirst.core.arrays import Floats, Ints
from smallfirst.rules.signals import PaidCall


@dataclass(frozen=True, slots=True)
class RouteStep:
    """Score these rows' inputs with the proxy before the stage."""

    stage: Stage
    rows: Ints


@dataclass(frozen=True, slots=True)
class GenerateStep:
    """Have the stage's model answer these rows."""

    stage: Stage
    rows: Ints


@dataclass(frozen=True, slots=True)
class FetchStep:
    """Make the call that a signal of the stage's rule has to pay for."""

    call: PaidCall
    stage: Stage
    following: Stage
    rows: Ints


@dataclass(frozen=True, slots=True)
class ScoreStep:
    """Apply the policy and the stage's rule to its outputs. `earlier` names the models that ran on all these rows."""

    stage: Stage
    following: Stage
    earlier: tuple[str, ...]
    rows: Ints


Step = RouteStep | GenerateStep | FetchStep | ScoreStep


@dataclass(frozen=True, slots=True)
class Done:
    """What a step cost for each row, and the scores where it gives any. Minus infinity always defers."""

    costs: Floats
    scores: Floats | None = None

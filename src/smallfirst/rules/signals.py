"""What a rule may read. Each signal says what it needs of its stage's model, and what more must be paid for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from smallfirst.core.arrays import Floats
from smallfirst.core.output import PER_TOKEN
from smallfirst.core.output_table import SCHEMA, Outputs
from smallfirst.core.prices import CostUnit
from smallfirst.core.request import Request


class Evidence(Protocol):
    """What is known of some rows beside a stage's own outputs, in a replay or a live run."""

    def requests(self) -> Sequence[Request]: ...

    def earlier(self) -> Mapping[str, Outputs]:
        """By model, the outputs of the stages before. One that a proxy can skip is not among them."""

    def next_start(self) -> Outputs: ...


@dataclass(frozen=True)
class StartOfNext:
    """The following model, run as far as its first decoder layer. A row that then defers does not pay for it twice."""


@dataclass(frozen=True)
class Samples:
    """Further answers from the stage's own model."""

    count: int

    def recorded_costs(self, outputs: Outputs, output_costs: Floats, unit: CostUnit | None) -> Floats:
        """A sample without a cost of its own costs what the output did."""
        kind = "seconds" if unit == "seconds" else "cost"
        each = outputs.numbers(f"sample_{kind}")
        costs = np.nan_to_num(outputs.numbers(f"sample_setup_{kind}")) + self.count * np.where(
            np.isnan(each), output_costs, each
        )
        return np.where(outputs.has("error"), 0.0, costs)


@dataclass(frozen=True)
class Verdict:
    """A verifier's opinion of the answer."""

    def recorded_costs(self, outputs: Outputs, output_costs: Floats, unit: CostUnit | None) -> Floats:
        """A row that was never verified would cost the mean. All are NaN where none has a cost in this unit."""
        costs = outputs.numbers("verdict_seconds" if unit == "seconds" else "verdict_cost")
        known = ~np.isnan(costs)
        return np.where(
            outputs.has("error"), 0.0, np.where(known, costs, costs[known].mean() if known.any() else np.nan)
        )


PaidCall = StartOfNext | Samples | Verdict


@dataclass(frozen=True)
class Signal:
    """A field of the stage's own output, which costs nothing more unless a call has to be paid for it."""

    name: str
    needs_logprobs: bool = False
    needs_embeddings: bool = False
    paid_call: PaidCall | None = None

    def added(self, outputs: Outputs, evidence: Evidence) -> Outputs:
        """The outputs, with this signal where a rule looks for it."""
        return outputs


class TheRequest(Signal):
    def added(self, outputs: Outputs, evidence: Evidence) -> Outputs:
        return outputs.with_context(requests=evidence.requests())


class EarlierOutputs(Signal):
    """They have been paid for."""

    def added(self, outputs: Outputs, evidence: Evidence) -> Outputs:
        return outputs.with_context(earlier=evidence.earlier())


class NextEmbedding(Signal):
    def added(self, outputs: Outputs, evidence: Evidence) -> Outputs:
        return outputs.with_column(self.name, evidence.next_start().column(self.name.removeprefix("next_")))


_EMBEDDINGS = ("decoder_embedding", "encoder_embedding", "first_embedding")

# By the names in a rule's `needs`, which are saved with it.
SIGNALS: dict[str, Signal] = {
    signal.name: signal
    for signal in (
        *(
            Signal(name, name in PER_TOKEN, name in _EMBEDDINGS)
            for name in SCHEMA.names
            if not name.startswith(("sample", "verdict"))
        ),
        TheRequest("request"),
        EarlierOutputs("earlier"),
        Signal("verdict", paid_call=Verdict()),
        NextEmbedding("next_first_embedding", paid_call=StartOfNext()),
        NextEmbedding("next_encoder_embedding", paid_call=StartOfNext()),
    )
}


def signal_named(name: str) -> Signal:
    """`samples:5` is five samples."""
    kind, _, count = name.partition(":")
    return Signal(name, paid_call=Samples(int(count))) if kind == "samples" else SIGNALS[name]

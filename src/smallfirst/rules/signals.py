"""What a rule may read. Each signal says what it needs of its stage's model, and what more must be paid for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from smallfirst.core.output import PER_TOKEN
from smallfirst.core.outputs import SCHEMA, Outputs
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


PaidCall = StartOfNext


@dataclass(frozen=True)
class Signal:
    """A field of the stage's own output, which costs nothing more."""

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
        *(Signal(name, name in PER_TOKEN, name in _EMBEDDINGS) for name in SCHEMA.names),
        TheRequest("request"),
        EarlierOutputs("earlier"),
        NextEmbedding("next_first_embedding", paid_call=StartOfNext()),
        NextEmbedding("next_encoder_embedding", paid_call=StartOfNext()),
    )
}

"""What every engine offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.example import Example
from smallfirst.core.output import Output
from smallfirst.core.signature import Decoding, Signature
from smallfirst.engines.spec import Config, ModelSpec, Pool

Finished = list[tuple[int, Output]]  # outputs made together, each with the position of its example


@dataclass(frozen=True)
class Hardware:
    """Settings that change speed and leave the signature alone."""

    device: str | None = None
    batch_size: int | None = None
    pool: Pool | None = None  # where the work is on a Ray cluster

    def for_model(self, name: str, config: Config) -> "Hardware":
        return replace(self, pool=config[name].ray) if self.pool and name in config else self


# Called after each token with the example's position, its log-probs so far, and a function that gives its text so far.
# Returning true ends that output there, as if it had reached the limit on length.
Watch = Callable[[int, Sequence[float], Callable[[], str]], bool]


@dataclass(frozen=True)
class Needs:
    """What a caller wants of the outputs. An engine may give more, and may run without calling `watch`."""

    logprobs: bool = True
    embeddings: bool = False
    watch: Watch | None = None


@dataclass(frozen=True)
class Start:
    """A model run as far as its first decoder layer."""

    output: Output  # holds the embeddings and seconds so far, or an error
    state: Any = None  # what the engine needs in order to go on

    def continued(self, output: Output) -> Output:
        """`output`, which went on from here, with this start's embeddings and seconds."""
        output.first_embedding, output.encoder_embedding = self.output.first_embedding, self.output.encoder_embedding
        output.start_seconds = self.output.seconds
        output.seconds = (output.seconds or 0.0) + (self.output.seconds or 0.0)
        return output


class Unsupported(SmallfirstError):
    """This engine cannot do the job, though another may."""


class Engine(ABC):
    """One loaded model."""

    gives_embeddings: ClassVar[bool] = False
    window: int | None = None  # how many examples it wants at once, where that is more than usual

    @classmethod
    @abstractmethod
    def sign(cls, spec: ModelSpec, decoding: Decoding, hardware: Hardware) -> Signature:
        """Pin all that `spec` leaves open, or raise `Unsupported`."""

    @classmethod
    def load(cls, signature: Signature, hardware: Hardware) -> "Engine":
        return cls(signature, hardware)

    @abstractmethod
    def __init__(self, signature: Signature, hardware: Hardware) -> None: ...

    @abstractmethod
    def generate(self, examples: Sequence[Example], needs: Needs = Needs()) -> Iterator[Finished]:
        """Yield outputs as they finish, in any order. An example that cannot run gets an output with an error."""

    def start(self, examples: Sequence[Example]) -> list[Start]:
        """Run only what Post-Hoc-Embed-1+2 reads."""
        raise Unsupported("This engine gives no embeddings. Use transformers:.")

    def finish(self, starts: Sequence[Start]) -> Iterator[Finished]:
        """Go on from `start`. The outputs have embeddings, and their seconds include the start's."""
        raise Unsupported("This engine gives no embeddings. Use transformers:.")


def in_order(batches: Iterator[Finished]) -> list[Output]:
    return [output for _, output in sorted((pair for batch in batches for pair in batch), key=lambda pair: pair[0])]

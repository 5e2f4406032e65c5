"""Any engine, on a pool of Ray's workers."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from smallfirst.core.example import Example
from smallfirst.core.output import Output
from smallfirst.core.signature import Decoding, Signature
from smallfirst.engines import registry
from smallfirst.engines.base import Engine, Finished, Hardware, Needs, Start, in_order
from smallfirst.engines.cluster import spread, window_on
from smallfirst.engines.remote.faults import Faults
from smallfirst.engines.spec import ModelSpec


class PooledEngine(Engine):
    """An output's seconds are its worker's, as on one machine of that size."""

    @classmethod
    def sign(cls, spec: ModelSpec, decoding: Decoding, hardware: Hardware) -> Signature:
        return registry.sign(spec, decoding, hardware)

    def __init__(self, signature: Signature, hardware: Hardware) -> None:
        self.signature, self.hardware, self.faults = signature, hardware, Faults()
        self.window = window_on(hardware, remote=bool(signature.server))

    def generate(self, examples: Sequence[Example], needs: Needs = Needs()) -> Iterator[Finished]:
        return self._spread(examples, needs)

    def start(self, examples: Sequence[Example]) -> list[Start]:
        return [Start(*pair) for pair in zip(in_order(self._spread(examples, None)), examples, strict=True)]

    def finish(self, starts: Sequence[Start]) -> Iterator[Finished]:
        """A start's state stayed on its worker, so that part is run, and charged, again."""
        for finished in self.generate([start.state for start in starts], Needs(embeddings=True)):
            yield [(position, starts[position].continued(output)) for position, output in finished]

    def _spread(self, examples: Sequence[Example], needs: Needs | None) -> Iterator[Finished]:
        worker = partial(_load, self.signature, registry.ENGINES[self.signature.engine], needs)
        for positions, outputs in spread(worker, examples, self.hardware, remote=bool(self.signature.server)):
            for output in outputs if needs and needs.logprobs else ():
                self.faults.note(self.signature.model, output)
            yield list(zip(positions, outputs, strict=True))


def _load(
    signature: Signature, entry: tuple[str, str, str | None], needs: Needs | None, hardware: Hardware
) -> Callable[[Sequence[Example]], list[Output]]:
    registry.ENGINES[signature.engine] = entry  # which the caller may have registered itself
    engine = registry.load(signature, hardware)
    if needs is None:
        return lambda examples: [start.output for start in engine.start(examples)]
    return lambda examples: in_order(engine.generate(examples, needs))

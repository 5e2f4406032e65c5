"""Any engine, on a pool of Ray's workers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from smallfirst.core.model_signature import Signature
from smallfirst.core.output import Output
from smallfirst.core.request import Request
from smallfirst.models import generate as asking
from smallfirst.models.engine import Engine, Finished, Hardware, Needs, Start, in_order
from smallfirst.models.ray_cluster import spread, window_on


class PooledEngine(Engine):
    """An output's seconds are its worker's, as on one machine of that size."""

    honours_settings = True  # its workers see to that

    def __init__(self, signature: Signature, hardware: Hardware, load: Callable[[Hardware], Engine]) -> None:
        """`load` is called on each worker."""
        super().__init__(signature, hardware)
        self.window = window_on(hardware, remote=bool(signature.server))
        self._load = load

    def generate(self, requests: Sequence[Request], needs: Needs = Needs()) -> Iterator[Finished]:
        return self._spread(requests, needs)

    def start(self, requests: Sequence[Request]) -> list[Start]:
        return [Start(*pair) for pair in zip(in_order(self._spread(requests, None)), requests, strict=True)]

    def finish(self, starts: Sequence[Start]) -> Iterator[Finished]:
        """A start's state stayed on its worker, so that part is run, and charged, again."""
        for finished in self.generate([start.state for start in starts], Needs(embeddings=True)):
            yield [(position, starts[position].continued(output)) for position, output in finished]

    def _spread(self, requests: Sequence[Request], needs: Needs | None) -> Iterator[Finished]:
        # A function that watches could not cross to another process.
        worker = partial(_work, self._load, self.signature, needs and replace(needs, watch=None))
        for positions, outputs in spread(worker, requests, self.hardware, remote=bool(self.signature.server)):
            yield list(zip(positions, outputs, strict=True))


def _work(
    load: Callable[[Hardware], Engine], signature: Signature, needs: Needs | None, hardware: Hardware
) -> Callable[[Sequence[Request]], list[Output]]:
    engine = load(hardware)
    if needs is None:
        return lambda requests: [start.output for start in engine.start(requests)]
    return lambda requests: in_order(asking.generate(engine, signature, requests, needs))

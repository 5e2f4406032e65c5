"""The `openai:` engine."""

import asyncio
import threading
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import islice

from pydantic import ValidationError

from smallfirst.core.errors import SmallfirstError, first_problem
from smallfirst.core.example import Example
from smallfirst.core.output import Output
from smallfirst.core.signature import Decoding, Server, Signature
from smallfirst.engines.base import Engine, Finished, Hardware, Needs, Unsupported
from smallfirst.engines.batching import SharedClock
from smallfirst.engines.remote.client import Client, Failure, Request, api_key
from smallfirst.engines.remote.faults import SERVER_DOWN, Faults
from smallfirst.engines.spec import ModelSpec

CONCURRENCY = 8
RETRIES = 4


class RemoteEngine(Engine):
    @classmethod
    def sign(cls, spec: ModelSpec, decoding: Decoding, hardware: Hardware) -> Signature:
        if decoding.beams > 1 or decoding.choices:
            raise Unsupported(f"{spec.model} is remote, and takes no --beams or --choices. Ask for a label instead.")
        try:
            server = Server(**spec.model_dump(include=set(Server.model_fields)))
        except ValidationError as error:
            raise SmallfirstError(f"{spec.model}: {first_problem(error)}.") from None
        api_key(spec.model, server)
        return Signature(
            **spec.model_dump(include={"model", "system", "extra"}),
            completions=bool(spec.completions),
            revision=spec.revision or "",
            engine="openai",
            precision="the server's",
            decoding=decoding,
            end_token="the server's",
            server=server,
        )

    def __init__(self, signature: Signature, hardware: Hardware) -> None:
        self.model, self.client = signature.model, Client(signature, RETRIES)
        self.concurrency = self.client.server.concurrency or hardware.batch_size or CONCURRENCY
        self.clock, self.faults = SharedClock(), Faults()
        # A loop of its own keeps connections open between calls, and works where the caller has a loop running.
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=_serve, args=(self.loop,), daemon=True).start()
        weakref.finalize(self, _stop, self.loop, self.client)

    def generate(self, examples: Sequence[Example], needs: Needs = Needs()) -> Iterator[Finished]:
        """A request starts only once the outputs before it are taken, so a crash loses no more than are in flight."""
        waiting = enumerate(examples)
        flying: dict[Future[Output], int] = {}
        try:
            while True:
                for position, example in islice(waiting, self.concurrency - len(flying)):
                    flying[asyncio.run_coroutine_threadsafe(self._ask(example, needs.logprobs), self.loop)] = position
                if not flying:
                    return
                finished = [(flying.pop(done), done.result()) for done in wait(flying, None, FIRST_COMPLETED).done]
                for _, output in finished if needs.logprobs else ():
                    self.faults.note(self.model, output)
                yield finished
        finally:
            for future in flying:
                future.cancel()

    async def _ask(self, example: Example, logprobs: bool) -> Output:
        with self.clock.timing() as elapsed:
            try:
                _, output = await self.client.ask(Request(example, logprobs))
            except Failure as failure:
                output = Output(error=f"{self.model} {failure}. {_cure(failure)}", fault=_fault(failure))
        output.seconds = elapsed.seconds
        return output


def _fault(failure: Failure) -> str | None:
    return None if failure.status in (400, 413, 422) else SERVER_DOWN


def _cure(failure: Failure) -> str:
    if failure.status in (401, 403):
        return "Check its key: models.toml names the variable as api_key_env."
    if failure.status == 429:
        return "Check your quota, or lower its concurrency in models.toml."
    if _fault(failure):
        return "Check the server, the model's name, and the address, which usually ends in /v1."
    return "Mend the input, or the model's settings."


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()


def _stop(loop: asyncio.AbstractEventLoop, client: Client) -> None:
    closed = asyncio.run_coroutine_threadsafe(client.close(), loop)
    closed.add_done_callback(lambda _: loop.call_soon_threadsafe(loop.stop))
    wait([closed], timeout=1)

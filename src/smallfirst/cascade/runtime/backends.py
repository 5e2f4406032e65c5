"""Engines as the runner awaits them: one that takes batches, or one that takes requests side by side."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from smallfirst.cascade.runtime.batcher import MAX_BATCH, Batcher
from smallfirst.core.model_signature import Signature
from smallfirst.core.output import Delta, Output
from smallfirst.core.request import Request
from smallfirst.models import generate
from smallfirst.models.engine import AsyncEngine, Engine, Finished, Needs, Start, Stream, Unsupported

SHARED_CONCURRENCY = 256  # of all callers' requests to one server


class Backend(ABC):
    engine: Engine

    @abstractmethod
    async def generate(self, requests: Sequence[Request], needs: Needs) -> list[Output]: ...

    async def start(self, requests: Sequence[Request]) -> list[Start]:
        raise Unsupported("This engine gives no embeddings. Use transformers:.")

    async def finish(self, starts: Sequence[Start]) -> list[Output]:
        raise Unsupported("This engine gives no embeddings. Use transformers:.")

    @abstractmethod
    async def close(self) -> None: ...


def backend_of(engine: Engine, signature: Signature) -> Backend:
    return (
        ConcurrentBackend(engine, signature) if isinstance(engine, AsyncEngine) else BatchedBackend(engine, signature)
    )


class ConcurrentBackend(Backend):
    engine: AsyncEngine

    def __init__(self, engine: AsyncEngine, signature: Signature) -> None:
        self.engine = engine
        self._slots = asyncio.Semaphore((signature.server and signature.server.concurrency) or SHARED_CONCURRENCY)

    async def generate(self, requests: Sequence[Request], needs: Needs) -> list[Output]:
        waiting = enumerate(requests)
        outputs: dict[int, Output] = {}

        async def work() -> None:
            for position, request in waiting:
                async with self._slots:
                    outputs[position] = await self.engine.timed(request, needs)

        helpers = [asyncio.create_task(work()) for _ in range(min(self.engine.concurrency, len(requests)) - 1)]
        try:
            await work()
            for helper in helpers:
                await helper
        finally:
            for helper in helpers:
                helper.cancel()
        return [outputs[position] for position in range(len(requests))]

    async def close(self) -> None:
        await self.engine.close()


@dataclass(slots=True)
class _Asked:
    request: Request
    needs: Needs
    on_text: Callable[[str], object] | None = None  # told the text so far, from the engine's thread


class BatchedBackend(Backend):
    """The engine has a thread of its own, and its batches mix all callers' requests."""

    def __init__(self, engine: Engine, signature: Signature) -> None:
        self.engine = engine
        self._thread = ThreadPoolExecutor(1)
        # Bound methods would make a cycle, which would keep a dropped model in memory.
        self._generate = Batcher[_Asked, Output](
            lambda batch, left: _generated(engine, signature, batch, left), self._thread
        )
        self._start = Batcher[Request, Start](lambda batch, _: [enumerate(engine.start(batch))], self._thread)
        self._finish = Batcher[Start, Output](lambda batch, _: engine.finish(batch), self._thread)

    async def generate(self, requests: Sequence[Request], needs: Needs) -> list[Output]:
        if needs.stream and not requests[0].audio:
            [request] = requests
            return await self._streamed(request, needs, needs.stream)
        return await self._generate([_Asked(request, needs) for request in requests])

    async def start(self, requests: Sequence[Request]) -> list[Start]:
        return await self._start(requests)

    async def finish(self, starts: Sequence[Start]) -> list[Output]:
        return await self._finish(starts)

    async def _streamed(self, request: Request, needs: Needs, stream: Stream) -> list[Output]:
        loop = asyncio.get_running_loop()
        texts = asyncio.Queue[str | None]()
        asked = _Asked(request, needs, lambda text: loop.call_soon_threadsafe(texts.put_nowait, text))
        whole = asyncio.ensure_future(self._generate([asked]))
        whole.add_done_callback(lambda _: texts.put_nowait(None))
        sent = ""
        try:
            while (text := await texts.get()) is not None:
                settled = _settled(text, request.stops)
                if settled.startswith(sent) and settled != sent:
                    await stream(Delta(settled[len(sent) :]))
                    sent = settled
            return whole.result()
        finally:
            whole.cancel()

    async def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)


def _generated(
    engine: Engine, signature: Signature, batch: Sequence[_Asked], has_left: Callable[[int], bool]
) -> Iterator[Finished]:
    def watch(position: int, logprobs: Sequence[float], text: Callable[[], str]) -> bool:
        if on_text := batch[position].on_text:
            on_text(text())
        return has_left(position)

    needs = Needs(
        logprobs=any(asked.needs.logprobs for asked in batch),
        embeddings=any(asked.needs.embeddings for asked in batch),
        watch=watch if len(batch) <= MAX_BATCH else None,  # a job's window is not worth a call for each token
    )
    return generate.generate(engine, signature, [asked.request for asked in batch], needs)


def _settled(text: str, stops: Sequence[str]) -> str:
    """The part that no later token can change. A tokenizer may still alter the last word, or a stop may begin in it."""
    text = generate.before_stops(text, stops)[: max(len(text) - max(map(len, stops), default=0), 0)]
    return text[: max(text.rfind(" "), len(text) - 16, 0)].rstrip("\ufffd")

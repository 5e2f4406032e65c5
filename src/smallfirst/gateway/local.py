"""A model in this process."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from smallfirst.core.output import Output
from smallfirst.core.signature import Signature
from smallfirst.engines import registry
from smallfirst.engines.base import Hardware, Needs, Start
from smallfirst.engines.remote.client import Failure
from smallfirst.gateway import shapes
from smallfirst.gateway.backends import Backend, Emit, Made, Order
from smallfirst.gateway.batcher import Batcher, Waiting
from smallfirst.gateway.calls import Call

# Decoding is greedy, so the settings that only shape sampling change nothing. These would change the answer's kind.
UNHONOURED = ("n", "logit_bias", "echo", "suffix", "grammar", "structured_outputs", "functions", "response_format")


@dataclass(frozen=True)
class _Job:
    order: Order
    told: Callable[[str], object] | None = None  # of the text so far, from the engine's thread


class LocalBackend(Backend):
    def __init__(self, signature: Signature, hardware: Hardware) -> None:
        self.engine, self.language = registry.load(signature, hardware), signature.decoding.language
        self.thread = ThreadPoolExecutor(1)
        self._generate = Batcher(self._generated, self.thread)
        self._start = Batcher(self._started, self.thread)
        self._finish = Batcher(self._finished, self.thread)

    async def make(self, order: Order) -> Made:
        call = order.call
        if call.example.tools and call.fields.get("tool_choice") != "none":
            raise Failure("cannot take this request", 400, "A local model does not call tools.")
        if unhonoured := [name for name in (*UNHONOURED, "language") if self._cannot(call, name)]:
            raise Failure("cannot take this request", 400, f"A local model does not take '{unhonoured[0]}'.")
        if order.emit and not order.start and not call.example.audio and not shapes.wants_logprobs(call):
            return await self._stream(order, order.emit)
        output = _cut(await (self._finish(order.start) if order.start else self._generate(_Job(order))), call)
        return Made(output, shapes.built(call, output))

    def _cannot(self, call: Call, name: str) -> bool:
        if name == "language":
            return self.language is not None and call.settings.get(name, self.language) != self.language
        return name in call.settings

    async def start(self, call: Call) -> Start:
        return await self._start(call)

    async def _stream(self, order: Order, emit: Emit) -> Made:
        loop, texts, sent = asyncio.get_running_loop(), asyncio.Queue[str | None](), ""
        whole = asyncio.ensure_future(
            self._generate(_Job(order, lambda text: loop.call_soon_threadsafe(texts.put_nowait, text)))
        )
        whole.add_done_callback(lambda _: texts.put_nowait(None))
        try:
            while (text := await texts.get()) is not None:
                settled = _settled(text, order.call.stops)
                if settled.startswith(sent) and settled != sent:
                    await emit(shapes.delta(order.call, settled[len(sent) :]))
                    sent = settled
            output = _cut(whole.result(), order.call)
        finally:
            whole.cancel()
        await emit(shapes.delta(order.call, (output.text or "")[len(sent) :], output.finish_reason or "stop"))
        return Made(output, None, shapes.usage(output))

    def _generated(self, batch: Sequence[Waiting[_Job, Output]]) -> Iterator[tuple[int, Output]]:
        def watch(position: int, logprobs: Sequence[float], text: Callable[[], str]) -> bool:
            job = batch[position].item
            call = job.order.call
            so_far = text() if job.told or call.stops else ""
            if job.told:
                job.told(so_far)
            return batch[position].abandoned or len(logprobs) == call.limit or any(one in so_far for one in call.stops)

        needs = Needs(embeddings=any(one.item.order.needs.embeddings for one in batch), watch=watch)
        for finished in self.engine.generate([one.item.order.call.example for one in batch], needs):
            yield from finished

    def _started(self, batch: Sequence[Waiting[Call, Start]]) -> Iterator[tuple[int, Start]]:
        return enumerate(self.engine.start([one.item.example for one in batch]))

    def _finished(self, batch: Sequence[Waiting[Start, Output]]) -> Iterator[tuple[int, Output]]:
        return (pair for finished in self.engine.finish([one.item for one in batch]) for pair in finished)

    async def close(self) -> None:
        self.thread.shutdown(wait=False, cancel_futures=True)


def _settled(text: str, stops: Sequence[str]) -> str:
    """The part that no later token can change. A tokenizer may still alter the last word, or a stop may begin in it."""
    text = _before_stops(text, stops)[: max(len(text) - max(map(len, stops), default=0), 0)]
    return text[: max(text.rfind(" "), len(text) - 16, 0)].rstrip("\ufffd")


def _before_stops(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


def _cut(output: Output, call: Call) -> Output:
    """Hold the client's limits on an output that could not be watched, and drop a stop from the text."""
    if output.error:
        raise Failure("cannot take this input", 400, output.error)
    if call.limit and output.tokens and len(output.tokens) > call.limit:
        text, logprobs = "".join(output.tokens[: call.limit]).strip(), (output.logprobs or ())[: call.limit]
        output = replace(
            output, text=text, tokens=output.tokens[: call.limit], logprobs=logprobs, finish_reason="length"
        )
    text = _before_stops(output.text or "", call.stops)
    return output if text == output.text else replace(output, text=text, finish_reason="stop")

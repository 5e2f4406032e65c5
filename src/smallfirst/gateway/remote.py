"""A model on another server."""

import asyncio
from contextlib import aclosing

from smallfirst.core.signature import Signature
from smallfirst.engines.batching import SharedClock
from smallfirst.engines.remote.client import Client, Failure, Request
from smallfirst.engines.remote.replies import Malformed
from smallfirst.gateway import shapes
from smallfirst.gateway.backends import Backend, Emit, Made, Order
from smallfirst.gateway.calls import Call

CONCURRENCY = 256


class RemoteBackend(Backend):
    def __init__(self, signature: Signature) -> None:
        # Clients retry by themselves, and retries here would multiply theirs.
        self.client = Client(signature, retries=0)
        self.slots = asyncio.Semaphore(self.client.server.concurrency or CONCURRENCY)
        self.clock = SharedClock()

    async def make(self, order: Order) -> Made:
        call = order.call
        native = self.client.route(call.example) == call.route
        fields = call.fields
        if not native:  # a prompt that the cascade was fitted on as a chat
            fields = {name: value for name, value in fields.items() if name != "logprobs"}
        logprobs = order.needs.logprobs or (not native and shapes.wants_logprobs(call))
        request = Request(call.example, logprobs, fields, limited=not order.final)
        async with self.slots:
            with self.clock.timing() as elapsed:
                if order.emit and not call.example.audio:
                    made = await self._stream(call, request, order.emit, native)
                else:
                    reply, output = await self.client.ask(request)
                    made = Made(output, shapes.passed_on(call, reply) if native else shapes.built(call, output))
        made.output.seconds = elapsed.seconds
        return made

    async def _stream(self, call: Call, request: Request, emit: Emit, native: bool) -> Made:
        gathered = shapes.Gathered()
        try:
            async with aclosing(self.client.stream(request)) as chunks:
                async for chunk in chunks:
                    before = len(gathered.texts)
                    gathered.add(chunk)
                    if chunk.get("choices"):
                        text = "".join(gathered.texts[before:])
                        own = {key: value for key, value in chunk.items() if key != "usage"}
                        await emit(own if native else shapes.delta(call, text, gathered.finish_reason))
            if gathered.finish_reason is None:
                raise Failure("ended its stream before the answer")
            return Made(gathered.output(), None, gathered.usage)
        except Malformed:
            raise Failure("gave a stream that is not in OpenAI's shape") from None

    async def close(self) -> None:
        await self.client.close()

"""One request from its first byte to its last: the reply, the stream, and a client that leaves."""

import asyncio
import json
import math
import time
import traceback
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass
from urllib.parse import quote

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from smallfirst.core.messages import Json
from smallfirst.core.output import Delta, Output
from smallfirst.core.progress import log
from smallfirst.gateway.calls import Call
from smallfirst.gateway.errors import Refusal
from smallfirst.gateway.serving import Attempt, Served
from smallfirst.protocols.openai import responses
from smallfirst.protocols.openai.requests import wants_logprobs

LEFT = 499
SEND_SECONDS = 60  # for a client to take one event of a stream

Read = Callable[[ExitStack], Awaitable[Call]]  # an upload's file lives as long as the stack


@dataclass
class Gateway:
    served: Served
    max_requests: int
    in_flight: int = 0


def encoded(body: Json) -> bytes:
    return json.dumps(body, separators=(",", ":")).encode()


def refused(refusal: Refusal) -> Response:
    return Response(encoded(refusal.body), refusal.status, refusal.headers, "application/json")


class Responding(Response):
    """A response that does the work while it is sent, so that it can stop when the client is gone."""

    def __init__(self, gateway: Gateway, read: Read) -> None:
        super().__init__()
        self.gateway = gateway
        self.read = read
        self._streamed: list[Delta] = []
        self._opening: Json | None = None  # what every event of the stream holds, once it has begun

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        gateway, meters, began = self.gateway, self.gateway.served.monitor.meters, time.perf_counter()
        self._send, status = send, LEFT
        gateway.in_flight += 1
        try:
            if gateway.in_flight > gateway.max_requests:
                raise Refusal(429, "The gateway's queue is full. Try again shortly.", "queue_full", wait="1")
            with ExitStack() as files:
                status = await self._until_gone(self._answer(await self.read(files), files), receive)
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = error if isinstance(error, Refusal) else _unexpected(error)
            status = refusal.status
            if self._opening is None:
                await refused(refusal)(scope, receive, send)
            else:
                await send({"type": "http.response.body", "body": b"data: " + encoded(refusal.body) + b"\n\n"})
        finally:
            gateway.in_flight -= 1
            meters.requests.labels(status).inc()
            meters.seconds.observe(time.perf_counter() - began)

    async def _until_gone(self, work: Awaitable[None], receive: Receive) -> int:
        task = asyncio.ensure_future(work)
        # The body has been read, so the next message says that the connection or the reply has ended.
        watcher = asyncio.ensure_future(receive())
        watcher.add_done_callback(lambda _: task.cancel())
        try:
            await task
        except asyncio.CancelledError:
            if not watcher.done():
                raise
            return LEFT
        finally:
            watcher.cancel()
        return 200

    async def _answer(self, call: Call, files: ExitStack) -> None:
        output = await self._run(call, files)
        if output.error:
            raise Refusal.of(self._attempt.model, output)
        if not call.stream:
            await self._whole(call, responses.reply(call.request, output))
            return
        if not self._streamed:
            for event in responses.events(call.request, responses.reply(call.request, output)):
                await self._event(event)
        elif not self._streamed[-1].finish_reason:
            rest = (output.text or "")[sum(len(delta.text) for delta in self._streamed) :]
            await self._event(responses.event(call.request, Delta(rest, output.finish_reason or "stop")))
        if call.wants_usage and (usage := responses.usage(output)):
            cost = {} if math.isnan(self._attempt.cost) else {"smallfirst_cost": self._attempt.cost}
            await self._event({"choices": [], "usage": usage, **cost})
        await self._send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _run(self, call: Call, files: ExitStack) -> Output:
        runner = self.gateway.served.runner
        # A model in this process streams no log-probs, so its answer is held for a client that wants them.
        last = runner.models[runner.stages[-1].model]
        live = call.stream and (bool(last.signature.server) or not wants_logprobs(call.request))
        self._attempt = Attempt(self.gateway.served, call.request)
        return await self._attempt.run(self._pass_on if live else None, files)

    async def _whole(self, call: Call, reply: Json) -> None:
        if call.as_text:
            body = reply["text"].encode(errors="replace")
        else:
            body = encoded(reply | {"model": self._attempt.model})
        kind = "text/plain; charset=utf-8" if call.as_text else "application/json"
        await self._start({"content-type": kind, "content-length": str(len(body))}, live=False)
        await self._send({"type": "http.response.body", "body": body})

    async def _pass_on(self, delta: Delta) -> None:
        self._streamed.append(Delta(delta.text, delta.finish_reason))
        await self._event(responses.event(self._attempt.request, delta), live=True)

    async def _event(self, event: Json, live: bool = False) -> None:
        if self._opening is None:
            request = self._attempt.request
            self._opening = {} if request.audio else responses.header(request, chunk=True)
            await self._start({"content-type": "text/event-stream", "cache-control": "no-cache"}, live)
            self._opening["model"] = self._attempt.model
        body = b"data: " + encoded(event | self._opening) + b"\n\n"
        try:
            async with asyncio.timeout(SEND_SECONDS):
                await self._send({"type": "http.response.body", "body": body, "more_body": True})
        except TimeoutError:
            raise ClientDisconnect from None

    async def _start(self, headers: dict[str, str], live: bool) -> None:
        figures = {
            "score": self._attempt.score,
            "probability": self._attempt.probability,
            "cost-so-far" if live else "cost": self._attempt.cost,  # a live stream's own cost is not yet known
        }
        ours = {
            "model": quote(self._attempt.model, safe="/:@"),
            "deferred": json.dumps(self._attempt.deferred),
            "cost-unit": self.gateway.served.runner.unit,
            **{name: str(value) for name, value in figures.items() if not math.isnan(value)},
        }
        headers |= {f"x-smallfirst-{name}": value for name, value in ours.items()}
        pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": pairs})


def _unexpected(error: Exception) -> Refusal:
    """The log names the place and not the message, which may quote a prompt."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    log.error(f"A request failed with {type(error).__name__} in {place.name}, line {place.lineno} of {place.filename}.")
    return Refusal(500, "The gateway failed on this request. Its log says where.")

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

from smallfirst.core.progress import log
from smallfirst.engines.remote.replies import Json
from smallfirst.gateway import shapes
from smallfirst.gateway.answering import Line, Passage
from smallfirst.gateway.audits import Auditor
from smallfirst.gateway.calls import Call
from smallfirst.gateway.errors import Refusal
from smallfirst.gateway.monitor import Monitor

LEFT = 499
SEND_SECONDS = 60  # for a client to take one event of a stream

Read = Callable[[ExitStack], Awaitable[Call]]  # an upload's file lives as long as the stack


@dataclass
class Gateway:
    line: Line
    auditor: Auditor
    monitor: Monitor
    max_requests: int
    in_flight: int = 0


def encoded(body: Json) -> bytes:
    return json.dumps(body, separators=(",", ":")).encode()


def refused(refusal: Refusal) -> Response:
    return Response(encoded(refusal.body), refusal.status, refusal.headers, "application/json")


class Exchange(Response):
    """A response that does the work while it is sent, so that it can stop when the client is gone."""

    def __init__(self, gateway: Gateway, read: Read) -> None:
        super().__init__()
        self.gateway, self.read = gateway, read
        self._opening: Json | None = None  # what every event of the stream holds, once it has begun

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        gateway, meters, began = self.gateway, self.gateway.monitor.meters, time.perf_counter()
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
        gateway, drawn = self.gateway, self.gateway.auditor.draw()

        async def emit(event: Json) -> None:
            await self._event(passage, event, live=True)

        passage = Passage(gateway.line, call, emit if call.stream else None)
        try:
            made = await passage.answer()
        except BaseException:
            gateway.monitor.wasted(passage.cost)
            raise
        self._count(passage)
        if drawn:
            gateway.auditor.begin(passage, files.pop_all().close)
        if made.reply is not None and not call.stream:
            await self._whole(passage, made.reply)
            return
        for event in shapes.events(call, made.reply) if made.reply else ():
            await self._event(passage, event)
        usage = made.reply.get("usage") if made.reply else made.usage
        if call.wants_usage and usage:
            cost = {} if math.isnan(passage.cost) else {"smallfirst_cost": passage.cost}
            await self._event(passage, {"choices": [], "usage": usage, **cost})
        await self._send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    def _count(self, passage: Passage) -> None:
        monitor, large = self.gateway.monitor, self.gateway.line.large
        monitor.meters.answers.labels(passage.model.name).inc()
        monitor.meters.deferred.inc(passage.deferred)
        monitor.meters.unfitted.inc(passage.unfitted)
        own = passage.line.models[large].cost(passage.made[large].output) if large in passage.made else None
        monitor.answered(passage.cost, own, passage.first_score)

    async def _whole(self, passage: Passage, reply: Json) -> None:
        call = passage.call
        if call.as_text or (call.example.audio and call.fields.get("response_format") in ("srt", "vtt")):
            body, kind = reply["text"].encode(errors="replace"), "text/plain; charset=utf-8"
        else:
            body, kind = encoded(reply | {"model": passage.model.name}), "application/json"
        await self._start(passage, {"content-type": kind, "content-length": str(len(body))}, live=False)
        await self._send({"type": "http.response.body", "body": body})

    async def _event(self, passage: Passage, event: Json, live: bool = False) -> None:
        if self._opening is None:
            self._opening = {} if passage.call.example.audio else shapes.header(passage.call, chunk=True)
            await self._start(passage, {"content-type": "text/event-stream", "cache-control": "no-cache"}, live)
        body = b"data: " + encoded(event | self._opening | {"model": passage.model.name}) + b"\n\n"
        try:
            async with asyncio.timeout(SEND_SECONDS):
                await self._send({"type": "http.response.body", "body": body, "more_body": True})
        except TimeoutError:
            raise ClientDisconnect from None

    async def _start(self, passage: Passage, headers: dict[str, str], live: bool) -> None:
        ours = {
            "model": quote(passage.model.name, safe="/:@"),
            "deferred": json.dumps(passage.deferred),
            "score": passage.last_score,
            # A live stream's own cost is not yet known.
            "cost-so-far" if live else "cost": None if math.isnan(passage.cost) else passage.cost,
            "cost-unit": self.gateway.line.unit,
        }
        headers |= {f"x-smallfirst-{name}": str(value) for name, value in ours.items() if value is not None}
        pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": pairs})


def _unexpected(error: Exception) -> Refusal:
    """The log names the place and not the message, which may quote a prompt."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    log.error(f"A request failed with {type(error).__name__} in {place.name}, line {place.lineno} of {place.filename}.")
    return Refusal(500, "The gateway failed on this request. Its log says where.")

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

from smallfirst.cascade.runner import Answering, Runner
from smallfirst.core.messages import Json
from smallfirst.core.output import Delta, Output
from smallfirst.core.progress import log
from smallfirst.gateway.audits import Auditor
from smallfirst.gateway.calls import Call
from smallfirst.gateway.errors import Refusal
from smallfirst.gateway.monitor import Monitor
from smallfirst.protocols.openai import responses
from smallfirst.protocols.openai.requests import wants_logprobs

LEFT = 499
SEND_SECONDS = 60  # for a client to take one event of a stream

Read = Callable[[ExitStack], Awaitable[Call]]  # an upload's file lives as long as the stack


@dataclass
class Gateway:
    runner: Runner
    auditor: Auditor
    monitor: Monitor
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
        output = await self._run(call, files)
        if output.error:
            raise Refusal.of(self._answering.model(0).name, output)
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
            cost = {} if math.isnan(self._cost) else {"smallfirst_cost": self._cost}
            await self._event({"choices": [], "usage": usage, **cost})
        await self._send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _run(self, call: Call, files: ExitStack) -> Output:
        gateway = self.gateway
        request = call.request
        asked_at = time.time()
        drawn = gateway.auditor.draw()
        if request.audio:  # whose hash reads the file
            await asyncio.to_thread(lambda: request.input_hash)
        # A model in this process streams no log-probs, so its answer is held for a client that wants them.
        last = gateway.runner.models[gateway.runner.stages[-1].model]
        live = call.stream and (bool(last.signature.server) or not wants_logprobs(request))
        self._answering = Answering(gateway.runner, [request], self._pass_on if live else None, for_fitting=drawn)
        try:
            await self._answering.run()
        except BaseException:
            gateway.monitor.wasted(self._cost)
            if drawn:
                gateway.auditor.drop("unanswered")
            raise
        output = self._answering.answer(0)
        if output.error:
            gateway.monitor.wasted(self._cost)
        else:
            self._count()
        if drawn:
            gateway.auditor.begin(self._answering, asked_at, files.pop_all().close)
        return output

    @property
    def _cost(self) -> float:
        """So far. NaN where a server gave no usage."""
        return float(self._answering.decisions.cost[0])

    def _count(self) -> None:
        monitor = self.gateway.monitor
        decisions = self._answering.decisions
        model = self._answering.model(0)
        monitor.meters.answers.labels(model.name).inc()
        monitor.meters.deferred.inc(bool(decisions.stage[0]))
        monitor.meters.unfitted.inc(bool(self._answering.unfitted[0]))
        by_large = model.stage.model == self.gateway.runner.large
        large_cost = float(decisions.costs[decisions.stage[0], 0]) if by_large else None
        first_score = float(decisions.first_score[0])
        monitor.answered(self._cost, large_cost, None if math.isnan(first_score) else first_score)

    async def _whole(self, call: Call, reply: Json) -> None:
        if call.as_text:
            body = reply["text"].encode(errors="replace")
        else:
            body = encoded(reply | {"model": self._answering.model(0).name})
        kind = "text/plain; charset=utf-8" if call.as_text else "application/json"
        await self._start({"content-type": kind, "content-length": str(len(body))}, live=False)
        await self._send({"type": "http.response.body", "body": body})

    async def _pass_on(self, delta: Delta) -> None:
        self._streamed.append(Delta(delta.text, delta.finish_reason))
        await self._event(responses.event(self._answering.requests[0], delta), live=True)

    async def _event(self, event: Json, live: bool = False) -> None:
        if self._opening is None:
            request = self._answering.requests[0]
            self._opening = {} if request.audio else responses.header(request, chunk=True)
            await self._start({"content-type": "text/event-stream", "cache-control": "no-cache"}, live)
            self._opening["model"] = self._answering.model(0).name
        body = b"data: " + encoded(event | self._opening) + b"\n\n"
        try:
            async with asyncio.timeout(SEND_SECONDS):
                await self._send({"type": "http.response.body", "body": body, "more_body": True})
        except TimeoutError:
            raise ClientDisconnect from None

    async def _start(self, headers: dict[str, str], live: bool) -> None:
        decisions = self._answering.decisions
        figures = {
            "score": float(decisions.score[0]),
            "cost-so-far" if live else "cost": self._cost,  # a live stream's own cost is not yet known
        }
        ours = {
            "model": quote(self._answering.model(0).name, safe="/:@"),
            "deferred": json.dumps(bool(decisions.stage[0])),
            "cost-unit": self.gateway.runner.unit,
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

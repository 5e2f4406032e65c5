"""One request from its first byte to its last: its place in the queue, its errors, and a client that leaves."""

import asyncio
import json
import time
import traceback
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from smallfirst.core.messages import Json
from smallfirst.core.progress import log
from smallfirst.gateway.client_errors import ClientError, is_header, request_id_headers
from smallfirst.gateway.prometheus import PrometheusMetrics
from smallfirst.gateway.tracing import REQUEST_ID, Tracing
from smallfirst.gateway.traffic_accounts import LEFT, CallRecord, TrafficAccounts
from smallfirst.models.remote.forwarding import TRACE_HEADERS
from smallfirst.protocols.protocol import Protocol, StreamWriter

SEND_SECONDS = 60  # for a client to take one piece of a stream


@dataclass
class RequestQueue:
    meters: PrometheusMetrics
    accounts: TrafficAccounts
    tracing: Tracing | None
    max_requests: int
    in_flight: int = 0

    def count(self, record: CallRecord, seconds: float) -> None:
        self.meters.requests.labels(record.status).inc()
        self.meters.seconds.labels(record.task or "").observe(seconds)
        self.accounts.add(record)


def encoded(body: Json) -> bytes:
    return json.dumps(body, separators=(",", ":")).encode()


def refused(refusal: ClientError, protocol: Protocol) -> Response:
    problem = refusal.problem
    return Response(encoded(protocol.error(problem)), problem.status, _own_id() | refusal.headers, "application/json")


def _own_id() -> dict[str, str]:
    """The client's id for its request, which comes back where no server gave one."""
    return request_id_headers((TRACE_HEADERS.get() or {}).get(REQUEST_ID))


class Connection:
    """The way back to one client. `streaming` is set once events have begun."""

    def __init__(self, protocol: Protocol, send: Send, record: CallRecord) -> None:
        self.protocol = protocol
        self.record = record
        self.status = 200
        self.files = ExitStack()  # an upload's file lives as long as these
        self.begun = False
        self.streaming: StreamWriter | None = None
        self._send = send

    async def begin(self, headers: Mapping[str, str], status: int = 200) -> None:
        self.begun = True
        self.status = status
        pairs = [(name.encode(), value.encode()) for name, value in {**_own_id(), **headers}.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": pairs})

    async def whole(self, body: bytes, headers: Mapping[str, str], kind: str = "application/json") -> None:
        await self.begin({"content-type": kind, "content-length": str(len(body)), **headers})
        await self.end(body)

    async def piece(self, body: bytes) -> None:
        try:
            async with asyncio.timeout(SEND_SECONDS):
                await self._send({"type": "http.response.body", "body": body, "more_body": True})
        except TimeoutError:
            raise ClientDisconnect from None

    async def end(self, body: bytes = b"") -> None:
        await self._send({"type": "http.response.body", "body": body})

    def event(self, event: Json) -> bytes:
        name = str(event.get("type")) if self.protocol.names_events else ""
        return (f"event: {name}\n".encode() if name and is_header(name) else b"") + b"data: " + encoded(event) + b"\n\n"


Work = Callable[[Connection], Awaitable[None]]
Read = Callable[[Connection], Awaitable[Work]]  # reads the body, and gives what is then to be done


class CancellableResponse(Response):
    """A response that does the work while it is sent, so that it can stop when the client is gone."""

    def __init__(self, queue: RequestQueue, protocol: Protocol, route: str, record: CallRecord, read: Read) -> None:
        super().__init__()
        self.queue = queue
        self.protocol = protocol
        self.route = route
        self.record = record
        self.read = read

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        queue = self.queue
        began = time.perf_counter()
        queue.in_flight += 1
        try:
            with queue.tracing.request(scope["method"], self.route, self.record) if queue.tracing else nullcontext():
                await self._answer(scope, receive, send)
        finally:
            queue.in_flight -= 1
            queue.count(self.record, time.perf_counter() - began)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = Connection(self.protocol, send, self.record)
        try:
            if self.queue.in_flight > self.queue.max_requests:
                raise ClientError(429, "The gateway's queue is full. Try again shortly.", "queue_full", wait="1")
            with connection.files:
                work = await self.read(connection)
                is_done = await _until_gone(work(connection), receive)
                self.record.status = connection.status if is_done else LEFT
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = error if isinstance(error, ClientError) else _unexpected(error)
            error.__traceback__ = None  # whose frames hold the request, in a cycle with this one
            self.record.status = refusal.problem.status
            if not connection.begun:
                await refused(refusal, self.protocol)(scope, receive, send)
            elif connection.streaming:
                await connection.end(connection.event(connection.streaming.failure(refusal.problem)))
            # Any other reply is left without its end, which is how HTTP says that it broke.


async def _until_gone(work: Awaitable[None], receive: Receive) -> bool:
    """Whether the work was done before the client left."""
    task = asyncio.ensure_future(work)
    # The body has been read, so the next message says that the connection or the reply has ended.
    watcher = asyncio.ensure_future(receive())
    watcher.add_done_callback(lambda _: task.cancel())
    try:
        await task
    except asyncio.CancelledError:
        if not watcher.done():
            raise
        return False
    finally:
        watcher.cancel()
    return True


def _unexpected(error: Exception) -> ClientError:
    """The log names the place and not the message, which may quote a prompt."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    log.error(f"A request failed with {type(error).__name__} in {place.name}, line {place.lineno} of {place.filename}.")
    return ClientError(500, "The gateway failed on this request. Its log says where.")

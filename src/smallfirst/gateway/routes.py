"""The routes."""

import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import get_args

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.responses import HTMLResponse

from smallfirst.core.messages import Json
from smallfirst.core.progress import log
from smallfirst.gateway.auth import unauthorised
from smallfirst.gateway.client_errors import ClientError
from smallfirst.gateway.connection import CancellableResponse, Connection, RequestQueue, Work, encoded, refused
from smallfirst.gateway.home.status_page import page_of
from smallfirst.gateway.home.task_state import Phase
from smallfirst.gateway.loaded_tasks import LoadedTasks
from smallfirst.gateway.passthrough import (
    METHODS,
    AllowedRoute,
    PassthroughRequest,
    pass_on,
    require_allowed,
    without_address,
)
from smallfirst.gateway.passthrough_cost import UNBILLED, PassthroughUsage
from smallfirst.gateway.replica import Replica
from smallfirst.gateway.reply_writer import ReplyWriter
from smallfirst.gateway.request_parsing import (
    MAX_JSON_BYTES,
    MAX_UPLOAD_BYTES,
    ClientCall,
    body_of,
    call_of,
    read_bytes,
    read_json,
    read_upload,
    within_limit,
)
from smallfirst.gateway.response_store import PREVIOUS, ResponseStore, as_follow_up, is_ours
from smallfirst.models.model_config import Config
from smallfirst.protocols.anthropic.messages_api import Messages
from smallfirst.protocols.openai.chat_requests import CHAT, TRANSCRIPTIONS
from smallfirst.protocols.openai.responses_api import Responses
from smallfirst.protocols.protocol import Protocol
from smallfirst.protocols.protocol_registry import PROTOCOLS

COUNT_TOKENS = f"{Messages.route}/count_tokens"
BYTES_PER_TOKEN = 3  # fewer than usual, so that a client's budget errs on the safe side
MAX_NAMED_FIELDS = 20
FIELD_NAME = re.compile(r"[A-Za-z_.]{1,40}[0-9]?")
PAGE_HEADERS = {
    "content-security-policy": "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'",
    "cache-control": "no-store",
}

Handler = Callable[[Request], Awaitable[Response]]
Reader = Callable[[Request, ExitStack], Awaitable[Work]]


@dataclass
class Gateway:
    """Each method reads one route's request, and gives the work that answers it."""

    replica: Replica
    queue: RequestQueue
    allowed: Sequence[AllowedRoute]
    config: Config
    memory: ResponseStore = field(default_factory=ResponseStore)
    _unknown: set[str] = field(default_factory=set)  # the fields that the log has named

    @property
    def tasks(self) -> LoadedTasks:
        return self.replica.tasks

    async def text(self, request: Request, _: ExitStack) -> Work:
        body = await read_json(request)
        if self.tasks.is_for_another_model(body.get("model")):
            return self._passing(request, encoded(without_address(body)), body.get("model"))
        return self._answering(call_of(_protocol_of(request), body, request.headers))

    async def audio(self, request: Request, files: ExitStack) -> Work:
        limited = within_limit(request, MAX_UPLOAD_BYTES)
        content = await limited.body() if self.replica.home.about.models else b""
        call = await read_upload(limited, files)
        if self.tasks.is_for_another_model(call.model):
            return self._passing(request, content, call.model)
        return self._answering(call)

    async def response(self, request: Request, _: ExitStack) -> Work:
        sent = await read_json(request)
        body = self.memory.restated(sent)
        if self.tasks.is_for_another_model(body.get("model")):
            return self._passing(request, encoded(without_address(body)), body.get("model"))
        call = call_of(_protocol_of(request), body, request.headers)
        return self._answering(as_follow_up(call) if sent.get(PREVIOUS) else call, partial(self.memory.keep, body))

    def _passing(self, request: Request, content: bytes, model: object) -> Work:
        self.queue.meters.passed_through.inc()
        route = request.scope["path"].removeprefix("/v1")
        passed = PassthroughRequest(request.method, route, request.query_params.multi_items(), request.headers, content)
        other = self.tasks.host_of(model)
        if request.method != "POST" or route in UNBILLED or not isinstance(model, str):
            return partial(pass_on, passed, other.last)

        async def work(connection: Connection) -> None:
            usage = PassthroughUsage(route, model, other.last, self.config)
            try:
                await pass_on(passed, other.last, connection, usage.add)
            finally:
                if connection.begun:
                    other.monitor.paid("passed_cost", usage.cost())

        return work

    def _answering(self, call: ClientCall, keep: Callable[[Json], None] | None = None) -> Work:
        if call.bypass:
            self.queue.meters.bypassed.inc()
        self._name_unknown_fields(call)
        task = self.tasks.of(call)
        return lambda connection: ReplyWriter(task, call, connection, keep).run()

    def _name_unknown_fields(self, call: ClientCall) -> None:
        """Otherwise nobody could tell why nothing is saved. Only what looks like a name is logged."""
        for name in call.request.original.unknown[:MAX_NAMED_FIELDS] if call.request.original else ():
            if name not in self._unknown and len(self._unknown) < MAX_NAMED_FIELDS and FIELD_NAME.fullmatch(name):
                self._unknown.add(name)
                log.warning(f"Requests with the field {name} go to the last model, since it may change the answer.")

    async def count_tokens(self, request: Request, _: ExitStack) -> Work:
        body = await read_json(request)
        if self.tasks.is_for_another_model(body.get("model")):
            return self._passing(request, encoded(without_address(body)), body.get("model"))
        call = call_of(_protocol_of(request), body, request.headers)
        last = self.tasks.of(call).last
        if last.signature.engine == "anthropic":
            content = encoded(without_address(body) | {"model": last.signature.model})
            return partial(pass_on, PassthroughRequest("POST", COUNT_TOKENS, (), request.headers, content), last)
        size = len(json.dumps(call.request.stored_input(), ensure_ascii=False).encode(errors="replace"))
        return _sending({"input_tokens": size // BYTES_PER_TOKEN + 1}, {"x-smallfirst-estimated": "true"})

    async def other(self, request: Request, _: ExitStack) -> Work:
        route = "/" + request.path_params["route"]
        is_json = "json" in request.headers.get("content-type", "json").partition(";")[0].casefold()
        id = route.removeprefix(f"{Responses.route}/")
        if is_ours(id) and request.method in ("GET", "DELETE"):
            await read_bytes(request, MAX_JSON_BYTES)
            return _sending(self.memory.response(id) if request.method == "GET" else self.memory.forget(id), {})
        require_allowed(request.method, route, self.allowed)
        content = await read_bytes(request, MAX_JSON_BYTES if is_json else MAX_UPLOAD_BYTES)
        if not content or not is_json:
            return self._passing(request, content, None)
        body = body_of(content)
        return self._passing(request, encoded(without_address(body)), body.get("model"))


def _sending(body: Json, headers: dict[str, str]) -> Work:
    async def work(connection: Connection) -> None:
        await connection.whole(encoded(body), headers)

    return work


def _protocol_of(request: Request) -> Protocol:
    """Where a route has none of its own, the one whose errors the client can read."""
    route = request.scope["path"].removeprefix("/v1")
    if route in PROTOCOLS:
        return PROTOCOLS[route]
    return PROTOCOLS[Messages.route if route == COUNT_TOKENS or "anthropic-version" in request.headers else CHAT]


def make_app(gateway: Gateway, key: str | None) -> FastAPI:
    tasks = gateway.tasks
    meters = gateway.queue.meters

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await tasks.pending.drain()
        for task in tasks.all:
            await task.runner.close()

    app = FastAPI(lifespan=lifespan, openapi_url=None, exception_handlers={HTTPException: _no_route})

    def add(path: str, methods: Sequence[str], handler: Handler) -> None:
        async def guarded(request: Request) -> Response:
            refusal = unauthorised(request, key)
            return refused(refusal, _protocol_of(request)) if refusal else await handler(request)

        app.add_route(path, guarded, list(methods))

    def queued(read: Reader) -> Handler:
        async def handler(request: Request) -> Response:
            return CancellableResponse(gateway.queue, _protocol_of(request), partial(read, request))

        return handler

    async def models(request: Request) -> Response:
        if name := request.path_params.get("name"):
            return _json(_model(name))
        staged = (task.runner.models[stage.model].name for task in tasks.all for stage in task.runner.stages)
        names = dict.fromkeys(["smallfirst", *tasks.named, *staged])
        return _json({"object": "list", "data": [*map(_model, names)], "has_more": False})

    async def metrics(_: Request) -> Response:
        return Response(
            meters.exposition(await gateway.replica.status(), get_args(Phase)), media_type=CONTENT_TYPE_LATEST
        )

    async def status(_: Request) -> Response:
        return _json(await gateway.replica.status())

    async def page(request: Request) -> Response:
        if refusal := unauthorised(request, key, asks_a_person=True):
            return refused(refusal, _protocol_of(request))
        return HTMLResponse(page_of(await gateway.replica.status()), headers=PAGE_HEADERS)

    async def health(_: Request) -> Response:
        return _json({"status": "ok"})

    readers: dict[str, Reader] = dict.fromkeys(PROTOCOLS, gateway.text)
    readers |= {Responses.route: gateway.response, TRANSCRIPTIONS: gateway.audio, COUNT_TOKENS: gateway.count_tokens}
    for route, read in readers.items():
        add(f"/v1{route}", ["POST"], queued(read))
    add("/v1/models", ["GET"], models)
    add("/v1/models/{name:path}", ["GET"], models)
    add("/v1/{route:path}", METHODS, queued(gateway.other))
    add("/metrics", ["GET"], metrics)
    add("/status", ["GET"], status)
    app.add_route("/", page)
    app.add_route("/healthz", health)
    return app


def _json(body: Json) -> Response:
    return Response(encoded(body), media_type="application/json")


def _model(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "smallfirst"}


async def _no_route(request: Request, error: Exception) -> Response:
    message = (
        "The gateway's routes lie under /v1. OpenAI's clients need that in their base URL, and Anthropic's add it."
    )
    return refused(ClientError(getattr(error, "status_code", 404), message, "unknown_url"), _protocol_of(request))

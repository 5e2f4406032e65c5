"""The application: every route, and which key opens it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import get_args

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from smallfirst.core.messages import Json
from smallfirst.gateway.auth import Access, Keys
from smallfirst.gateway.client_errors import ClientError
from smallfirst.gateway.connection import CancellableResponse, RequestQueue, encoded, refused
from smallfirst.gateway.draining import Readiness
from smallfirst.gateway.home.database import DatabaseUnavailable
from smallfirst.gateway.home.task_state import Phase
from smallfirst.gateway.model_routes import ModelRoutes, Reader, protocol_of
from smallfirst.gateway.passthrough import METHODS
from smallfirst.gateway.status import pages
from smallfirst.gateway.status.history import events_of
from smallfirst.gateway.tracing import forward_trace_headers
from smallfirst.gateway.traffic_accounts import CallRecord

PAGE_HEADERS = {
    "content-security-policy": "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'",
    "cache-control": "no-store",
}
ASKS_FOR_A_PASSWORD = {"www-authenticate": 'Basic realm="smallfirst: the key is the password"'}

Handler = Callable[[Request], Awaitable[Response]]


def make_app(routes: ModelRoutes, queue: RequestQueue, keys: Keys, readiness: Readiness) -> Starlette:
    replica, tasks = routes.replica, routes.tasks

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        yield
        await tasks.pending.drain()
        for task in tasks.all:
            await task.runner.close()

    app = Starlette(lifespan=lifespan, exception_handlers={HTTPException: _no_route})

    def add_queued(path: str, methods: Sequence[str], read: Reader) -> None:
        async def handler(request: Request) -> Response:
            forward_trace_headers(request.headers)
            protocol = protocol_of(request)
            try:
                key = keys.admit(request.headers, "models")
            except ClientError as refusal:
                queue.count(CallRecord(status=refusal.problem.status), 0.0)
                return refused(refusal, protocol)
            return CancellableResponse(
                queue, protocol, path, CallRecord(key.name if key else None), partial(read, request)
            )

        app.add_route(path, handler, list(methods))

    def add(path: str, access: Access, handler: Handler) -> None:
        async def guarded(request: Request) -> Response:
            try:
                keys.admit(request.headers, access)
                return await handler(request)
            except ClientError as refusal:
                return _refusal_page(refusal) if access == "page" else refused(refusal, protocol_of(request))

        app.add_route(path, guarded)

    async def models(request: Request) -> Response:
        if name := request.path_params.get("name"):
            return _json(_model(name))
        staged = (task.runner.models[stage.model].name for task in tasks.all for stage in task.runner.stages)
        names = dict.fromkeys(["smallfirst", *tasks.named, *staged])
        return _json({"object": "list", "data": [*map(_model, names)], "has_more": False})

    async def metrics(_: Request) -> Response:
        exposition = queue.meters.exposition(await replica.status(), get_args(Phase))
        return Response(exposition, media_type=CONTENT_TYPE_LATEST)

    async def status(_: Request) -> Response:
        return _json(await replica.status())

    async def page(_: Request) -> Response:
        return _page(await asyncio.to_thread(pages.status_page, await replica.status()))

    async def history(request: Request) -> Response:
        task, before = request.query_params.get("task", ""), request.query_params.get("before", "")
        try:
            newest = int(before) if before.isdecimal() and len(before) < 19 else None
            events = await asyncio.to_thread(events_of, replica.home, task, newest, pages.EVENTS_A_PAGE + 1)
        except DatabaseUnavailable as error:
            raise ClientError(503, str(error)) from None
        return _page(pages.history_page(task, events))

    async def health(_: Request) -> Response:
        return _json({"status": "ok"})

    async def ready(_: Request) -> Response:
        return _json({"status": "ready"}) if readiness.probe() else _json({"status": "draining"}, 503)

    for route, read in routes.readers.items():
        add_queued(f"/v1{route}", ["POST"], read)
    add("/v1/models", "figures", models)
    add("/v1/models/{name:path}", "figures", models)
    add_queued("/v1/{route:path}", METHODS, routes.other)
    add("/metrics", "figures", metrics)
    add("/status", "figures", status)
    add("/", "page", page)
    add("/history", "page", history)
    app.add_route("/healthz", health)
    app.add_route("/readyz", ready)
    return app


def _json(body: Json, status: int = 200) -> Response:
    return Response(encoded(body), status, media_type="application/json")


def _page(html: str, status: int = 200) -> Response:
    """A client's text may hold half of a surrogate pair."""
    return HTMLResponse(
        html.encode(errors="replace"), status, PAGE_HEADERS | (ASKS_FOR_A_PASSWORD if status == 401 else {})
    )


def _refusal_page(refusal: ClientError) -> Response:
    return _page(pages.refusal_page(refusal.problem.status, refusal.problem.message), refusal.problem.status)


def _model(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "smallfirst"}


async def _no_route(request: Request, error: Exception) -> Response:
    message = (
        "The gateway's routes lie under /v1. OpenAI's clients need that in their base URL, and Anthropic's add it."
    )
    return refused(ClientError(getattr(error, "status_code", 404), message, "unknown_url"), protocol_of(request))

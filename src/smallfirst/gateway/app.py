"""The routes, who may call them, and how much they may send."""

import asyncio
import hmac
import ipaddress
import re
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from urllib.parse import urlsplit

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.types import Message

from smallfirst.core.messages import Json
from smallfirst.gateway.calls import Call, parse, transcription
from smallfirst.gateway.errors import Refusal
from smallfirst.gateway.responding import Gateway, Responding, encoded, refused
from smallfirst.protocols.openai.requests import Route

MAX_JSON_BYTES = 16 * 2**20
MAX_UPLOAD_BYTES = 26 * 2**20  # OpenAI's 25 MB, and the form around it
READ_SECONDS = 120
MAX_FORM_FIELDS = 100

Handler = Callable[[Request], Awaitable[Response]]


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def make_app(gateway: Gateway, key: str | None) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await gateway.served.auditor.drain()
        await gateway.served.runner.close()

    app = FastAPI(lifespan=lifespan, openapi_url=None, exception_handlers={HTTPException: _no_route})
    names = ["smallfirst", *(gateway.served.runner.models[stage.model].name for stage in gateway.served.runner.stages)]

    def add(path: str, method: str, handler: Handler) -> None:
        async def guarded(request: Request) -> Response:
            refusal = _unauthorised(request, key)
            return refused(refusal) if refusal else await handler(request)

        app.add_route(path, guarded, [method])

    def text(route: Route) -> Handler:
        async def handler(request: Request) -> Response:
            async def read(_: ExitStack) -> Call:
                return parse(route, await _limited(request, MAX_JSON_BYTES).body(), gateway.served.template)

            return Responding(gateway, read)

        return handler

    async def audio(request: Request) -> Response:
        return Responding(gateway, lambda files: _upload(_limited(request, MAX_UPLOAD_BYTES), files))

    async def models(request: Request) -> Response:
        name = request.path_params.get("name")
        return _json(_model(name) if name else {"object": "list", "data": [*map(_model, dict.fromkeys(names))]})

    async def metrics(_: Request) -> Response:
        return Response(generate_latest(gateway.served.monitor.meters.registry), media_type=CONTENT_TYPE_LATEST)

    async def status(_: Request) -> Response:
        return _json(gateway.served.monitor.status())

    async def health(_: Request) -> Response:
        return _json({"status": "ok"})

    add("/v1/chat/completions", "POST", text("/chat/completions"))
    add("/v1/completions", "POST", text("/completions"))
    add("/v1/audio/transcriptions", "POST", audio)
    add("/v1/models", "GET", models)
    add("/v1/models/{name:path}", "GET", models)
    add("/metrics", "GET", metrics)
    add("/status", "GET", status)
    app.add_route("/healthz", health)
    return app


def _json(body: Json) -> Response:
    return Response(encoded(body), media_type="application/json")


def _model(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "smallfirst"}


async def _no_route(_: Request, error: Exception) -> Response:
    routes = "POST /v1/chat/completions, /v1/completions and /v1/audio/transcriptions, and GET /v1/models"
    return refused(Refusal(getattr(error, "status_code", 404), f"The gateway has {routes}.", "unknown_url"))


def _unauthorised(request: Request, key: str | None) -> Refusal | None:
    if key:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        valid = scheme.casefold() == "bearer" and hmac.compare_digest(given.strip().encode("latin-1"), key.encode())
        return None if valid else Refusal(401, "The API key is missing or wrong.", "invalid_api_key")
    # Without a key, a web page in the user's browser could otherwise spend their money.
    try:
        places = [f"//{request.headers.get('host', 'localhost')}", *request.headers.getlist("origin")]
        if all(is_loopback(urlsplit(place).hostname) for place in places):
            return None
    except ValueError:
        pass
    return Refusal(403, "Without SMALLFIRST_API_KEY, the gateway answers only to localhost. Set one.")


def _limited(request: Request, limit: int) -> Request:
    """The same request, which refuses to be read past `limit` bytes or for too long."""
    too_large = Refusal(413, f"The body is over {limit // 2**20} MiB.", "request_too_large")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    size, deadline = 0, asyncio.get_running_loop().time() + READ_SECONDS

    async def receive() -> Message:
        nonlocal size
        try:
            async with asyncio.timeout_at(deadline):
                message = await request.receive()
        except TimeoutError:
            raise Refusal(408, f"The body took over {READ_SECONDS} s to arrive.") from None
        if (size := size + len(message.get("body", b""))) > limit:
            raise too_large
        return message

    return Request(request.scope, receive)


async def _upload(request: Request, files: ExitStack) -> Call:
    try:
        async with request.form(max_files=1, max_fields=MAX_FORM_FIELDS) as form:
            file = form.get("file")
            if not isinstance(file, UploadFile):
                raise Refusal(400, "'file' is missing. Upload the audio as multipart/form-data.", param="file")
            # A server tells the format from the extension, which is all that is kept of the client's name.
            suffix = re.search(r"(\.[A-Za-z0-9]{1,8})?$", file.filename or "")
            path = Path(files.enter_context(tempfile.TemporaryDirectory())) / f"audio{suffix[0] if suffix else ''}"
            await asyncio.to_thread(path.write_bytes, await file.read())
            fields = {
                name: form.getlist(name) if name.endswith("[]") else form[name] for name in form if name != "file"
            }
    except OSError:
        raise Refusal(503, "The gateway has no room for the upload in its temporary folder.") from None
    except (HTTPException, ValueError) as error:
        raise Refusal(400, f"The form cannot be read: {getattr(error, 'detail', 'it is malformed.')}") from None
    return transcription(str(path), {name.removesuffix("[]"): value for name, value in fields.items()})

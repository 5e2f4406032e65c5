"""From a client's bytes to a request, within the limits on size and nesting."""

import asyncio
import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.types import Message

from smallfirst.core.hashing import digest
from smallfirst.core.messages import Json
from smallfirst.core.request import Request
from smallfirst.data.json_files import json_row
from smallfirst.data.row import MAX_NESTING
from smallfirst.gateway.auth import KEY_HEADER
from smallfirst.gateway.client_errors import ClientError
from smallfirst.models.remote.forwarding import CREDENTIALS
from smallfirst.protocols.openai.chat_requests import BadField, read_transcription
from smallfirst.protocols.protocol import Protocol

TASK = "x-smallfirst-task"
BYPASS = "x-smallfirst-bypass"
CALLER_HEADERS = (*CREDENTIALS, KEY_HEADER)
MAX_CONTAINERS = 50_000
MAX_FIELDS = 100_000
MAX_VALUES = 500_000  # an embeddings request may have 300,000 tokens
SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("", "0", "false", "no", "off"), False)
MAX_JSON_BYTES = 32 * 2**20  # as much as Anthropic takes
MAX_UPLOAD_BYTES = 26 * 2**20  # OpenAI's 25 MB, and the form around it
READ_SECONDS = 120
MAX_FORM_FIELDS = 100


@dataclass(frozen=True)
class ClientCall:
    request: Request
    model: str | None  # as the client named it
    task: str | None
    bypass: bool
    stream: bool
    as_text: bool = False  # a transcription's reply
    caller: str | None = None  # whose cached answers it may get


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except BadField as error:
        raise ClientError(400, str(error), param=error.name) from None


def body_of(content: bytes) -> Json:
    _require_few_values(content)
    try:
        text = content.decode("utf-8-sig")
        row = json_row("", json.loads(text, parse_constant=int), text)
    except RecursionError:
        raise ClientError(400, f"The body is nested more than {MAX_NESTING} levels deep.") from None
    except ValueError:
        raise ClientError(400, "The body is not valid JSON in UTF-8.") from None
    if row.problem:
        raise ClientError(400, f"The body cannot be read: {row.problem.partition('. ')[0].rstrip('.')}.")
    return dict(row.fields)


def _require_few_values(content: bytes) -> None:
    """The work on a body grows with its values more than with its bytes, so they are counted before it is parsed."""
    if _are_few(content):
        return
    unescaped = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 2 * (MAX_VALUES + MAX_FIELDS) or not _are_few(b"".join(unescaped.split(b'"')[::2])):
        message = (
            f"A body may have {MAX_CONTAINERS:,} lists and objects, {MAX_FIELDS:,} fields and {MAX_VALUES:,} values."
        )
        raise ClientError(413, message, "request_too_large")


def _are_few(content: bytes) -> bool:
    containers = content.count(b"[") + content.count(b"{")
    return containers <= MAX_CONTAINERS and content.count(b":") <= MAX_FIELDS and content.count(b",") < MAX_VALUES


def call_of(protocol: Protocol, body: Json, headers: Mapping[str, str]) -> ClientCall:
    with _refusing():
        request = protocol.read_request(body, headers)
    return ClientCall(request, *_addressed(body, headers), bool(body.get("stream")), caller=_caller(headers))


def _caller(headers: Mapping[str, str]) -> str | None:
    wants_fresh = re.search("no-cache|no-store", headers.get("cache-control", ""), re.IGNORECASE)
    return None if wants_fresh else digest([headers.get(name) for name in CALLER_HEADERS])


def transcription(path: str, form: Json, headers: Mapping[str, str]) -> ClientCall:
    with _refusing():
        request = read_transcription(path, form)
    as_text = form.get("response_format") in ("text", "srt", "vtt")
    return ClientCall(request, *_addressed(form, headers), form.get("stream") == "true", as_text)


def _addressed(body: Json, headers: Mapping[str, str]) -> tuple[str | None, str | None, bool]:
    bypass = SWITCH.get(headers.get(BYPASS, "").strip().casefold())
    if bypass is None:
        raise ClientError(400, f"The header {BYPASS} must be 1 or 0.")
    model = body.get("model")
    return model if isinstance(model, str) else None, headers.get(TASK, "").strip() or None, bypass


async def read_json(request: HttpRequest) -> Json:
    return body_of(await read_bytes(request, MAX_JSON_BYTES))


async def read_bytes(request: HttpRequest, limit: int) -> bytes:
    return await within_limit(request, limit).body()


def within_limit(request: HttpRequest, limit: int) -> HttpRequest:
    """The same request, which refuses to be read past `limit` bytes or for too long."""
    too_large = ClientError(413, f"The body is over {limit // 2**20} MiB.", "request_too_large")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    size, deadline = 0, asyncio.get_running_loop().time() + READ_SECONDS

    async def receive() -> Message:
        nonlocal size
        try:
            async with asyncio.timeout_at(deadline):
                message = await request.receive()
        except TimeoutError:
            raise ClientError(408, f"The body took over {READ_SECONDS} s to arrive.") from None
        if (size := size + len(message.get("body", b""))) > limit:
            raise too_large
        return message

    return HttpRequest(request.scope, receive)


async def read_upload(request: HttpRequest, files: ExitStack) -> ClientCall:
    try:
        async with request.form(max_files=1, max_fields=MAX_FORM_FIELDS) as form:
            file = form.get("file")
            if not isinstance(file, UploadFile):
                raise ClientError(400, "'file' is missing. Upload the audio as multipart/form-data.", param="file")
            # A server tells the format from the extension, which is all that is kept of the client's name.
            suffix = re.search(r"(\.[A-Za-z0-9]{1,8})?$", file.filename or "")
            path = Path(files.enter_context(tempfile.TemporaryDirectory())) / f"audio{suffix[0] if suffix else ''}"
            await asyncio.to_thread(path.write_bytes, await file.read())
            fields = {
                name: form.getlist(name) if name.endswith("[]") else form[name] for name in form if name != "file"
            }
    except OSError:
        raise ClientError(503, "The gateway has no room for the upload in its temporary folder.") from None
    except (HTTPException, ValueError) as error:
        raise ClientError(400, f"The form cannot be read: {getattr(error, 'detail', 'it is malformed.')}") from None
    return transcription(str(path), {name.removesuffix("[]"): value for name, value in fields.items()}, request.headers)

"""Reading what a client sends, within the limits."""

import asyncio
import re
import tempfile
from contextlib import ExitStack
from pathlib import Path

from fastapi import Request
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.types import Message

from smallfirst.core.messages import Json
from smallfirst.gateway.calls import Call, body_of, transcription
from smallfirst.gateway.errors import Refusal

MAX_JSON_BYTES = 32 * 2**20  # as much as Anthropic takes
MAX_UPLOAD_BYTES = 26 * 2**20  # OpenAI's 25 MB, and the form around it
READ_SECONDS = 120
MAX_FORM_FIELDS = 100


async def read_json(request: Request) -> Json:
    return body_of(await read_bytes(request, MAX_JSON_BYTES))


async def read_bytes(request: Request, limit: int) -> bytes:
    return await within_limit(request, limit).body()


def within_limit(request: Request, limit: int) -> Request:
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


async def read_upload(request: Request, files: ExitStack) -> Call:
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
    return transcription(str(path), {name.removesuffix("[]"): value for name, value in fields.items()}, request.headers)

"""Requests to one model on one server, through the official SDK. The engine and the gateway share it."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

import httpx2
import openai

from smallfirst.core.errors import SmallfirstError, first_line
from smallfirst.core.example import Example
from smallfirst.core.output import Output
from smallfirst.core.progress import log
from smallfirst.core.signature import Server, Signature
from smallfirst.engines.remote.replies import Json, Malformed, output_of

Route = Literal["/chat/completions", "/completions", "/audio/transcriptions"]

OPENAI_HOST = "api.openai.com"
DEFAULT_TIMEOUT = 600.0
LIMITS = ("max_tokens", "max_completion_tokens")
LONGEST_PAUSE = 120  # seconds; the SDK gives up on a request that is asked to wait longer
IDLE_SECONDS = 2  # under the 5 s after which most servers close a connection


class Failure(Exception):
    """A request that gave no answer. `reason` is ours, and `detail` the server's, which may quote the input."""

    def __init__(self, reason: str, status: int | None = None, detail: str = "", body: Json | None = None) -> None:
        super().__init__(f"{reason}: {detail}" if detail else reason)
        self.reason, self.status, self.detail, self.body = reason, status, detail, body or {}
        self.retry_after: str | None = None


@dataclass(frozen=True)
class Request:
    """`fields` are a gateway client's own, which pass through."""

    example: Example
    logprobs: bool
    fields: Json = field(default_factory=dict)
    limited: bool = True  # whether the signature's limit on tokens holds


class Client:
    def __init__(self, signature: Signature, retries: int) -> None:
        self.signature, self.server = signature, signature.server or Server()
        self.timeout = self.server.timeout or DEFAULT_TIMEOUT
        self._key = api_key(signature.model, self.server)
        self._resume_at = 0.0
        # A redirect would carry the prompt to an address that nobody named.
        transport = openai.DefaultAioHttpClient(
            follow_redirects=False,
            limits=httpx2.Limits(max_connections=2**16, keepalive_expiry=IDLE_SECONDS),
            event_hooks={"response": [self._note_pause]} if retries else None,
        )
        self._sdk = openai.AsyncOpenAI(
            api_key=self._key or "none",
            base_url=self.server.base_url,
            timeout=httpx2.Timeout(self.timeout, connect=min(self.timeout, 10)),
            max_retries=retries,
            http_client=transport,
        )
        # Ollama knows only the first name of the limit, and OpenAI's reasoning models only the second.
        self._refused = {LIMITS[0]} if self._sdk.base_url.host == OPENAI_HOST else set()

    async def close(self) -> None:
        await self._sdk.close()

    def route(self, example: Example) -> Route:
        if example.audio:
            return "/audio/transcriptions"
        return "/completions" if self.signature.completions and example.prompt else "/chat/completions"

    async def ask(self, request: Request) -> tuple[Json, Output]:
        """The server's reply, and the output in it."""
        response, asked = await self._send(request, stream=False)
        with self._failing():
            is_json = request.fields.get("response_format") not in ("text", "srt", "vtt") or not request.example.audio
            reply = response.json() if is_json else {"text": response.text}
            output = output_of(reply, asked, request.example.wants_json)
        if request.logprobs and not asked:
            output.fault = "refused"
        return reply, output

    async def stream(self, request: Request) -> AsyncGenerator[Json, None]:
        chunks, _ = await self._send(request, stream=True)
        with self._failing():
            async with chunks:
                async for chunk in chunks:
                    if not isinstance(chunk, dict):
                        raise Malformed
                    yield chunk

    async def _send(self, request: Request, stream: bool) -> tuple[Any, bool]:
        """The response, and whether it was asked for log-probs. A field of ours that the server refuses is dropped."""
        refused = set(self._refused)
        while True:
            if (pause := self._resume_at - time.monotonic()) > 0:
                await asyncio.sleep(pause)
            body = self._body(request, stream, refused)
            try:
                with self._failing():
                    response = await self._post(request.example, body, stream)
                break
            except Failure as failure:
                refused |= _named_in(failure, request.example)
                if self._body(request, stream, refused) == body:
                    raise
        # A client's own fields could be the cause of a refusal, and must not change what others get.
        if not request.fields:
            if "temperature" in refused - self._refused:
                log.warning(f"{self.signature.model} refuses a temperature, so it runs at its own.")
            self._refused |= refused
        return response, "logprobs" in body or "include" in body

    async def _post(self, example: Example, body: Json, stream: bool) -> Any:
        options: Any = {"stream": True, "stream_cls": openai.AsyncStream[object]} if stream else {}
        if example.audio:
            path = Path(example.audio)
            options["files"] = [("file", (path.name, await asyncio.to_thread(path.read_bytes)))]
            options["options"] = {"headers": {"Content-Type": "multipart/form-data"}}
        # The raw response spares the SDK's models, which cost more than all else in the gateway.
        return await self._sdk.post(
            self.route(example), cast_to=object if stream else httpx2.Response, body=body, **options
        )

    def _body(self, request: Request, stream: bool, refused: set[str]) -> Json:
        signature, example, route = self.signature, request.example, self.route(request.example)
        ours: Json = {} if signature.decoding.temperature is None else {"temperature": signature.decoding.temperature}
        signals: Json = {"logprobs": True, "top_logprobs": 2}
        given: Json = {}
        if route == "/audio/transcriptions":
            ours |= {"language": signature.decoding.language} if signature.decoding.language else {}
            signals = {"include": ["logprobs"], "response_format": "json"}
        elif route == "/completions":
            given, signals = {"prompt": example.prompt}, {"logprobs": 2}
        else:
            given = {"messages": example.chat(signature.system)}
            given |= {name: value for name in ("tools", "response_format") if (value := getattr(example, name))}
        body = {name: value for name, value in ours.items() if name not in refused}
        body |= signature.extra | request.fields | given | {"model": signature.model}
        if request.limited and signature.decoding.max_new_tokens and not example.audio:
            limits = [signature.decoding.max_new_tokens, *(body.pop(name) for name in LIMITS if name in body)]
            body[LIMITS[0] if route == "/completions" else LIMITS[1] if LIMITS[0] in refused else LIMITS[0]] = min(
                limit for limit in limits if limit
            )
        if request.logprobs and "logprobs" not in refused:
            body |= {name: max(value, body.get(name) or 0) if value == 2 else value for name, value in signals.items()}
        if stream:
            body["stream"] = True
            if "stream_options" not in refused and not example.audio:
                body["stream_options"] = {"include_usage": True}
        return body

    async def _note_pause(self, response: httpx2.Response) -> None:
        """The SDK makes a refused request wait. This holds back the new ones too."""
        wait = response.headers.get("retry-after", "")
        if response.status_code == 429 and wait.isdecimal() and int(wait) <= LONGEST_PAUSE:
            self._resume_at = max(self._resume_at, time.monotonic() + int(wait))

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except openai.APIStatusError as error:
            status, body = error.status_code, error.body if isinstance(error.body, dict) else {}
            # A refusal of a key may quote it.
            detail = "" if status in (401, 403) else self._safe(body.get("message") or error.body or "")
            failure = Failure(f"answered HTTP {status}", status, detail, body)
            failure.retry_after = error.response.headers.get("retry-after")
            raise failure from None
        except (openai.APITimeoutError, httpx2.TimeoutException, TimeoutError) as error:
            unreached = isinstance(error.__cause__, httpx2.ConnectTimeout)
            raise Failure("cannot be reached" if unreached else "timed out") from None
        except (openai.APIConnectionError, httpx2.HTTPError):
            raise Failure("cannot be reached, or broke the connection") from None
        except openai.APIError as error:
            raise Failure("failed within its stream", detail=self._safe(error.message)) from None
        except OSError as error:
            raise Failure("cannot be sent the input", 400, first_line(error)) from None
        except (ValueError, RecursionError):
            raise Failure("gave a reply that is not in OpenAI's shape") from None

    def _safe(self, message: Any) -> str:
        text = str(message).replace(self._key, "[key]") if self._key else str(message)
        return first_line(ValueError(text)).encode(errors="replace").decode() if text.strip() else ""


def _named_in(failure: Failure, example: Example) -> set[str]:
    """Which of the fields that we add a refusal is about. It may quote the input, which could name one by chance."""
    said = f"{failure.body.get('param')} {failure.detail}".casefold().replace("log probs", "logprobs")
    names = {name for name in ("logprobs", "temperature", "stream_options") if name in said}
    names |= {LIMITS[0]} if all(word in said for word in (*LIMITS, "supported")) else set()
    quoted = {name for name in names if name in example.as_text().casefold() and name != failure.body.get("param")}
    return names - quoted if failure.status in (400, 422) else set()


def api_key(model: str, server: Server) -> str | None:
    """OpenAI's key goes only to the SDK's own address. Any other server gets the key that was named for it, or none."""
    host = urlsplit(server.base_url or os.environ.get("OPENAI_BASE_URL") or f"//{OPENAI_HOST}").hostname
    name = server.api_key_env or ("OPENAI_API_KEY" if not server.base_url or host == OPENAI_HOST else None)
    key = os.environ.get(name or "", "").strip()
    if not key and (server.api_key_env or host == OPENAI_HOST):
        raise SmallfirstError(f"{model} needs a key, and the environment variable {name} is empty. Set it.")
    if not (key.isascii() and key.isprintable()):
        raise SmallfirstError(f"The environment variable {name} holds characters that no key has. Set it again.")
    return key or None

"""Requests to one model on one server, through the official SDK."""

import asyncio
import concurrent.futures
import json
import os
import ssl
from collections import Counter
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import httpx2
import openai

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.messages import Json
from smallfirst.core.output import Failure
from smallfirst.core.progress import log
from smallfirst.core.request import Request
from smallfirst.core.signature import AZURE_HOSTS, OPENAI_HOST, Server, Signature
from smallfirst.data.audio import as_upload
from smallfirst.engines.remote.failures import Failed, cap_reply, failing, refusal
from smallfirst.protocols.base import Protocol, Uncarriable, without_input
from smallfirst.protocols.openai.replies import Malformed
from smallfirst.protocols.openai.requests import LIMITS, REASONING, write_request
from smallfirst.protocols.registry import PROTOCOLS

DEFAULT_TIMEOUT = 600.0
IDLE_SECONDS = 2  # under the 5 s after which most servers close a connection
REFUSALS = 3  # of a field that the server has never taken, before it is no longer sent
SDK_REPORTS = "X-Stainless"  # headers that describe this machine
DROPPABLE = ("logprobs", "temperature", "top_p", "stream_options")


class Client:
    """Each call is one try, and raises `Failed`."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        server = signature.server or Server()
        timeout = server.timeout or DEFAULT_TIMEOUT
        self._key = self.api_key(signature.model, server)
        # A redirect would carry the prompt to an address that nobody named.
        self._http = openai.DefaultAioHttpClient(
            follow_redirects=False,
            verify=_trusted(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")),
            limits=httpx2.Limits(max_connections=2**16, keepalive_expiry=IDLE_SECONDS),
            timeout=httpx2.Timeout(timeout, connect=min(timeout, 10)),
            event_hooks={"response": [cap_reply]},
        )
        self._query = dict(parse_qsl((server.base_url or "").partition("?")[2]))
        self._sdk, self._base_url = self._connected(server)
        headers = self._sdk.default_headers | self._sdk.auth_headers
        headers = {name: value for name, value in headers.items() if not name.startswith(SDK_REPORTS)}
        self._headers = httpx2.Headers({name: value for name, value in headers.items() if isinstance(value, str)})
        self._headers["accept-encoding"] = self._http.headers["accept-encoding"]
        self._urls = {route: self._url(route) for route in PROTOCOLS}
        # Ollama knows only the first name of the limit, and OpenAI's reasoning models only the second.
        self._left_out = {LIMITS[0]} if self._sdk.base_url.host == OPENAI_HOST else set()
        self._taken: set[str] = set()
        self._refusals = Counter[str]()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._process = os.getpid()

    @staticmethod
    def api_key(model: str, server: Server) -> str | None:
        """OpenAI's key goes only to the SDK's own address. Any but Azure's gets the key named for it, or none."""
        host = urlsplit(server.base_url or os.environ.get("OPENAI_BASE_URL") or f"//{OPENAI_HOST}").hostname
        name = server.api_key_env or ("OPENAI_API_KEY" if not server.base_url or host == OPENAI_HOST else None)
        name = name or ("AZURE_OPENAI_API_KEY" if (host or "").endswith(AZURE_HOSTS) else None)
        return key_in(name, model, required=bool(server.api_key_env) or host == OPENAI_HOST)

    def _connected(self, server: Server) -> tuple[Any, httpx2.URL]:
        """The SDK's client, and the address that the routes lie under."""
        sdk = openai.AsyncOpenAI(
            api_key=self._key or "none",
            base_url=(server.base_url or "").partition("?")[0] or None,
            default_query=self._query,
            default_headers={"api-key": self._key} if self._key and server.is_azure else None,
            timeout=self._http.timeout,
            max_retries=0,
            http_client=self._http,
        )
        if server.base_url and sdk.base_url.host != OPENAI_HOST:
            sdk.organization = sdk.project = None  # which the SDK took from the environment
        return sdk, sdk.base_url

    def _url(self, route: str, query: Sequence[tuple[str, str]] = ()) -> httpx2.URL:
        url = self._base_url.copy_with(path=self._base_url.path + route[1:])
        return url.copy_with(params=(*query, *self._query.items())) if query or self._query else url

    async def pass_on(
        self, method: str, route: str, query: Sequence[tuple[str, str]], headers: Mapping[str, str], content: bytes
    ) -> httpx2.Response:
        """Any other call, with the model's key. The caller reads the response, and closes it."""
        self._loop = asyncio.get_running_loop()
        sent = self._request(method, self._url(route, query), headers, content)
        with failing(self._key):
            response = await self._http.send(sent, stream=True)
            if not response.is_success:
                await response.aread()
                raise refusal(response, self._key)
        return response

    def _request(self, method: str, url: httpx2.URL, headers: Mapping[str, str], content: bytes) -> httpx2.Request:
        sent = {**self._headers, **headers} if headers else self._headers
        timeout = {"timeout": self._http.timeout.as_dict()}
        return httpx2.Request(method, url, headers=sent, content=content, extensions=timeout)

    async def close(self) -> None:
        self._loop = None
        await self._sdk.close()

    def close_from_anywhere(self) -> None:
        """Connections belong to the loop that opened them."""
        if self._loop and self._loop.is_running() and self._process == os.getpid():
            loop = self._loop
            closed = asyncio.run_coroutine_threadsafe(self.close(), loop)
            try:
                asyncio.get_running_loop()
            except RuntimeError:  # so the caller may wait, which lets a process end cleanly
                concurrent.futures.wait([closed], timeout=1)

    async def reply(self, request: Request, protocol: Protocol, logprobs: bool, limited: bool) -> tuple[Any, bool]:
        """The server's reply, and whether it was asked for log-probs."""
        response, body = await self._send(request, protocol, logprobs, limited, stream=False)
        with failing(self._key):
            is_text = request.audio and body.get("response_format") in ("text", "srt", "vtt")
            return {"text": response.text} if is_text else response.json(), "logprobs" in body or "include" in body

    def failing(self) -> AbstractContextManager[None]:
        return failing(self._key)

    async def chunks(self, request: Request, protocol: Protocol, limited: bool) -> AsyncGenerator[Json, None]:
        chunks, _ = await self._send(request, protocol, False, limited, stream=True)
        with self.failing():
            async with chunks:
                async for chunk in chunks:
                    if not isinstance(chunk, dict):
                        raise Malformed
                    yield chunk

    async def _send(
        self, request: Request, protocol: Protocol, logprobs: bool, limited: bool, stream: bool
    ) -> tuple[Any, Json]:
        """The response, and the chat body that got it. A field of ours that the server refuses is dropped."""
        self._loop = asyncio.get_running_loop()

        def written(refused: set[str]) -> Json:
            return write_request(
                request, self.signature, logprobs=logprobs, limited=limited, stream=stream, refused=refused
            )

        refused = set(self._left_out)
        while True:
            body = written(refused)
            try:
                with self.failing():
                    own = own_body(request, protocol, self.signature)
                    response = await self._post(request, protocol.route, protocol.write_request(body, own), stream)
                break
            except Failed as failed:
                refused |= _named_in(failed.failure, request)
                if written(refused) == body:
                    raise
        self._taken.update(name for name in (*DROPPABLE, LIMITS[0]) if name in body)
        # A client's own fields could be the cause of a refusal, and must not change what others get.
        if not (request.original and request.original.fields):
            self._remember(refused - self._left_out)
        return response, body

    def _remember(self, refused: set[str]) -> None:
        """Log-probs are asked for every time, since without them every output would defer."""
        for name in refused - self._taken - {"logprobs", REASONING}:
            self._refusals[name] += 1
            if name == "temperature" and self._refusals[name] == 1:
                log.warning(f"{self.signature.model} refuses a temperature, so it runs at its own.")
            if self._refusals[name] >= REFUSALS:
                self._left_out.add(name)

    async def _post(self, request: Request, route: str, body: Json, stream: bool) -> Any:
        if not stream and not request.audio:
            # The SDK would double the processor's work for each request, which is what limits many threads.
            content = json.dumps(body, allow_nan=False).encode()
            response = await self._http.send(self._request("POST", self._urls[route], {}, content))
            if not response.is_success:
                raise refusal(response, self._key)
            return response
        options: Any = {"stream": True, "stream_cls": openai.AsyncStream[object]} if stream else {}
        if request.audio:
            options["files"] = [("file", await asyncio.to_thread(as_upload, request.audio))]
            options["options"] = {"headers": {"Content-Type": "multipart/form-data"}}
        return await self._sdk.post(route, cast_to=object if stream else httpx2.Response, body=body, **options)


@cache
def _trusted(*_places: str | None) -> ssl.SSLContext:
    """Reading the certificates takes a tenth of a second, and a command makes several clients."""
    return httpx2.create_ssl_context()


def _named_in(failure: Failure, request: Request) -> set[str]:
    """Which of the fields that we add a refusal is about. It may quote the input, which could name one by chance."""
    said = f"{failure.param} {failure.detail}".casefold().replace("log probs", "logprobs")
    names = {name for name in DROPPABLE if name in said}
    names |= {LIMITS[0]} if all(word in said for word in (*LIMITS, "supported")) else set()
    names |= {REASONING} if "reasoning" in said and "tools" in said and request.tools else set()
    quoted = {name for name in names if name in request.as_text().casefold() and name != failure.param}
    return names - quoted if failure.status in (400, 422) else set()


def own_body(request: Request, protocol: Protocol, signature: Signature) -> Json | None:
    """The client's body, where the server speaks its protocol. It lacks the input where the model's own is added."""
    original = request.original
    if not original or original.protocol != protocol.route:
        if original and not original.carriable:
            raise Uncarriable(f"this request's {original.pinned}")
        return None
    if original.body and original.carriable and signature.chat_of(request) != request.messages:
        return without_input(original.body)
    return original.body


def key_in(variable: str | None, model: str, required: bool) -> str | None:
    key = os.environ.get(variable or "", "").strip()
    if not key and required:
        raise SmallfirstError(f"{model} needs a key, and the environment variable {variable} is empty. Set it.")
    if not (key.isascii() and key.isprintable()):
        raise SmallfirstError(f"The environment variable {variable} holds characters that no key has. Set it again.")
    return key or None

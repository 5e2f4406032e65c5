"""Requests to one model on one server, through the official SDK."""

import asyncio
import concurrent.futures
import json
import os
import re
from collections import Counter
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import AbstractContextManager, aclosing, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import httpx2
import openai

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.messages import Json
from smallfirst.core.model_signature import AZURE_HOSTS, OPENAI_HOST, Server, Signature
from smallfirst.core.progress import log
from smallfirst.core.request import Request
from smallfirst.data.audio import as_upload
from smallfirst.models.remote.forwarding import CLIENT_KEY, CREDENTIALS, TRACE_HEADERS, ClientKey
from smallfirst.models.remote.http_connections import Connections
from smallfirst.models.remote.http_errors import RequestFailed, failing, refusal
from smallfirst.models.remote.thought_signatures import ThoughtSignatures
from smallfirst.models.remote.unsupported_fields import CHAT_ROUTE, DROPPABLE, UNSIGNED_CALLS, refused_in
from smallfirst.protocols.openai.chat_replies import Malformed
from smallfirst.protocols.openai.chat_requests import CHAT, LIMITS, wants_logprobs, write_request
from smallfirst.protocols.openai.dialects import straightened
from smallfirst.protocols.openai.responses_api import Responses
from smallfirst.protocols.protocol import Protocol, Untranslatable, without_input
from smallfirst.protocols.protocol_registry import PROTOCOLS, protocol_for

DEFAULT_TIMEOUT = 600.0
REFUSALS = 3  # of a field that the server has never taken, before it is no longer sent
MAX_EFFORTS = 16
SDK_REPORTS = "X-Stainless"  # headers that describe this machine
AZURE_DEPLOYMENT = re.compile(r"/openai/deployments/([^/]+)/$")
DRAIN_SECONDS = 1  # for a stream's last bytes, without which its connection is not used again


@dataclass(frozen=True)
class SentRequest:
    """A request that the server took. The body of a stream is yet to be read."""

    response: httpx2.Response
    protocol: Protocol
    chat: Json  # what was sent, as chat completions would say it


class Client:
    """Each call is one try, and raises `RequestFailed`."""

    gives_logprobs = True

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        server = signature.server or Server()
        self._own_key = self.api_key(signature.model, server)
        self._http = Connections(server.timeout or DEFAULT_TIMEOUT)
        self._query = dict(parse_qsl((server.base_url or "").partition("?")[2]))
        self._sdk, self._base_url = self._connected(server)
        self.address = str(self._base_url)
        headers = self._sdk.default_headers | self._sdk.auth_headers
        headers = {name: value for name, value in headers.items() if not name.startswith(SDK_REPORTS)}
        self._headers = {name.lower(): value for name, value in headers.items() if isinstance(value, str)}
        self._headers["accept-encoding"] = self._http.headers["accept-encoding"]
        self._urls = {route: self._url(route) for route in PROTOCOLS}
        self._deployment = AZURE_DEPLOYMENT.search(self._base_url.path)
        if self._deployment:  # which has this route only at the top
            path = AZURE_DEPLOYMENT.sub("/openai/v1/responses", self._base_url.path)
            self._urls[Responses.route] = self._base_url.copy_with(path=path)
        self.thought_signatures = ThoughtSignatures()
        self._efforts_off_chat: set[str] = set()  # at which it calls tools only through Responses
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
            api_key=self._own_key or "none",
            base_url=(server.base_url or "").partition("?")[0] or None,
            default_query=self._query,
            default_headers={"api-key": self._own_key} if self._own_key and server.is_azure else None,
            timeout=self._http.timeout,
            max_retries=0,
            http_client=self._http,
        )
        if server.base_url and sdk.base_url.host != OPENAI_HOST:
            sdk.organization = sdk.project = None  # which the SDK took from the environment
        return sdk, sdk.base_url

    @property
    def _client_key(self) -> ClientKey | None:
        client = CLIENT_KEY.get()
        return client if client and client.server == self.address else None

    @property
    def _key(self) -> str | None:
        return client.key if (client := self._client_key) else self._own_key

    def _credentials(self, client: ClientKey) -> dict[str, str | None]:
        """Spelled as the SDK does, so that they replace its own."""
        is_azure = self.signature.server and self.signature.server.is_azure
        return {
            "Authorization": f"Bearer {client.key}",
            "api-key": client.key if is_azure else None,
            "OpenAI-Organization": client.organization,
            "OpenAI-Project": client.project,
        }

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
            return await self._accepted(sent, stream=True)

    def _request(self, method: str, url: httpx2.URL, headers: Mapping[str, str], content: bytes) -> httpx2.Request:
        sent = self._headers
        if client := self._client_key:
            sent = {name: value for name, value in sent.items() if name not in CREDENTIALS}
            sent |= {name.lower(): value for name, value in self._credentials(client).items() if value}
        sent = {**sent, **(TRACE_HEADERS.get() or {}), **{name.lower(): value for name, value in headers.items()}}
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

    def failing(self) -> AbstractContextManager[None]:
        return failing(self._key)

    async def events(self, response: httpx2.Response) -> AsyncGenerator[Json, None]:
        """All of a stream's, where the SDKs would skip the pings and any kind that is newer than they are."""
        with self.failing():
            if "json" in response.headers.get("content-type", ""):
                straightened(json.loads(await response.aread()))  # which raises the error that it may hold
                raise Malformed
            response.headers["content-type"] = "text/event-stream"  # not every server says so
            source = aiter(httpx2.EventSource(response, max_event_size=None))
            async for event in source:
                if event.data.startswith("[DONE]"):
                    break
                if event.data:
                    if not isinstance(data := event.json(), dict):
                        raise Malformed
                    yield data
            with suppress(TimeoutError, httpx2.HTTPError):
                async with asyncio.timeout(DRAIN_SECONDS):
                    async for _ in source:
                        pass

    @property
    def _own_fields(self) -> Json:
        """Those of the model's `extra` that translating a request would drop."""
        return {}

    async def send(self, request: Request, logprobs: bool, limited: bool, stream: bool) -> SentRequest:
        """What the server refuses is sent again in another form, where there is one that asks the same."""
        self._loop = asyncio.get_running_loop()
        effort = str((dict(request.settings) | self.signature.extra).get("reasoning_effort"))
        known = self._left_out | ({CHAT_ROUTE} if request.tools and effort in self._efforts_off_chat else set())
        refused = set(known)
        written = self._written(request, logprobs, limited, stream, refused)
        on_chat: RequestFailed | None = None
        while True:
            protocol, chat = written
            try:
                with self.failing():
                    body = protocol.write_request(chat, own_body(request, protocol, self.signature))
                    body |= self._own_fields
                    response = await self._post(request, protocol.route, body, stream)
                break
            except RequestFailed as failed:
                if on_chat and failed.failure.status in (404, 405):  # the server has no other route
                    raise on_chat from None
                refused |= refused_in(failed.failure, request)
                written = self._written(request, logprobs, limited, stream, refused)
                if written == (protocol, chat):
                    raise
                on_chat = on_chat if written[0] is protocol else failed
        self._taken.update(name for name in (*DROPPABLE, LIMITS[0]) if name in body)
        if on_chat and len(self._efforts_off_chat) < MAX_EFFORTS:
            self._efforts_off_chat.add(effort)
        # A client's own fields could be the cause of a refusal, and must not change what others get.
        shared = (
            {LIMITS[0]} if request.original and request.original.fields.keys() - LIMITS else {*DROPPABLE, LIMITS[0]}
        )
        self._remember((refused - known) & shared)
        return SentRequest(response, protocol, chat)

    def _written(
        self, request: Request, logprobs: bool, limited: bool, stream: bool, refused: set[str]
    ) -> tuple[Protocol, Json]:
        protocol = protocol_for(request, self.signature, CHAT_ROUTE in refused)
        translated = bool(request.original and request.original.protocol != protocol.route)
        is_response = protocol.route == Responses.route
        chat = write_request(
            request,
            self.signature,
            logprobs=logprobs or (translated and not stream and self.gives_logprobs and wants_logprobs(request)),
            limited=limited,
            stream=stream,
            refused=refused | {"stop"} if is_response else refused,
            translated=translated,
        )
        if protocol.route == CHAT and (self.thought_signatures or UNSIGNED_CALLS in refused):
            chat["messages"] = self.thought_signatures.restored(chat["messages"])
        if is_response and self._deployment:
            chat["model"] = self._deployment[1]
        return protocol, chat

    def _remember(self, refused: set[str]) -> None:
        """Log-probs are asked for every time, since without them every output would defer."""
        for name in refused - self._taken - {"logprobs"}:
            self._refusals[name] += 1
            if name == "temperature" and self._refusals[name] == 1:
                log.warning(f"{self.signature.model} refuses a temperature, so it runs at its own.")
            if self._refusals[name] >= REFUSALS:
                self._left_out.add(name)

    async def _post(self, request: Request, route: str, body: Json, stream: bool) -> httpx2.Response:
        if request.audio:
            files = [("file", await asyncio.to_thread(as_upload, request.audio))]
            own = self._credentials(client) if (client := self._client_key) else {}
            given = {name: value or openai.omit for name, value in own.items()}
            form = {"headers": {"Content-Type": "multipart/form-data", **(TRACE_HEADERS.get() or {}), **given}}
            uploaded: httpx2.Response = await self._sdk.post(
                route, cast_to=httpx2.Response, body=body, files=files, options=form
            )
            return uploaded
        # A client's own version says how to read its body, and what the reply looks like.
        headers = request.original.headers if request.original and request.original.protocol == route else {}
        # The SDK would double the processor's work for each request, which is what limits many threads.
        content = json.dumps(body, allow_nan=False).encode()
        return await self._accepted(self._request("POST", self._urls[route], headers, content), stream)

    async def _accepted(self, request: httpx2.Request, stream: bool) -> httpx2.Response:
        response = await self._http.send(request, stream=stream)
        if not response.is_success:
            async with aclosing(response):
                await response.aread()
            raise refusal(response, self._key)
        return response


def own_body(request: Request, protocol: Protocol, signature: Signature) -> Json | None:
    """The client's body, where the server speaks its protocol. It lacks the input where the model's own is added."""
    original = request.original
    if not original or original.protocol != protocol.route:
        if original and not original.carriable:
            raise Untranslatable(original.uncarriable_part)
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

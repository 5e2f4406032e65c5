"""The `anthropic:` engine, on the official SDK."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import anthropic
import httpx2

from smallfirst.core.messages import Json
from smallfirst.core.request import Request
from smallfirst.core.signature import Decoding, Server, Signature
from smallfirst.engines.base import Hardware
from smallfirst.engines.remote.client import Client, key_in
from smallfirst.engines.remote.engine import RemoteEngine
from smallfirst.engines.remote.failures import failing, refusal
from smallfirst.engines.spec import ModelSpec
from smallfirst.protocols.base import Protocol, Uncarriable
from smallfirst.protocols.openai.dialects import ErrorReply

HOST = "api.anthropic.com"


class AnthropicClient(Client):
    @staticmethod
    def api_key(model: str, server: Server) -> str | None:
        """Anthropic's key goes only to the SDK's own address."""
        host = urlsplit(server.base_url or os.environ.get("ANTHROPIC_BASE_URL") or f"//{HOST}").hostname
        name = server.api_key_env or ("ANTHROPIC_API_KEY" if not server.base_url or host == HOST else None)
        return key_in(name, model, required=bool(server.api_key_env) or host == HOST)

    def _connected(self, server: Server) -> tuple[Any, httpx2.URL]:
        sdk = anthropic.AsyncAnthropic(
            api_key=self._key or "none",
            base_url=server.base_url and server.base_url.removesuffix("/v1"),  # which the SDK adds itself
            timeout=self._http.timeout,
            max_retries=0,
            http_client=self._http,
        )
        return sdk, sdk.base_url.copy_with(path=sdk.base_url.path.rstrip("/") + "/v1/")

    @contextmanager
    def failing(self) -> Iterator[None]:
        with failing(self._key):
            try:
                yield
            except anthropic.APIStatusError as error:
                if not error.response.is_success:
                    raise refusal(error.response, self._key) from None
                raise ErrorReply(error.body.get("error") if isinstance(error.body, dict) else error.body) from None
            except anthropic.APIConnectionError as error:
                raise error.__cause__ or httpx2.ConnectError("") from None

    async def _post(self, request: Request, route: str, body: Json, stream: bool) -> Any:
        """A client's own version says how to read its body, and what the reply looks like."""
        original = request.original
        headers = original.headers if original and original.protocol == route else {}
        options: Any = {"stream": True, "stream_cls": anthropic.AsyncStream[object]} if stream else {}
        kind = object if stream else httpx2.Response
        return await self._sdk.post(f"/v1{route}", cast_to=kind, body=body, options={"headers": headers}, **options)

    async def reply(self, request: Request, protocol: Protocol, logprobs: bool, limited: bool) -> tuple[Any, bool]:
        with self.failing():
            if request.audio:
                raise Uncarriable("audio")
        return await super().reply(request, protocol, logprobs, limited)


class AnthropicEngine(RemoteEngine):
    lacks = ("logprobs", "tokens", "runner_up_logprobs", "entropies")
    name = "anthropic"
    client_class = AnthropicClient

    @classmethod
    def sign(cls, spec: ModelSpec, decoding: Decoding, hardware: Hardware) -> Signature:
        """Its models sample, and take no temperature."""
        chatting = spec.model_copy(update={"completions": False, "api": None})
        return super().sign(chatting, decoding.model_copy(update={"temperature": None}), hardware)

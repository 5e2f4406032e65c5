"""The `anthropic:` engine, on the official SDK."""

import os
from typing import Any
from urllib.parse import urlsplit

import anthropic
import httpx2

from smallfirst.core.messages import Json
from smallfirst.core.model_signature import Decoding, Server, Signature
from smallfirst.core.request import Request
from smallfirst.models.engine import Hardware
from smallfirst.models.model_config import ModelSpec
from smallfirst.models.remote.forwarding import ClientKey
from smallfirst.models.remote.http_client import Client, SentRequest, key_in
from smallfirst.models.remote.remote_engine import RemoteEngine
from smallfirst.protocols.protocol import Untranslatable

HOST = "api.anthropic.com"


class AnthropicClient(Client):
    gives_logprobs = False

    @staticmethod
    def api_key(model: str, server: Server) -> str | None:
        """Anthropic's key goes only to the SDK's own address."""
        host = urlsplit(server.base_url or os.environ.get("ANTHROPIC_BASE_URL") or f"//{HOST}").hostname
        name = server.api_key_env or ("ANTHROPIC_API_KEY" if not server.base_url or host == HOST else None)
        return key_in(name, model, required=bool(server.api_key_env) or host == HOST)

    def _connected(self, server: Server) -> tuple[Any, httpx2.URL]:
        sdk = anthropic.AsyncAnthropic(
            api_key=self._own_key or "none",
            base_url=server.base_url and server.base_url.removesuffix("/v1"),  # which the SDK adds itself
            timeout=self._http.timeout,
            max_retries=0,
            http_client=self._http,
        )
        return sdk, sdk.base_url.copy_with(path=sdk.base_url.path.rstrip("/") + "/v1/")

    def _credentials(self, client: ClientKey) -> dict[str, str | None]:
        return {"x-api-key": client.key}

    @property
    def _own_fields(self) -> Json:
        return {name: value for name, value in self.signature.extra.items() if name == "top_k"}

    async def send(self, request: Request, logprobs: bool, limited: bool, stream: bool) -> SentRequest:
        with self.failing():
            if request.audio:
                raise Untranslatable("audio")
        return await super().send(request, logprobs, limited, stream)


class AnthropicEngine(RemoteEngine):
    lacks = ("logprobs", "tokens", "runner_up_logprobs", "entropies")
    name = "anthropic"
    client_class = AnthropicClient

    @classmethod
    def sign(cls, spec: ModelSpec, decoding: Decoding, hardware: Hardware) -> Signature:
        """Its models sample, and take no temperature."""
        chatting = spec.model_copy(update={"completions": False, "api": None})
        return super().sign(chatting, decoding.model_copy(update={"temperature": None}), hardware)

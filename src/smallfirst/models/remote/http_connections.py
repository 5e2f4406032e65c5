"""The HTTP client under the SDKs, with the connections to one server."""

import os
import ssl
from functools import cache
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any

import aiohttp
import httpx2
import openai

from smallfirst.models.remote.http_errors import cap_reply

IDLE_SECONDS = 2  # under the 5 s after which most servers close a connection


class Connections(openai.DefaultAioHttpClient):
    """It keeps no cookies, since one that a client's key earned would go out with every other client's requests."""

    def __init__(self, timeout: float) -> None:
        super().__init__(
            follow_redirects=False,  # a redirect would carry the prompt to an address that nobody named
            verify=_trusted(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")),
            cookies=CookieJar(DefaultCookiePolicy(allowed_domains=())),
            timeout=httpx2.Timeout(timeout, connect=min(timeout, 10)),
            event_hooks={"response": [cap_reply]},
        )

    def _init_transport(self, *arguments: Any, **options: Any) -> Any:
        return _with_own_session(super()._init_transport(*arguments, **options))

    def _init_proxy_transport(self, *arguments: Any, **options: Any) -> Any:
        return _with_own_session(super()._init_proxy_transport(*arguments, **options))


def _with_own_session(transport: Any) -> Any:
    """aiohttp has a second jar, for which the SDK has no setting."""
    trusted = transport.ssl_context
    transport.client = lambda: aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_SECONDS, ssl=trusted),
        cookie_jar=aiohttp.DummyCookieJar(),
    )
    return transport


@cache
def _trusted(*_places: str | None) -> ssl.SSLContext:
    """Reading the certificates takes a tenth of a second, and a command makes several clients."""
    return httpx2.create_ssl_context()

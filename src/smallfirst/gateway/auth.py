"""Who may call the gateway."""

import base64
import hmac
import ipaddress
import os
from contextlib import suppress
from urllib.parse import urlsplit

from fastapi import Request

from smallfirst.core.errors import SmallfirstError
from smallfirst.gateway.client_errors import ClientError

KEY = "SMALLFIRST_API_KEY"


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def check_host(host: str) -> str | None:
    """The key that clients must give."""
    key = os.environ.get(KEY, "").strip()
    if not key and not is_loopback(host):
        raise SmallfirstError(f"Serving on {host} needs a key that clients must give. Put one in {KEY}.")
    return key or None


def unauthorised(request: Request, key: str | None, asks_a_person: bool = False) -> ClientError | None:
    """A browser sends a password again unasked, so that opens only the page, which spends nothing."""
    if key:
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        given = [request.headers.get("x-api-key", "").encode("latin-1")]
        if scheme.casefold() == "bearer":
            given.append(credentials.encode("latin-1"))
        elif scheme.casefold() == "basic" and asks_a_person:
            with suppress(ValueError):
                given.append(base64.b64decode(credentials).partition(b":")[2])
        if any(hmac.compare_digest(one.strip(), key.encode()) for one in given):
            return None
        refusal = ClientError(401, "The API key is missing or wrong.", "invalid_api_key")
        refusal.headers |= (
            {"www-authenticate": 'Basic realm="smallfirst: the key is the password"'} if asks_a_person else {}
        )
        return refusal
    # Without a key, a web page in the user's browser could otherwise spend their money.
    try:
        places = [f"//{request.headers.get('host', 'localhost')}", *request.headers.getlist("origin")]
        if all(is_loopback(urlsplit(place).hostname) for place in places):
            return None
    except ValueError:
        pass
    return ClientError(403, "Without SMALLFIRST_API_KEY, the gateway answers only to localhost. Set one.")

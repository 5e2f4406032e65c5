"""Who may call the gateway, and who may only read its figures."""

import base64
import hashlib
import ipaddress
import os
import time
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, StringConstraints, ValidationError
from starlette.datastructures import Headers

from smallfirst.core.errors import SmallfirstError, first_problem
from smallfirst.core.progress import log
from smallfirst.gateway.client_errors import ClientError

KEY = "SMALLFIRST_API_KEY"
READ_KEY = "SMALLFIRST_READ_KEY"
KEY_HEADER = "x-smallfirst-key"
REREAD_SECONDS = 1
MAX_KEYS = 1000
EXAMPLE = 'Write each as a table: [keys.NAME] with key = "..." under it.'

Access = Literal["models", "figures", "page"]
_Secret = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^\s*[!-~]+\s*$")]
_Name = Annotated[str, StringConstraints(pattern=r"^[\w.-]{1,64}$")]


class _Entry(BaseModel, extra="forbid"):
    key: _Secret | list[_Secret]  # several, while clients move to a new one
    read_only: bool = False


class _KeyFile(BaseModel, extra="forbid"):
    keys: dict[_Name, _Entry] = Field(min_length=1, max_length=MAX_KEYS)


@dataclass(frozen=True)
class Key:
    name: str
    read_only: bool


class Keys:
    """Those of the environment, and of a file that may change at any time. They are looked up by their hashes."""

    def __init__(self, host: str, file: Path | None) -> None:
        self._file = file
        self._known = self._read()
        self._read_at = time.monotonic()
        self._problem: str | None = None
        if not self._known and not is_loopback(host):
            raise SmallfirstError(
                f"Serving on {host} needs a key that clients must give. Put one in {KEY}, or give --keys FILE."
            )
        if self._known and all(key.read_only for key in self._known.values()):
            raise SmallfirstError(f"Every key is read-only, so no client could call a model. Put one in {KEY}.")

    def _read(self) -> dict[bytes, Key]:
        given = [
            (secret, Key(name, variable == READ_KEY))
            for variable, name in ((KEY, "default"), (READ_KEY, "read-only"))
            if (secret := os.environ.get(variable, "").strip())
        ]
        for name, entry in _entries(self._file).items() if self._file else ():
            secrets = [entry.key] if isinstance(entry.key, str) else entry.key
            given += [(secret, Key(name, entry.read_only)) for secret in secrets]
        known: dict[bytes, Key] = {}
        for secret, key in given:
            if (first := known.setdefault(_hashed(secret.encode()), key)) != key:
                raise SmallfirstError(f"The keys {first.name} and {key.name} are the same. Give each its own.")
        if self._file and not known:
            raise SmallfirstError(f"{self._file} holds no key. {EXAMPLE}")
        return known

    def _refresh(self) -> None:
        if not self._file or time.monotonic() < self._read_at + REREAD_SECONDS:
            return
        self._read_at = time.monotonic()
        try:
            self._known = self._read()
            self._problem = None
        except SmallfirstError as error:
            if self._problem != str(error):
                log.warning(f"{error} Until then the earlier keys stay.")
            self._problem = str(error)

    def __contains__(self, secret: str) -> bool:
        return _hashed(secret.encode("latin-1")) in self._known

    def admit(self, headers: Headers, access: Access) -> Key | None:
        """The key that the request gave, or None where none is needed."""
        self._refresh()
        if not self._known:
            _require_localhost(headers)
            return None
        key = next(filter(None, (self._known.get(_hashed(given)) for given in _given(headers, access))), None)
        if not key:
            raise ClientError(401, "The API key is missing or wrong.", "invalid_api_key")
        if key.read_only and access == "models":
            raise ClientError(403, "This key can only read the gateway's figures.", "insufficient_permissions")
        return key


def _entries(file: Path) -> dict[str, _Entry]:
    try:
        return _KeyFile(**tomllib.loads(file.read_text(encoding="utf-8-sig"))).keys
    except OSError as error:
        raise SmallfirstError(f"Cannot read {file}: {error.strerror}. Give --keys a file of keys.") from None
    except ValidationError as error:
        # A key that was written in the place of a name must not reach the log.
        problem = first_problem(error).rpartition(": ")[2]
        raise SmallfirstError(f"{file} is no file of keys: {problem}. {EXAMPLE}") from None
    except ValueError:
        raise SmallfirstError(f"{file} is not valid UTF-8 TOML. {EXAMPLE}") from None


def _hashed(secret: bytes) -> bytes:
    return hashlib.sha256(secret.strip()).digest()


def _given(headers: Headers, access: Access) -> Iterator[bytes]:
    """A browser sends a password again unasked, so that opens only what spends nothing."""
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    yield from (headers[name].encode("latin-1") for name in (KEY_HEADER, "x-api-key") if name in headers)
    if scheme.casefold() == "bearer":
        yield credentials.encode("latin-1")
    elif scheme.casefold() == "basic" and access != "models":
        with suppress(ValueError):
            yield base64.b64decode(credentials).partition(b":")[2]


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _require_localhost(headers: Headers) -> None:
    """Without a key, a web page in the user's browser could otherwise spend their money."""
    with suppress(ValueError):
        places = [f"//{headers.get('host', 'localhost')}", *headers.getlist("origin")]
        if all(is_loopback(urlsplit(place).hostname) for place in places):
            return
    raise ClientError(403, f"Without {KEY}, the gateway answers only to localhost. Set one.")

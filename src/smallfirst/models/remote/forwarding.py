"""What a gateway's client sent that the calls for its request carry on. Nothing here outlives the request's audit."""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field

from smallfirst.core.output import Failure

CREDENTIALS = ("authorization", "x-api-key", "api-key", "openai-organization", "openai-project")


@dataclass(frozen=True)
class ClientKey:
    """It stands in for the gateway's own, and only at the `server` of the request's last model."""

    server: str
    key: str = field(repr=False)
    organization: str | None
    project: str | None


CLIENT_KEY = ContextVar[ClientKey | None]("client_key", default=None)
TRACE_HEADERS = ContextVar[Mapping[str, str] | None]("trace_headers", default=None)


def blames_client_key(failure: Failure) -> bool:
    """Then it is one client's trouble, and no outage."""
    return CLIENT_KEY.get() is not None and failure.status in (401, 402, 403, 429)

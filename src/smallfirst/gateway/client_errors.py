"""What a client is told when there is no answer."""

from dataclasses import replace

from smallfirst.core.output import Failure
from smallfirst.models.output_faults import cure_for
from smallfirst.models.remote.forwarding import blames_client_key
from smallfirst.protocols.protocol import ApiError

OVERLOADED = 529


class ClientError(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None, wait: str | None = None
    ) -> None:
        super().__init__(message)
        self.problem = ApiError(status, message, code, param)
        self.headers = {"retry-after": wait} if wait else {}

    @classmethod
    def of(cls, model: str, failure: Failure, names_state: bool = False) -> "ClientError":
        """The last model's failure. With `names_state`, the client chose what the server was to find."""
        refusal = _worded(model, failure, names_state)
        kept = {name: value for name, value in failure.retry_headers.items() if is_header(value)}
        refusal.headers = kept | refusal.headers | request_id_headers(failure.request_id)
        refusal.problem = replace(refusal.problem, request_id=refusal.headers.get("request-id"))
        return refusal


def is_header(value: str) -> bool:
    return value.isascii() and value.isprintable()


def request_id_headers(id: str | None) -> dict[str, str]:
    """OpenAI's SDK reads the first, and Anthropic's the second."""
    return dict.fromkeys(("x-request-id", "request-id"), id) if id and is_header(id) else {}


def _worded(model: str, failure: Failure, names_state: bool) -> ClientError:
    """Only a fault of the request itself is passed on in the server's words."""
    if failure.blames_input or (names_state and failure.status in (404, 405, 409, 415)):
        status = failure.status if names_state and failure.status else 400
        return ClientError(status, failure.detail or f"{model} {failure.reason}.", failure.code, failure.param)
    if failure.blames_setup and blames_client_key(failure):
        message = f"{model} {failure.reason} to the provider key that you sent."
        return ClientError(failure.status or 401, message, failure.code or "invalid_api_key")
    if failure.blames_setup:
        # Not the upstream's own status, which a client would take to be about its key or its route.
        message = f"{model} {failure.reason}. This is for the gateway's operator to mend: {cure_for(failure, False)}"
        refusal = ClientError(502, message, "upstream_misconfigured")
        refusal.headers["x-should-retry"] = "false"
        return refusal
    if failure.status == 429:
        return ClientError(429, f"{model} is over its rate limit or quota.", "upstream_rate_limit")
    status = OVERLOADED if failure.status == OVERLOADED else 502
    return ClientError(status, f"{model} {failure.reason}, so there is no answer. Try again.", "upstream_failed")

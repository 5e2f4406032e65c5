"""A server's errors, rate limits among them: whose fault each is, and whether and when to try again."""

import email.utils
import json
import math
import re
import time
import weakref
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx2
import openai

from smallfirst.core.errors import first_line
from smallfirst.core.messages import Json
from smallfirst.core.output import Failure
from smallfirst.protocols.openai.dialects import ErrorReply
from smallfirst.protocols.protocol import Untranslatable

NO_CREDIT_CODES = re.compile(r"insufficient_quota|billing_\w+|\w*(spend_limit_reached|billing_(required|unavailable))")
# These have no code. Each is a whole clause, since a message may quote the input.
NO_CREDIT = re.compile(r"credit balance is too low to access the|reached your specified (workspace )?API usage limits")
BAD_KEY = re.compile(r"API key (not valid|expired)\. Please |Please pass a valid API key")
NEVER_FITS = "Request too large for "  # the start of OpenAI's 429 for one input that is over a minute's tokens
MAX_REPLY_BYTES = 64 * 2**20
TIMED_OUT = "timed out"
RETRY_HEADERS = ("retry-after", "retry-after-ms", "x-should-retry")
TURNED_AWAY = (401, 402, 403, 404, 429, 503, 529)  # before the model saw the input


def meant_status(status: int, error: Json) -> int:
    """The status by which most providers would say the same."""
    if status >= 500:
        return status
    message = str(error.get("message"))
    codes = [str(part.get(name)) for part in (error, *_details(error)) for name in ("code", "type", "error_code")]
    if any(map(NO_CREDIT_CODES.fullmatch, codes)) or NO_CREDIT.search(message):
        return 402
    if "organization_on_hold" in codes:
        return 403
    if status == 400 and BAD_KEY.match(message):  # Gemini
        return 401
    if status == 403 and any("reasons" in part for part in _objects(error.get("metadata"))):  # OpenRouter's moderation
        return 400
    return 413 if status == 429 and message.startswith(NEVER_FITS) else status


def wait_in(error: Json) -> float | None:
    """The seconds of Google's `RetryInfo`."""
    delays = (re.fullmatch(r"(\d{1,9}(\.\d+)?)s", str(detail.get("retryDelay"))) for detail in _details(error))
    return next((float(delay[1]) for delay in delays if delay), None)


def is_daily_quota(error: Json) -> bool:
    """Google asks for a wait of seconds even then."""
    violations = (violation for detail in _details(error) for violation in _objects(detail.get("violations")))
    return any("PerDay" in str(violation.get("quotaId")) for violation in violations)


def _details(error: Json) -> list[Json]:
    return _objects(error.get("details"))


def _objects(value: Any) -> list[Json]:
    return [one for one in (value if isinstance(value, list) else [value]) if isinstance(one, dict)]


class RequestFailed(Exception):
    """`wait` is how many seconds the server asked for, where it did."""

    def __init__(self, failure: Failure, passing: bool = False, wait: float | None = None) -> None:
        super().__init__(failure.reason)
        self.failure = failure
        self.passing = passing
        self.wait = wait


class _TooLarge(Exception):
    pass


async def cap_reply(response: httpx2.Response) -> None:
    """Count what is read after unpacking, since a small compressed reply can be a huge one."""
    own = weakref.proxy(response)  # a cycle would keep both bodies in memory until the collector comes

    async def capped(chunk_size: int | None = None) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in httpx2.Response.aiter_bytes(own, chunk_size):
            if (size := size + len(chunk)) > MAX_REPLY_BYTES:
                raise _TooLarge
            yield chunk

    response.aiter_bytes = capped  # type: ignore[method-assign, assignment]


@contextmanager
def failing(key: str | None) -> Iterator[None]:
    """Turn whatever the SDK raises into `RequestFailed`, without the `key`."""
    try:
        yield
    except (openai.APIError, httpx2.HTTPError, OSError, ValueError, RecursionError, _TooLarge, ErrorReply) as error:
        raise _failed(error, key) from None


def _failed(error: Exception, key: str | None) -> RequestFailed:
    if isinstance(error, _TooLarge) or isinstance(error.__cause__, _TooLarge):
        return RequestFailed(Failure(f"gave a reply of over {MAX_REPLY_BYTES // 2**20} MiB"))
    if isinstance(error, Untranslatable):
        return RequestFailed(
            Failure("speaks another protocol", 400, f"Its protocol has no form of {error}", reached=False)
        )
    if isinstance(error, ErrorReply):
        return refusal(httpx2.Response(error.status, content=json.dumps({"error": error.error})), key)
    if isinstance(error, openai.APIStatusError):
        return refusal(error.response, key)
    if isinstance(error, openai.APITimeoutError | httpx2.TimeoutException | TimeoutError):
        unreached = any(isinstance(cause, httpx2.ConnectTimeout) for cause in (error, error.__cause__))
        return RequestFailed(
            Failure("cannot be reached" if unreached else TIMED_OUT, reached=not unreached), passing=True
        )
    if isinstance(error, openai.APIConnectionError | httpx2.HTTPError):
        return RequestFailed(Failure("cannot be reached, or broke the connection", reached=False), passing=True)
    if isinstance(error, openai.APIError):
        return _failed(ErrorReply(error.body or error.message), key)
    if isinstance(error, OSError):
        return RequestFailed(Failure("cannot be sent the input", 400, first_line(error)))
    return RequestFailed(Failure("gave a reply that is not in its API's shape"))


def refusal(response: httpx2.Response, key: str | None) -> RequestFailed:
    """For a response that has been read, and whose status is no success."""
    headers = response.headers
    said: Any = response.text
    with suppress(ValueError, RecursionError):
        said = response.json()
    said = said[0] if isinstance(said, list) and said else said  # as Gemini writes it
    said = said.get("error", said) if isinstance(said, dict) else said
    body = said if isinstance(said, dict) else {}
    status = meant_status(response.status_code, body)
    # A refusal of a key may quote it.
    detail = "" if status in (401, 403) else _safe(body.get("message") or said or "", key)
    code, param = (None if body.get(name) is None else str(body[name]) for name in ("code", "param"))
    retry = {name: headers[name] for name in RETRY_HEADERS if name in headers}
    if (wait := _asked_wait(headers)) is None and (wait := wait_in(body)) is not None:
        retry["retry-after"] = str(math.ceil(wait))
    if status == 402 or is_daily_quota(body):
        retry["x-should-retry"] = "false"
    reason = f"answered HTTP {response.status_code}"
    failure = Failure(reason, status, detail, code, param, retry, status not in TURNED_AWAY, request_id_of(response))
    passing = {"true": True, "false": False}.get(
        retry.get("x-should-retry", ""), status in (408, 409, 429) or status >= 500
    )
    return RequestFailed(failure, passing, wait)


def request_id_of(response: httpx2.Response) -> str | None:
    return response.headers.get("x-request-id") or response.headers.get("request-id") or None


def _asked_wait(headers: httpx2.Headers) -> float | None:
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError):
        return email.utils.parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return None


def _safe(message: Any, key: str | None) -> str:
    text = str(message).replace(key, "[key]") if key else str(message)
    return first_line(ValueError(text)).encode(errors="replace").decode() if text.strip() else ""

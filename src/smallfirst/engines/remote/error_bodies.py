"""What providers say only in an error's body: whose fault it is, and how long to wait."""

import re
from typing import Any

from smallfirst.core.messages import Json

NO_CREDIT_CODES = re.compile(r"insufficient_quota|billing_\w+|\w*(spend_limit_reached|billing_(required|unavailable))")
# These have no code. Each is a whole clause, since a message may quote the input.
NO_CREDIT = re.compile(r"credit balance is too low to access the|reached your specified (workspace )?API usage limits")
BAD_KEY = re.compile(r"API key (not valid|expired)\. Please |Please pass a valid API key")
NEVER_FITS = "Request too large for "  # the start of OpenAI's 429 for one input that is over a minute's tokens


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

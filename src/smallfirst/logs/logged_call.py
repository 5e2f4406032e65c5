"""One logged call, and the reasons for passing one over."""

from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from smallfirst.core.output import Output
from smallfirst.core.request import Request
from smallfirst.data.row import as_number, as_text

MAX_NUMBER = 2**53
# The fields and attributes that name a call's session.
SESSIONS = (
    *("session_id", "sessionId", "session.id", "langfuse.session.id", "langfuse_session_id", "litellm_session_id"),
    *("conversation_id", "gen_ai.conversation.id", "thread_id"),
)

# Each follows "Skipped 3 calls".
FAILED = "that failed"
NOT_GENERATION = "of another kind, such as embeddings"
CACHED = "that a cache answered"
REPEATED = "that the files hold twice"
UNANSWERED = "with no answer"
HIDDEN_HISTORY = "whose earlier turns only the provider holds"
NO_TEXT = "whose text was not logged"
UNKNOWN_INPUT = "whose input is in a shape that no reader knows"
UNKNOWN_OUTPUT = "whose output is in a shape that no reader knows"
WRAPPER = "that a framework logged again around the model's own"


class Skipped(Exception):
    """A well-formed record that is no answered request. It is counted, and is no error."""

    def __init__(self, reason: str, cure: str = "") -> None:
        super().__init__(f"{reason} ({cure})" if cure else reason)


@dataclass(frozen=True)
class LoggedCall:
    request: Request
    output: Output
    model: str | None = None
    id: str | None = None
    time: float | None = None
    session: str | None = None
    parent: str | None = None  # the id of the span around it


def keyword(value: Any) -> str:
    return as_text(value).strip().casefold()


def amount(value: Any) -> float | None:
    """A cost or a count, which a table holds as text. Logs write 0 where they do not know, so that is None too."""
    value = as_number(value.strip("$€£ ") if isinstance(value, str) else value)
    return (
        float(value) if isinstance(value, int | float | Decimal) and value == value and 0 < value < MAX_NUMBER else None
    )


def add_usage(output: Output, *, input_tokens: Any, output_tokens: Any, cost: Any = None) -> None:
    """The log's own figures win over those of the reply."""
    output.input_tokens = whole_amount(input_tokens) or output.input_tokens or None
    output.output_tokens = whole_amount(output_tokens) or output.output_tokens or None
    output.cost = amount(cost)


def whole_amount(value: Any) -> int | None:
    number = amount(value)
    return int(number) or None if number else None


def seconds_between(start: float | None, end: float | None) -> float | None:
    return round(end - start, 6) if start and end and end > start else None


def session_in(*places: Mapping[str, Any]) -> str | None:
    named = (place.get(name) for place in places for name in SESSIONS)
    return next((text for value in named if isinstance(value, str | int) and (text := str(value).strip())), None)

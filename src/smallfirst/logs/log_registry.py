"""Which reader a record belongs to."""

from smallfirst.core.errors import first_line
from smallfirst.data.row import Row, listed
from smallfirst.logs import fine_tuning, langfuse, litellm, otel_spans
from smallfirst.logs.logged_call import LoggedCall
from smallfirst.protocols.openai.chat_requests import BadField

# The first that matches a record reads it.
READERS = {
    "a LiteLLM log": (litellm.matches, litellm.read),
    "a span": (otel_spans.matches, otel_spans.read),
    "a Langfuse observation": (langfuse.matches, langfuse.read),
    "a fine-tuning file": (fine_tuning.matches, fine_tuning.read),
}


def is_log(row: Row) -> bool:
    return not row.has("outputs") and any(matches(row) for matches, _ in READERS.values())


def read_call(row: Row) -> LoggedCall:
    """Raises `Skipped` for a record that is no answered request, and the row's error for a malformed one."""
    if row.problem:
        raise row.error(row.problem)
    for name, (matches, read) in READERS.items():
        if matches(row):
            try:
                return read(row)
            except BadField as error:
                raise row.error(f"in its request, {error} Mend or remove it.") from None
            except (LookupError, TypeError, AttributeError, ValueError) as error:
                reason = first_line(error) if type(error) is ValueError else "a field is missing, or of another type"
                raise row.error(f"it is not in the shape of {name}: {reason}. Mend or remove it.") from None
    raise row.error(f"it is no call in a known format. {listed(row.fields)} For a table, name a column with --answer.")

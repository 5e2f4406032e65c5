"""Which part of a request a server's 400 is about, so that it can be sent again in a form that the model takes."""

import re

from smallfirst.core.output import Failure
from smallfirst.core.request import Request
from smallfirst.protocols.openai.chat_requests import LIMITS

DROPPABLE = ("logprobs", "temperature", "top_p", "stream_options")
CHAT_ROUTE = "reasoning"  # some models call tools there only with their reasoning off
UNSIGNED_CALLS = "thought_signature"
# Only where the model lacks the setting. One that refuses a value might, without it, not reason at all.
_LACKS = r"(unsupported parameter|unknown parameter|unrecognized request argument supplied): '?"
_SETTINGS = {
    "stop": re.compile(rf"{_LACKS}stop\b"),
    "verbosity": re.compile(rf"({_LACKS}|unsupported value: ')(text\.)?verbosity"),
    "reasoning_effort": re.compile(rf"{_LACKS}reasoning[._]effort|does not support the effort parameter"),
}


def refused_in(failure: Failure, request: Request) -> set[str]:
    """A refusal may quote the input, which could name a field by chance."""
    if failure.status not in (400, 422):
        return set()
    said = f"{failure.param} {failure.detail}".casefold().replace("log probs", "logprobs")
    text = request.as_text().casefold()
    names = {name for name in DROPPABLE if name in said}
    names |= {LIMITS[0]} if all(word in said for word in (*LIMITS, "supported")) else set()
    names = {name for name in names if name not in text or name == failure.param}
    names |= {name for name, words in _SETTINGS.items() if words.search(said) and not words.search(text)}
    # These two lose nothing of the request, so a chance match does no harm.
    names |= {CHAT_ROUTE} if "reasoning" in said and "tools" in said and request.tools else set()
    return names | ({UNSIGNED_CALLS} if UNSIGNED_CALLS in said else set())

"""LiteLLM's standard logging payloads, and the rows of its proxy's spend log."""

import json

from smallfirst.core.timestamps import moment_of
from smallfirst.data.row import Row
from smallfirst.logs.logged_call import (
    CACHED,
    FAILED,
    NO_TEXT,
    NOT_GENERATION,
    UNKNOWN_OUTPUT,
    LoggedCall,
    Skipped,
    add_usage,
    keyword,
    seconds_between,
    session_in,
)
from smallfirst.logs.logged_reply import answer_in, is_reply
from smallfirst.logs.logged_request import request_of
from smallfirst.logs.message_shapes import decoded, object_in

GENERATION = ("completion", "responses", "messages", "generate_content")  # within a `call_type`
CUT = "whose text LiteLLM cut short"


def matches(row: Row) -> bool:
    has_cost = row.has("response_cost") or row.has("spend")
    return row.has("call_type") or ((has_cost or row.has("startTime")) and row.has("response"))


def read(row: Row) -> LoggedCall:
    kind = keyword(row.first("call_type"))
    if kind and not any(name in kind for name in GENERATION):
        raise Skipped(NOT_GENERATION)
    status = row.first("status") or object_in(row.first("metadata")).get("status")
    if keyword(status) not in ("", "success") or row.first("error_str"):
        raise Skipped(FAILED)
    if keyword(row.first("cache_hit")) == "true":
        raise Skipped(CACHED)
    body = object_in(row.first("model_parameters")) | object_in(row.first("proxy_server_request"))
    messages = decoded(row.first("messages"))
    if messages:
        body = {name: value for name, value in body.items() if name not in ("input", "prompt", "messages")}
        body["prompt" if isinstance(messages, str) else "messages"] = messages
    response = decoded(row.first("response"))
    if not response or not any(body.get(name) for name in ("messages", "input", "prompt", "contents")):
        raise Skipped(NO_TEXT, "set store_prompts_in_spend_logs")
    texts = json.dumps([body, response], default=str)
    if "redacted-by-litellm" in texts:
        raise Skipped(NO_TEXT, "unset turn_off_message_logging")
    if "litellm_truncated" in texts or "truncated by litellm" in texts:
        raise Skipped(CUT, "raise MAX_STRING_LENGTH_PROMPT_IN_DB")
    if isinstance(response, dict) and kind and not is_reply(response):
        raise Skipped(UNKNOWN_OUTPUT)
    request = request_of(body)
    output = answer_in(row.first("response"), request)
    add_usage(
        output,
        input_tokens=row.first("prompt_tokens"),
        output_tokens=row.first("completion_tokens"),
        cost=row.first("response_cost", "spend"),
    )
    start = moment_of(row.first("startTime"))
    output.seconds = seconds_between(start, moment_of(row.first("endTime")))
    metadata = object_in(row.first("metadata"))
    session = session_in(row.fields, metadata, object_in(metadata.get("requester_metadata")))
    return LoggedCall(request, output, row.text("model"), row.text("id", "request_id"), start, session)

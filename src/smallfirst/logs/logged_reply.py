"""From a logged reply, in any provider's shape, to an `Output`. An envelope is never taken for the answer in it."""

import re
from typing import Any

from smallfirst.core.messages import Json
from smallfirst.core.output import Output
from smallfirst.core.request import Request
from smallfirst.logs import gemini
from smallfirst.logs.logged_call import FAILED, UNANSWERED, UNKNOWN_OUTPUT, Skipped, keyword, whole_amount
from smallfirst.logs.message_shapes import (
    as_json,
    calls_as_a_tools_text,
    chat_messages,
    decoded,
    first_of,
    object_in,
    role_of,
)
from smallfirst.protocols.anthropic import messages_to_chat as anthropic
from smallfirst.protocols.openai import responses_to_chat
from smallfirst.protocols.openai.chat_replies import output_of

FINISH_REASONS = {
    **dict.fromkeys(("end_turn", "stop_sequence"), "stop"),
    **dict.fromkeys(("max_tokens", "max_output_tokens"), "length"),
    **dict.fromkeys(("tool_use", "tool_call", "tool-calls", "function_call"), "tool_calls"),
    **dict.fromkeys(("refusal", "safety", "recitation", "prohibited_content", "content-filter"), "content_filter"),
}
REASON_KEYS = ("finish_reason", "finishReason", "stop_reason", "stopReason", "done_reason")
OUTPUT_ITEMS = ("message", "function_call", "reasoning")
ENVELOPE_KEYS = {
    *("sdk_http_response", "response_metadata", "ResponseMetadata", "additional_kwargs", "llm_output", "tool_calls"),
    *("usage_metadata", "usageMetadata", "token_usage", "system_fingerprint", "toolCalls", "providerMetadata"),
    *("prompt_tokens", "completion_tokens", "input_tokens", "output_tokens", "inputTokens", "promptTokens"),
    *("finish_reason", "finishReason", "stop_reason", "stopReason", "content-type"),
}
ENVELOPE_DEPTH = 4
# What Python prints for an SDK's object.
_PRINTED = re.compile(
    r"\s*(\[?\w*(Completion|Response|Message|Result)\w*\(\w+=|<[\w.]+ object |(content|role|id)=['\"].*['\"] \w+_\w+=)",
    re.DOTALL,
)


def is_reply(value: Any) -> bool:
    """Whether this is an API's own shape, and not an answer that happens to be JSON."""
    return _as_chat_reply(value) is not None


def answer_in(logged: Any, request: Request | None, finish_reason: Any = None, wrapped: bool = True) -> Output:
    """The first choice of a reply, a message, or the answer itself. Unless `wrapped`, a text is surely the answer."""
    if logged is None:
        raise Skipped(UNANSWERED)
    inner = decoded(logged)
    reply = None if _is_asked_for(inner, request) else _as_chat_reply(inner)
    if reply is None and wrapped and not _is_asked_for(inner, request) and _looks_like_an_envelope(inner):
        raise Skipped(UNKNOWN_OUTPUT)
    reply = reply or {"choices": [{"message": {"content": as_json(logged)}}]}
    choice = dict(reply["choices"][0])
    reason = keyword(choice.get("finish_reason") or finish_reason)
    if reason == "error" or reply.get("error") or reply.get("status") in ("failed", "cancelled"):
        raise Skipped(FAILED)
    choice["finish_reason"] = FINISH_REASONS.get(reason, reason)
    if isinstance(choice.get("message"), dict):
        choice["message"] = choice["message"] | _plain_message(choice["message"])
        said = first_of(choice["message"], "content", "tool_calls", "refusal")
        if said is None and choice["finish_reason"] not in ("length", "content_filter"):
            raise Skipped(UNANSWERED)
    wants_json = bool(request and request.wants_json)
    usage = object_in(reply.get("usage"))
    usage = {name: value if isinstance(value, dict) else whole_amount(value) for name, value in usage.items()}
    return output_of({"choices": [choice], "usage": usage}, bool(choice.get("logprobs")), wants_json)


def _plain_message(logged: Json) -> Json:
    *_, message = chat_messages({"role": "assistant", "content": None} | logged)
    if isinstance(message["content"], list):
        message["content"] = "".join(part.get("text") or "" for part in message["content"])
        if not message["content"] and not message.get("tool_calls"):
            raise Skipped(UNKNOWN_OUTPUT)
    return message


def _is_asked_for(value: Any, request: Request | None) -> bool:
    """Whether the request's schema names all of its keys, whatever they look like."""
    schema = request and request.response_format and request.response_format.schema
    named = object_in(schema.get("properties")) if schema else {}
    return isinstance(value, dict) and bool(named) and value.keys() <= named.keys()


def _looks_like_an_envelope(value: Any, depth: int = 0) -> bool:
    if isinstance(value, str):
        return not depth and bool(_PRINTED.match(value[:2000]))
    if depth > ENVELOPE_DEPTH or not isinstance(value, dict | list):
        return False
    if isinstance(value, dict) and (value.keys() & ENVELOPE_KEYS or role_of(value) in ("assistant", "tool")):
        return True
    return any(
        _looks_like_an_envelope(inner, depth + 1) for inner in (value.values() if isinstance(value, dict) else value)
    )


def _as_chat_reply(value: Any) -> Json | None:
    if isinstance(value, list):
        return _of_a_list(value) if value and all(isinstance(item, dict) for item in value) else None
    if not isinstance(value, dict):
        return None
    outcome = {name: value.get(name) for name in ("error", "status")}
    match value:
        case {"choices": [dict(choice), *_]} if choice.keys() & {"message", "finish_reason", "index"}:
            return dict(value)
        case {"output": list(items)} if value.get("object") == "response" or (
            items and all(map(_is_output_item, items))
        ):
            return responses_to_chat.as_chat_reply(dict(value)) | outcome
        case {"object": "response"}:
            return {"choices": [{}], "status": "failed"}
        case {"generations": [[{"message": message}, *_]]} if role_of(message) == "assistant":  # LangChain's result
            return _of_a_message(message, message)
        case {"message": message} | {"output": {"message": message}} if role_of(message) == "assistant":
            return _of_a_message(message, dict(value)) | outcome  # a lone choice, or Ollama's or Bedrock's reply
    if gemini.is_reply(value):
        return gemini.as_chat_reply(value)
    if _is_output_item(value) and "stop_reason" not in value:
        return responses_to_chat.as_chat_reply({"output": [value]}) | outcome
    return _of_a_message(value, value) | outcome if role_of(value) == "assistant" else None


def _of_a_list(items: list[Json]) -> Json | None:
    if all(map(_is_output_item, items)) and "stop_reason" not in items[0]:
        return responses_to_chat.as_chat_reply({"output": items})
    if all("toolName" in item and "toolCallId" in item for item in items):  # Vercel's
        return _of_a_message({"role": "assistant", "tool_calls": items}, {})
    if all(calls := [*map(calls_as_a_tools_text, items)]):
        return _of_a_message({"role": "assistant", "tool_calls": [call for some in calls for call in some]}, items[0])
    if all(
        item.get("type") in ("text", "tool_use", "thinking") and item.keys() & {"text", "input", "thinking"}
        for item in items
    ):
        return _of_a_message({"role": "assistant", "content": items}, {})  # Anthropic's blocks
    # Several messages are choices, unless a tool or a user speaks among them: then they are a whole run.
    return _as_chat_reply(items[0]) if all(role_of(item) == "assistant" or "index" in item for item in items) else None


def _of_a_message(message: Json, around: Json) -> Json:
    reason = first_of(object_in(around.get("response_metadata")) | around, *REASON_KEYS)
    usage = object_in(around.get("usage")) if around.get("type") == "message" else {}
    counted = anthropic.as_chat_reply({"content": [], "usage": usage})["usage"]
    return {"choices": [{"message": chat_messages(message)[-1], "finish_reason": reason}], "usage": counted}


def _is_output_item(value: Any) -> bool:
    is_item = isinstance(value, dict) and value.get("type") in OUTPUT_ITEMS
    return is_item and bool(value.keys() & {"id", "call_id", "role"})

"""Tracing tools log inputs and outputs in their callers' shapes. These become OpenAI's, which `protocols` reads."""

import json
from typing import Any

from smallfirst.core import settings
from smallfirst.core.messages import Json
from smallfirst.core.output import Output
from smallfirst.core.request import Request
from smallfirst.data.chats import ROLES
from smallfirst.data.row import as_number
from smallfirst.data.text_files import too_deep
from smallfirst.logs.call import FAILED, HIDDEN_HISTORY, MAX_NUMBER, NO_TEXT, UNANSWERED, Skipped, keyword, whole_amount
from smallfirst.protocols.openai import responses_as_chat
from smallfirst.protocols.openai.replies import output_of
from smallfirst.protocols.openai.requests import CHAT, COMPLETIONS, LIMITS, read_request

FINISH_REASONS = {
    **dict.fromkeys(("end_turn", "stop_sequence"), "stop"),
    **dict.fromkeys(("max_tokens", "max_output_tokens"), "length"),
    **dict.fromkeys(("tool_use", "tool_call"), "tool_calls"),
    **dict.fromkeys(("refusal", "safety"), "content_filter"),
}
THINKING = ("thinking", "redacted_thinking", "reasoning")
OUTPUT_ITEMS = ("message", "function_call", "reasoning")
NUMERIC = {"top_k", *(name for name, neutral in settings.NEUTRAL.items() if isinstance(neutral, int))}
NOT_ASKED = ("stream", "stream_options", "logprobs", "top_logprobs")  # they change no answer


def decoded(value: Any) -> Any:
    """A list or an object, where the log holds it as JSON in a text, even twice over."""
    inner = value
    for _ in range(2):
        if isinstance(inner, str) and inner.lstrip().startswith(("{", "[", '"')):
            try:
                inner = json.loads(inner)
            except (ValueError, RecursionError):
                break
    return inner if isinstance(inner, dict | list) and (inner is value or not too_deep(inner)) else value


def object_in(value: Any) -> Json:
    inner = decoded(value)
    return inner if isinstance(inner, dict) else {}


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    has_role = isinstance(value.get("role"), str) or value.get("type") in ("human", "ai", "system")
    return has_role and bool(value.keys() & {"content", "parts", "tool_calls", "refusal"})


def request_of(body: Json) -> Request:
    """`body` has a `prompt`, `messages` or an `input`, beside the request's other fields."""
    if any(body.get(name) for name in responses_as_chat.HELD_BY_THE_SERVER):
        raise Skipped(HIDDEN_HISTORY)
    fields = {name: value for name, value in body.items() if name not in NOT_ASKED}
    for name in fields.keys() & NUMERIC:
        fields[name] = _number(fields[name])
    for name in (*LIMITS, "max_output_tokens", "n"):
        fields[name] = whole_amount(fields.get(name))  # no limit is logged as "Infinity", or as -1
    fields.setdefault("stop", fields.get("stop_sequences"))
    if not fields.get("messages") and not fields.get("input"):
        return read_request(COMPLETIONS, fields)
    for name in ("messages", "input"):
        if isinstance(fields.get(name), list):
            fields[name] = [message for item in fields[name] for message in chat_messages(item)]
    chat = responses_as_chat.as_chat_request({name: value for name, value in fields.items() if name != "prompt"})
    if (system := chat.pop("system", None)) and chat["messages"][0]["role"] != "system":
        chat["messages"][:0] = chat_messages({"role": "system", "content": system})
    if any(message.get("role") == "user" and message.get("content") is None for message in chat["messages"]):
        raise Skipped(NO_TEXT)  # some tools leave out a message that is a list of parts
    if isinstance(chat.get("tools"), list):
        chat["tools"] = [*map(_tool, chat["tools"])]
    return read_request(CHAT, chat)


def _number(value: Any) -> float | None:
    """1, 1.0 and "1" are one setting."""
    number = as_number(value)
    if not isinstance(number, int | float) or not -MAX_NUMBER < number < MAX_NUMBER:
        return None
    return int(number) if number == int(number) else float(number)


def _tool(tool: Any) -> Any:
    if not isinstance(tool, dict) or "input_schema" not in tool:
        return tool
    described = {name: tool[name] for name in ("name", "description") if name in tool}
    return {"type": "function", "function": described | {"parameters": tool["input_schema"]}}


def chat_messages(item: Json) -> list[Json]:
    """A message of OpenAI, Anthropic, Gemini, LangChain or OpenTelemetry. A tool's result is a message of its own."""
    if not is_message(item):
        return [item]
    role = keyword(item.get("role") or item["type"])
    message = {
        name: item[name] for name in ("content", "name", "tool_call_id", "refusal") if item.get(name) is not None
    }
    message = {"role": ROLES.get(role, role), "content": None} | message
    calls = [*map(_call, item.get("tool_calls") or ())]
    results = []
    parts = item.get("parts", item.get("content"))
    if isinstance(parts, list):
        kept: list[Json] = []
        for part in ({"text": part} if isinstance(part, str) else part for part in parts):
            kind = part.get("type", "text" if "text" in part else None)
            if kind in ("tool_use", "tool_call"):
                calls.append(_call(part))
            elif kind in ("tool_result", "tool_call_response"):
                results.append(_result(part))
            elif kind == "refusal":
                message["refusal"] = part.get("refusal") or part.get("content")
            elif kind in ("text", "input_text", "output_text"):
                kept += [] if part.get("thought") else [{"type": "text", "text": part.get("text", part.get("content"))}]
            elif kind not in THINKING:
                kept.append(part)
        is_one_text = len(kept) == 1 and kept[0].get("type") == "text"
        message["content"] = kept[0]["text"] if is_one_text else kept or None
    if calls:
        message["tool_calls"] = calls
    return results if results and not message["content"] and not calls else [*results, message]


def _as_json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _call(call: Json) -> Json:
    if call.get("type") == "custom":
        return call
    function = call.get("function") or call
    arguments = next((function[name] for name in ("arguments", "input", "args") if function.get(name)), "{}")
    named = {"name": function["name"], "arguments": _as_json(arguments)}
    return ({"id": call["id"]} if call.get("id") else {}) | {"type": "function", "function": named}


def _result(part: Json) -> Json:
    content = _as_json(next((part[name] for name in ("content", "response", "result") if name in part), ""))
    return {"role": "tool", "tool_call_id": part.get("tool_use_id") or part.get("id"), "content": content}


def is_reply(value: Any) -> bool:
    """Whether this is an API's own shape, and not an answer that happens to be JSON."""
    if isinstance(value, list):
        return bool(value) and all(is_message(item) or _is_output_item(item) for item in value)
    if not isinstance(value, dict):
        return False
    choices = value.get("choices")
    if isinstance(choices, list) and choices and isinstance(choices[0], dict):
        return bool(choices[0].keys() & {"message", "finish_reason", "index"})
    is_response = value.get("object") == "response" or (
        responses_as_chat.is_response(value) and is_reply(value["output"])
    )
    return is_response or is_message(value) or _is_output_item(value)


def _is_output_item(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") in OUTPUT_ITEMS and bool(value.keys() & {"id", "call_id"})


def answer_in(logged: Any, request: Request | None, finish_reason: Any = None) -> Output:
    """The first choice of a reply, a message, or the answer itself."""
    if logged is None:
        raise Skipped(UNANSWERED)
    inner = decoded(logged)
    reply = _as_reply(inner) if is_reply(inner) else {"choices": [{"message": {"content": _as_json(logged)}}]}
    choice = dict(reply["choices"][0])
    reason = keyword(choice.get("finish_reason") or finish_reason)
    if reason == "error":
        raise Skipped(FAILED)
    choice["finish_reason"] = FINISH_REASONS.get(reason, reason)
    if isinstance(choice.get("message"), dict):
        *_, message = chat_messages({"role": "assistant", "content": None} | choice["message"])
        if isinstance(message["content"], list):
            message["content"] = "".join(part.get("text") or "" for part in message["content"])
        choice["message"] = choice["message"] | message
    wants_json = bool(request and request.wants_json)
    usage = object_in(reply.get("usage"))
    usage = {name: value if isinstance(value, dict) else whole_amount(value) for name, value in usage.items()}
    return output_of({"choices": [choice], "usage": usage}, bool(choice.get("logprobs")), wants_json)


def _as_reply(logged: Any) -> Json:
    first = logged[0] if isinstance(logged, list) else logged
    if first.get("error") or first.get("status") in ("failed", "cancelled"):
        raise Skipped(FAILED)
    if "choices" in first:
        return dict(first)
    if responses_as_chat.is_response(first):
        return responses_as_chat.as_chat_reply(first)
    if _is_output_item(first) and "stop_reason" not in first:
        return responses_as_chat.as_chat_reply({"output": logged if isinstance(logged, list) else [logged]})
    reason = first.get("finish_reason") or first.get("stop_reason")
    return {"choices": [{"message": chat_messages(first)[-1], "finish_reason": reason}]}

"""Tracing tools log messages in their callers' shapes. These become OpenAI's, which `protocols` reads."""

import json
from typing import Any

from smallfirst.core.messages import Json
from smallfirst.data.chat_rows import ROLES
from smallfirst.data.json_files import too_deep
from smallfirst.logs.logged_call import keyword

LANGCHAIN_TYPES = ("human", "ai", "system", "tool")
CALLS = ("tool_use", "tool_call", "tool-call", "function_call")
RESULTS = ("tool_result", "tool_call_response", "tool-result", "function_response")
# Gemini and Bedrock give a part no type, but put its fields under one of these.
KEYED_PARTS = {
    **dict.fromkeys(("function_call", "functionCall", "toolUse"), "tool_call"),
    **dict.fromkeys(("function_response", "functionResponse", "toolResult"), "tool_result"),
    **dict.fromkeys(("inline_data", "inlineData"), "inline_data"),
    "reasoningContent": "reasoning",
}
CALL_IDS = ("tool_use_id", "toolUseId", "toolCallId", "id")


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


def as_json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def first_of(fields: Json, *names: str) -> Any:
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def role_of(value: Any) -> str | None:
    """None for what is no message."""
    if not isinstance(value, dict):
        return None
    message = _unserialised(value)
    role = message.get("role") or (message.get("type") if message.get("type") in LANGCHAIN_TYPES else None)
    if not isinstance(role, str) or not message.keys() & {"content", "parts", "tool_calls", "function_call", "refusal"}:
        return None
    return ROLES.get(keyword(role), keyword(role))


def _unserialised(item: Json) -> Json:
    """LangChain stores a message as its class and arguments, or as its type and data."""
    if item.get("lc") and isinstance(item.get("kwargs"), dict) and isinstance(item.get("id"), list) and item["id"]:
        return dict(item["kwargs"]) | {"type": keyword(item["id"][-1]).partition("message")[0]}
    if item.keys() == {"type", "data"} and isinstance(item["data"], dict):
        return dict(item["data"]) | {"type": item["type"]}
    return item


def chat_messages(item: Json) -> list[Json]:
    """Of OpenAI, Anthropic, Gemini, Bedrock, LangChain, Vercel or OpenTelemetry. A tool's result is one of its own."""
    if not (role := role_of(item)):
        return [item]
    item = _unserialised(item)
    item = object_in(item.get("additional_kwargs")) | {name: value for name, value in item.items() if value != []}
    if calls := calls_as_a_tools_text(item):
        return [{"role": "assistant", "content": None, "tool_calls": calls}]
    message: Json = {"role": role, "content": None}
    message |= {
        name: item[name] for name in ("content", "name", "tool_call_id", "refusal") if item.get(name) is not None
    }
    if role == "tool" and "tool_call_id" not in message and item.get("id"):
        message["tool_call_id"] = item["id"]
    calls = [*map(chat_call, decoded(item.get("tool_calls")) or filter(None, [item.get("function_call")]))]
    results: list[Json] = []
    parts = item.get("parts", item.get("content"))
    if isinstance(parts, list):
        parts = [*map(_typed, parts)]
        # LangChain lists the calls among the parts too.
        calls = calls or [chat_call(part) for part in parts if part["type"] in CALLS]
        results = [_result(part) for part in parts if part["type"] in RESULTS]
        for part in (part for part in parts if part["type"] == "refusal"):
            message["refusal"] = part.get("refusal") or part.get("content")
        kept = [*filter(None, map(_content, parts))]
        is_one_text = len(kept) == 1 and kept[0].get("type") == "text"
        message["content"] = kept[0]["text"] if is_one_text else kept or None
    elif isinstance(parts, dict):
        message["content"] = as_json(parts)  # JSON that the tool parsed
    if calls:
        message["tool_calls"] = calls
    return results if results and not message["content"] and not calls else [*results, message]


def calls_as_a_tools_text(item: Json) -> list[Json]:
    """Koog logs the model's calls as the text of a message from a tool."""
    listed = decoded(item.get("content")) if item.get("role") == "tool" and "tool_call_id" not in item else None
    are_calls = isinstance(listed, list) and all("name" in object_in(object_in(one).get("function")) for one in listed)
    return [*map(chat_call, listed or ())] if are_calls else []


def _typed(part: Any) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if "type" in part:
        return dict(part)
    key = next((key for key in KEYED_PARTS if part.get(key)), None)
    return {**part[key], "type": KEYED_PARTS[key]} if key else {**part, "type": "text" if "text" in part else None}


def _content(part: Json) -> Json | None:
    kind = keyword(part["type"])
    if kind in (*CALLS, *RESULTS, "refusal") or "thinking" in kind or "reasoning" in kind or part.get("thought"):
        return None
    if kind in ("text", "input_text", "output_text"):
        return {"type": "text", "text": part.get("text", part.get("content"))}
    media = keyword(first_of(part, "mime_type", "mimeType"))
    if kind == "inline_data" and media.startswith("image/"):
        return {"type": "image_url", "image_url": {"url": f"data:{media};base64,{part['data']}"}}
    return {name: value for name, value in part.items() if value is not None}


def chat_call(call: Json) -> Json:
    if call.get("type") == "custom":
        return call
    function = call.get("function") or call
    arguments = next((function[name] for name in ("arguments", "input", "args") if function.get(name)), "{}")
    if not (name := first_of(function, "name", "toolName")) or not isinstance(name, str):
        raise ValueError("a call of a tool has no name")
    named = {"name": name, "arguments": as_json(arguments)}
    return ({"id": id} if (id := first_of(call, *CALL_IDS)) else {}) | {"type": "function", "function": named}


def _result(part: Json) -> Json:
    content = first_of(part, "content", "response", "result", "output")
    if isinstance(content, dict) and content.keys() == {"type", "value"}:  # Vercel's
        content = content["value"]
    return {
        "role": "tool",
        "tool_call_id": first_of(part, *CALL_IDS),
        "content": as_json("" if content is None else content),
    }

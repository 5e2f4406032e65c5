"""From a logged request, in any provider's shape, to a `Request`."""

from typing import Any

from smallfirst.core import decoding_settings
from smallfirst.core.messages import Json
from smallfirst.core.request import Request
from smallfirst.data.row import as_number
from smallfirst.logs import gemini
from smallfirst.logs.logged_call import HIDDEN_HISTORY, MAX_NUMBER, NO_TEXT, UNKNOWN_INPUT, Skipped, whole_amount
from smallfirst.logs.message_shapes import chat_messages, decoded, first_of
from smallfirst.protocols.anthropic import messages_to_chat as anthropic
from smallfirst.protocols.openai import responses_to_chat
from smallfirst.protocols.openai.chat_requests import CHAT, COMPLETIONS, LIMITS, read_request

NUMERIC = {"top_k", *(name for name, neutral in decoding_settings.NEUTRAL.items() if isinstance(neutral, int))}
NOT_ASKED = ("stream", "stream_options", "logprobs", "top_logprobs")  # they change no answer
SCHEMAS = ("input_schema", "inputSchema", "parameters_json_schema")  # of Anthropic, Vercel and Pydantic AI


def request_of(body: Json) -> Request:
    """`body` has a `prompt`, `messages`, an `input` or `contents`, beside the request's other fields."""
    if any(body.get(name) for name in responses_to_chat.HELD_BY_THE_SERVER):
        raise Skipped(HIDDEN_HISTORY)
    if body.get("contents") and not body.get("messages"):
        body = gemini.as_chat_request(body)
    fields = {name: value for name, value in body.items() if name not in NOT_ASKED}
    for name in fields.keys() & NUMERIC:
        fields[name] = _number(fields[name])
    for name in (*LIMITS, "max_output_tokens", "n"):
        fields[name] = whole_amount(fields.get(name))  # no limit is logged as "Infinity", or as -1
    fields["stop"] = _stops(first_of(fields, "stop", "stop_sequences"))
    if not fields.get("messages") and not fields.get("input"):
        return read_request(COMPLETIONS, fields)
    for name in ("messages", "input"):
        if isinstance(fields.get(name), list):
            fields[name] = [message for item in fields[name] for message in chat_messages(item)]
    if (tools := decoded(fields.pop("tools", None))) and isinstance(tools, list):
        fields["tools"] = [_tool(function) for tool in tools for function in gemini.functions_in(decoded(tool))]
    fields |= _from_anthropic(fields)
    chat = responses_to_chat.as_chat_request({name: value for name, value in fields.items() if name != "prompt"})
    messages = chat["messages"]
    if (system := chat.pop("system", None)) and messages[0]["role"] not in ("system", "developer"):
        messages[:0] = chat_messages({"role": "system", "content": system})
    if fields.get("instructions") and messages[:1] == messages[1:2]:
        del messages[0]  # which the tool had listed among the messages already
    _require_whole(messages)
    return read_request(CHAT, chat)


def _require_whole(messages: list[Json]) -> None:
    if any(message.get("role") == "user" and message.get("content") is None for message in messages):
        raise Skipped(NO_TEXT)  # some tools leave out a message that is a list of parts
    roles = (message.get("role") for message in messages)
    if next((role for role in roles if role not in ("system", "developer")), None) == "tool":
        raise Skipped(HIDDEN_HISTORY)
    parts = (part for message in messages if isinstance(message.get("content"), list) for part in message["content"])
    if any("type" not in part for part in parts):
        raise Skipped(UNKNOWN_INPUT)


def _number(value: Any) -> float | None:
    """1, 1.0 and "1" are one setting."""
    number = as_number(value)
    if not isinstance(number, int | float) or not -MAX_NUMBER < number < MAX_NUMBER:
        return None
    return int(number) if number == int(number) else float(number)


def _stops(logged: Any) -> Any:
    """Langfuse leaves some lists in OTLP's wrapping."""
    match decoded(logged):
        case {"arrayValue": dict(array)}:
            return [value["stringValue"] for value in array.get("values") or ()] or None
        case list(stops) if all(isinstance(stop, str) for stop in stops):
            return stops or None
    return logged or None


def _tool(tool: Any) -> Any:
    if not isinstance(tool, dict) or (schema := first_of(tool, *SCHEMAS)) is None:
        return tool
    described = {name: tool[name] for name in ("name", "description", "strict") if tool.get(name) is not None}
    return {"type": "function", "function": described | {"parameters": schema}}


def _from_anthropic(fields: Json) -> Json:
    """Its choice of tool and its schema, as the gateway reads them. Vercel's choice is much like it."""
    own = {
        name: decoded(fields[name])
        for name in ("output_config", "output_format")
        if isinstance(decoded(fields.get(name)), dict)
    }
    match decoded(fields.get("tool_choice")):
        case {"type": "tool", "toolName": name}:
            own["tool_choice"] = {"type": "tool", "name": name}
        case {"type": "required"}:
            own["tool_choice"] = {"type": "any"}
        case {"type": "auto" | "any" | "none" | "tool"} as choice:
            own["tool_choice"] = choice
    chat = anthropic.as_chat_request(own | {"messages": []})
    return {name: value for name, value in chat.items() if name != "messages"}

"""Bodies of chat completions, rewritten as those of OpenAI's Responses API."""

from collections.abc import Iterator
from typing import Any

from smallfirst.core.decoding_settings import NEUTRAL
from smallfirst.core.messages import Json
from smallfirst.protocols.protocol import Untranslatable

LEAST_TOKENS = 16  # that the API takes as a limit
LOGPROBS = "message.output_text.logprobs"
# These change no answer that a caller can count on.
LACKING = ("seed", "stream_options", "logprobs", "prediction", "modalities")


def as_responses_request(chat: Json) -> Json:
    """A field that it has no name for stays, for the server to take or refuse."""
    body = {name: value for name, value in chat.items() if name not in LACKING}
    body = {name: value for name, value in body.items() if name == "temperature" or NEUTRAL.get(name, ...) != value}
    body.setdefault("store", False)  # a chat is not stored unless it says so, and a response is
    body["input"] = [item for message in body.pop("messages") for item in _items(message)]
    if limit := body.pop("max_tokens", None) or body.pop("max_completion_tokens", None):
        body["max_output_tokens"] = max(limit, LEAST_TOKENS)
    if chat.get("logprobs"):
        body["include"] = [LOGPROBS]
    if "tools" in body:
        # A function is strict here unless it says otherwise, and in a chat it is not.
        body["tools"] = [{"strict": False} | _flat(tool) for tool in body["tools"]]
    if isinstance(body.get("tool_choice"), dict):
        body["tool_choice"] = _flat(body["tool_choice"])
    text = {"format": _flat(body.pop("response_format"))} if "response_format" in body else {}
    text |= {"verbosity": body.pop("verbosity")} if "verbosity" in body else {}
    reasoning = {"reasoning": {"effort": body.pop("reasoning_effort")}} if "reasoning_effort" in body else {}
    return body | reasoning | ({"text": text} if text else {})


def _flat(nested: Json) -> Json:
    kind = str(nested.get("type"))
    return {"type": kind, **nested[kind]} if isinstance(nested.get(kind), dict) else nested


def _items(message: Json) -> Iterator[Json]:
    role = message["role"]
    content = message.get("content")
    if isinstance(content, list):
        content = [_part(part, "output" if role == "assistant" else "input") for part in content]
    if role == "tool":
        yield {"type": "function_call_output", "call_id": message.get("tool_call_id"), "output": content or ""}
    elif content or not message.get("tool_calls"):
        said = (
            [{"type": "output_text", "text": content}] if role == "assistant" and isinstance(content, str) else content
        )
        yield {"type": "message", "role": role, "content": said or ""}
    for call in message.get("tool_calls") or ():
        if "function" not in call:
            raise Untranslatable("a call of something other than a function")
        yield {"type": "function_call", "call_id": call.get("id"), **call["function"]}


def _part(part: Any, side: str) -> Json:
    match part:
        case {"type": "text", "text": text}:
            return {"type": f"{side}_text", "text": text}
        case {"type": "image_url", "image_url": {"url": url}}:
            return {"type": "input_image", "image_url": url, "detail": part["image_url"].get("detail", "auto")}
    raise Untranslatable("content other than text and images")

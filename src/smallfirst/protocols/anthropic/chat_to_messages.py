"""Bodies of chat completions, rewritten as those of Anthropic's Messages API."""

import re
from itertools import groupby, takewhile
from typing import Any

from smallfirst.core.decoding_settings import NEUTRAL
from smallfirst.core.messages import Json, parsed_arguments
from smallfirst.protocols.anthropic.messages_to_chat import CHOICES
from smallfirst.protocols.known_fields import OPENAI_HINTS
from smallfirst.protocols.protocol import Untranslatable, new_id

UNLIMITED = 8192  # tokens; the API wants a limit
# The API refuses the sampling settings, even at their defaults. The others change no answer that one can count on.
LACKING = (
    *("temperature", "top_p", "top_k", "logprobs", "top_logprobs", "seed", "stream_options", "store", "metadata"),
    *("verbosity", "prediction", "modalities", *OPENAI_HINTS),
)
TIERS = {"auto": "auto", "default": "standard_only", "standard_only": "standard_only"}  # it has no others


def as_messages_request(chat: Json) -> Json:
    """A field that it has no name for stays, for the server to take or refuse."""
    body = {name: value for name, value in chat.items() if name not in LACKING and NEUTRAL.get(name, ...) != value}
    turns = body.pop("messages")
    opening = list(takewhile(lambda turn: turn["role"] in ("system", "developer"), turns))
    if system := [block for turn in opening for block in _blocks(turn)]:
        body["system"] = system
    sides = groupby(turns[len(opening) :], lambda turn: "assistant" if turn["role"] == "assistant" else "user")
    body["messages"] = [{"role": role, "content": [b for turn in same for b in _blocks(turn)]} for role, same in sides]
    body["max_tokens"] = body.pop("max_completion_tokens", None) or body.get("max_tokens") or UNLIMITED
    if stop := body.pop("stop", None):
        body["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    choice = _tool_choice(body.pop("tool_choice", "auto"), body.pop("parallel_tool_calls", True))
    if "tools" in body:
        body |= {"tools": [*map(_tool, body["tools"])], "tool_choice": choice}
    if tier := TIERS.get(str(body.pop("service_tier", None))):
        body["service_tier"] = tier
    effort = body.pop("reasoning_effort", "none")
    config = {} if effort == "none" else {"effort": "low" if effort == "minimal" else effort}
    config |= _format(body.pop("response_format", {}))
    return body | ({"output_config": config} if config else {})


def _tool(tool: Json) -> Json:
    if "function" not in tool:
        raise Untranslatable("a tool other than a function")
    function = tool["function"]
    described = {name: function[name] for name in ("name", "description", "strict") if function.get(name)}
    return described | {"input_schema": function.get("parameters") or {"type": "object"}}


def _tool_choice(choice: Any, parallel: bool) -> Json:
    kinds = {ours: theirs for theirs, ours in CHOICES.items()}
    if isinstance(choice, dict) and "function" in choice:
        chosen = {"type": "tool", "name": choice["function"].get("name")}
    elif isinstance(choice, str) and choice in kinds:
        chosen = {"type": kinds[choice]}
    else:
        raise Untranslatable("this tool_choice")
    return chosen if parallel or choice == "none" else chosen | {"disable_parallel_tool_use": True}


def _format(form: Json) -> Json:
    if form.get("type") == "json_object":
        raise Untranslatable("a request for JSON without a schema")
    schema = (form.get("json_schema") or {}).get("schema")
    return {"format": {"type": "json_schema", "schema": schema}} if schema else {}


def _blocks(turn: Json) -> list[Json]:
    content = turn.get("content") or []
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else [*map(_block, content)]
    if turn["role"] == "tool":
        return [{"type": "tool_result", "tool_use_id": turn.get("tool_call_id"), "content": blocks}]
    return [*blocks, *map(tool_use, turn.get("tool_calls") or ())]


def tool_use(call: Json) -> Json:
    function = call.get("function") or {}
    arguments = parsed_arguments(function.get("arguments"))
    if not isinstance(arguments, dict) or "name" not in function:
        raise Untranslatable("a tool call whose arguments are no JSON object")
    return {"type": "tool_use", "id": call.get("id") or new_id("toolu"), "name": function["name"], "input": arguments}


def _block(part: Any) -> Json:
    match part:
        case {"type": "text", "text": text}:
            return {"type": "text", "text": text}
        case {"type": "image_url", "image_url": {"url": str(url)}}:
            inline = re.match(r"data:([\w/+.-]+);base64,", url)
            source = {"type": "base64", "media_type": inline[1], "data": url[inline.end() :]} if inline else None
            return {"type": "image", "source": source or {"type": "url", "url": url}}
    raise Untranslatable("content other than text and images")

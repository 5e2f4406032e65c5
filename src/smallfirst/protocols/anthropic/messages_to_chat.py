"""Bodies of Anthropic's Messages API, rewritten as those of chat completions."""

import json
from collections.abc import Iterator
from typing import Any

from smallfirst.core.messages import Json
from smallfirst.protocols.protocol import plain_content

RENAMED = {"stop_sequences": "stop"}
CHOICES = {"auto": "auto", "any": "required", "none": "none"}
FINISH_REASONS = {
    "tool_use": "tool_calls",
    "refusal": "content_filter",
    **dict.fromkeys(("max_tokens", "model_context_window_exceeded", "pause_turn"), "length"),
}


def as_chat_request(body: Json) -> Json:
    """Blocks that a chat has no form of are left out, and so are marks for the cache."""
    chat = {RENAMED.get(name, name): value for name, value in body.items() if value is not None}
    chat.pop("service_tier", None)  # which is not OpenAI's
    if effort := (body.get("output_config") or {}).get("effort"):
        chat["reasoning_effort"] = effort
    system = [{"role": "system", "content": body["system"]}] if body.get("system") else []
    chat["messages"] = [turn for message in (*system, *body["messages"]) for turn in _turns(message)]
    if tools := body.get("tools"):
        chat["tools"] = [{"type": "function", "function": _function(tool)} for tool in tools]
    if choice := body.get("tool_choice"):
        chat["tool_choice"] = CHOICES.get(choice["type"]) or {"type": "function", "function": {"name": choice["name"]}}
        chat |= {"parallel_tool_calls": False} if choice.get("disable_parallel_tool_use") else {}
    if form := (body.get("output_config") or {}).get("format") or body.get("output_format"):
        chat["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": form["schema"]}}
    return chat


def _function(tool: Json) -> Json:
    names = {"name": "name", "description": "description", "input_schema": "parameters", "strict": "strict"}
    return {ours: tool[theirs] for theirs, ours in names.items() if theirs in tool}


def blocks_of(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _turns(message: Json) -> Iterator[Json]:
    """A tool's result is a turn of its own in a chat, and comes first."""
    blocks = blocks_of(message["content"])
    results = [block for block in blocks if block["type"] == "tool_result"]
    for result in results:
        text = "\n".join(block.get("text", "") for block in blocks_of(result.get("content")))
        said = f"Error: {text}" if result.get("is_error") else text
        yield {"role": "tool", "tool_call_id": result["tool_use_id"], "content": said}
    parts = [*filter(None, map(_part, blocks))]
    calls = _calls(blocks)
    if parts or calls or not results:
        content = plain_content(parts) if parts else None if calls else ""
        yield {"role": message["role"], "content": content} | ({"tool_calls": calls} if calls else {})


def _part(block: Json) -> Json | None:
    match block:
        case {"type": "text"}:
            return {"type": "text", "text": block["text"]}
        case {"type": "image", "source": {"type": "url", "url": url}}:
            return {"type": "image_url", "image_url": {"url": url}}
        case {"type": "image", "source": {"type": "base64", "media_type": kind, "data": data}}:
            return {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{data}"}}
    return None


def _calls(blocks: list[Json]) -> list[Json]:
    uses = (block for block in blocks if block["type"] == "tool_use")
    return [
        {"id": use["id"], "type": "function", "function": {"name": use["name"], "arguments": json.dumps(use["input"])}}
        for use in uses
    ]


def as_chat_reply(reply: Json) -> Json:
    blocks = reply["content"]
    message = {
        "content": "".join(block["text"] for block in blocks if block["type"] == "text"),
        "reasoning_content": "".join(block["thinking"] or "…" for block in blocks if block["type"] == "thinking"),
        "tool_calls": _calls(blocks) or None,
    }
    choice = {"message": message, "finish_reason": FINISH_REASONS.get(reply.get("stop_reason") or "", "stop")}
    usage = reply.get("usage") or {}
    # Its own `service_tier` of priority is capacity that was bought ahead. Only `speed` changes a token's price.
    return {
        "model": reply.get("model"),
        "choices": [choice],
        "usage": _usage(usage),
        "service_tier": usage.get("speed"),
    }


def _usage(usage: Json) -> Json | None:
    """Here the input's tokens leave the cache's out, and all counts leave out what a compaction used."""
    if usage.get("input_tokens") is None:
        return None
    billed = [usage, *(step for step in usage.get("iterations") or () if step.get("type") == "compaction")]
    fresh, read, written, given = (
        sum(part.get(f"{kind}_tokens") or 0 for part in billed)
        for kind in ("input", "cache_read_input", "cache_creation_input", "output")
    )
    hour = sum((part.get("cache_creation") or {}).get("ephemeral_1h_input_tokens") or 0 for part in billed)
    thinking = (usage.get("output_tokens_details") or {}).get("thinking_tokens")
    return {
        "prompt_tokens": fresh + read + written,
        "completion_tokens": None if usage.get("output_tokens") is None else given,
        "prompt_tokens_details": {"cached_tokens": read, "cache_write_tokens": written, "cache_write_1h_tokens": hour},
        "completion_tokens_details": {"reasoning_tokens": thinking},
    }

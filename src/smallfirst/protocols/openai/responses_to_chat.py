"""Bodies of OpenAI's Responses API, rewritten as those of chat completions."""

from typing import Any

from smallfirst.core.messages import Json

RENAMED = {"max_output_tokens": "max_tokens"}
FINISH_REASONS = {"max_output_tokens": "length", "content_filter": "content_filter"}
HELD_BY_THE_SERVER = ("previous_response_id", "conversation")


def as_chat_request(body: Json) -> Json:
    """The input is `input` or `messages`. What is already in the shape of a chat stays as it is."""
    chat = {RENAMED.get(name, name): value for name, value in body.items() if value is not None}
    items = chat.pop("input", None) or chat.get("messages") or []
    instructions = chat.pop("instructions", None)
    chat["messages"] = as_chat_messages([{"role": "user", "content": items}] if isinstance(items, str) else items)
    if isinstance(instructions, str) and instructions:
        chat["messages"].insert(0, {"role": "system", "content": instructions})
    if isinstance(chat.get("tools"), list):
        chat["tools"] = [_nested(tool, "function") for tool in chat["tools"]]
    if "tool_choice" in chat:
        chat["tool_choice"] = _nested(chat["tool_choice"], "function")
    if isinstance(text := chat.pop("text", None), dict):
        if (text.get("format") or {}).get("type", "text") != "text":
            chat["response_format"] = _nested(text["format"], "json_schema")
        chat |= {"verbosity": text["verbosity"]} if text.get("verbosity") else {}
    if isinstance(reasoning := chat.pop("reasoning", None), dict) and reasoning.get("effort"):
        chat["reasoning_effort"] = reasoning["effort"]
    return chat


def _nested(flat: Any, kind: str) -> Any:
    """Chat completions put the fields under their type's name."""
    if not isinstance(flat, dict) or flat.get("type") != kind or kind in flat:
        return flat
    return {"type": kind, kind: {name: value for name, value in flat.items() if name != "type" and value is not None}}


def as_chat_messages(items: list[Json]) -> list[Json]:
    messages: list[Json] = []
    for item in items:
        match item.get("type"):
            case "function_call":
                function = {"name": item["name"], "arguments": item.get("arguments") or "{}"}
                if not messages or messages[-1].get("role") != "assistant":
                    messages.append({"role": "assistant", "content": None})
                call = {"id": item.get("call_id"), "type": "function", "function": function}
                messages[-1] = messages[-1] | {"tool_calls": [*(messages[-1].get("tool_calls") or ()), call]}
            case "function_call_output":
                messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": _content(item["output"])})
            case "message":
                messages.append({"role": item["role"], "content": _content(item["content"])})
            case None:
                messages.append(item | {"content": _content(item["content"])} if "content" in item else item)
            case _ if "role" in item:
                messages.append(item)
            # Reasoning, and the steps of tools that run at the provider, mean nothing to another model.
    return messages


def _content(content: Any) -> Any:
    return [*map(_part, content)] if isinstance(content, list) else content


def _part(part: Any) -> Any:
    match part:
        case {"type": "input_text" | "output_text", "text": text}:
            return {"type": "text", "text": text}
        case {"type": "input_image", "image_url": str(url)}:
            detail = {"detail": part["detail"]} if part.get("detail") in ("low", "high") else {}
            return {"type": "image_url", "image_url": {"url": url, **detail}}
    return part


def is_response(reply: Json) -> bool:
    return "choices" not in reply and isinstance(reply.get("output"), list)


def as_chat_reply(reply: Json) -> Json:
    parts = [part for item in reply["output"] if item.get("type") == "message" for part in item["content"]]
    texts = [part for part in parts if isinstance(part.get("text"), str)]
    calls = as_chat_messages([item for item in reply["output"] if item.get("type") == "function_call"])
    message = {
        "content": "".join(part["text"] for part in texts),
        "refusal": "".join(part.get("refusal") or "" for part in parts),
        "tool_calls": calls[0]["tool_calls"] if calls else None,
    }
    stopped_by = (reply.get("incomplete_details") or {}).get("reason")
    choice = {
        "message": message,
        "finish_reason": FINISH_REASONS.get(stopped_by or "", "tool_calls" if calls else "stop"),
        "logprobs": {"content": entries} if (entries := [e for p in texts for e in p.get("logprobs") or ()]) else None,
    }
    return {name: reply.get(name) for name in ("model", "usage", "service_tier")} | {"choices": [choice]}

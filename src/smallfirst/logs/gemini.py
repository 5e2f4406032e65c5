"""Gemini's requests and replies, as its SDKs, its REST API, Vertex AI and the Agent Development Kit write them."""

import re
from typing import Any

from smallfirst.core.messages import Json
from smallfirst.logs.logged_call import HIDDEN_HISTORY, Skipped, keyword
from smallfirst.logs.message_shapes import chat_messages, decoded, first_of, object_in, role_of

SETTINGS = {
    **{name: name for name in ("temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty")},
    **{"max_output_tokens": "max_tokens", "stop_sequences": "stop", "candidate_count": "n"},
}
MODES = {"any": "required", "none": "none"}
FINISH_REASONS = {"1": "stop", "2": "max_tokens", "3": "safety", "4": "recitation"}  # as Vertex AI numbers them


def snake_keys(value: Any) -> Json:
    """Only of this object, since what lies in it may be the user's."""
    fields = object_in(value).items()
    return {re.sub(r"(?<=[a-z])([A-Z])", r"_\1", name).lower(): inner for name, inner in fields if inner is not None}


def as_chat_request(logged: Json) -> Json:
    body = snake_keys(logged)
    body |= snake_keys(body.get("generation_config")) | snake_keys(body.get("config"))
    if body.get("cached_content"):
        raise Skipped(HIDDEN_HISTORY)
    chat = {ours: body[theirs] for theirs, ours in SETTINGS.items() if theirs in body}
    system = body.get("system_instruction")
    parts = system.get("parts", [system]) if isinstance(system, dict) else system
    chat["messages"] = ([{"role": "system", "content": parts}] if parts else []) + _turns(body["contents"])
    chat["tools"] = body.get("tools")
    calling = snake_keys(snake_keys(body.get("tool_config")).get("function_calling_config"))
    chat["tool_choice"] = MODES.get(_word(calling.get("mode")))
    if chat["tool_choice"] == "required" and len(names := calling.get("allowed_function_names") or []) == 1:
        chat["tool_choice"] = {"type": "function", "function": {"name": names[0]}}
    if body.get("response_mime_type") == "application/json":
        schema = _schema(object_in(first_of(body, "response_json_schema", "response_schema")))
        described = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        chat["response_format"] = described if schema else {"type": "json_object"}
    return chat


def _turns(contents: Any) -> list[Json]:
    """The SDKs take a text, some parts or some turns."""
    items = contents if isinstance(contents, list) else [contents]
    if not all(isinstance(item, dict) and "parts" in item for item in items):
        return [{"role": "user", "parts": items}]
    return [item | {"role": item.get("role") or "user"} for item in items]


def functions_in(tool: Any) -> list[Any]:
    """One of Gemini's tools declares several. Any other tool stays as it is."""
    declared = snake_keys(tool).get("function_declarations")
    if declared is None:
        return [tool]
    functions = []
    for function in map(snake_keys, decoded(declared)):
        schema = first_of(function, "parameters_json_schema", "parameters")
        described = {name: function[name] for name in ("name", "description") if name in function}
        functions.append(
            {"type": "function", "function": described | ({"parameters": _schema(schema)} if schema else {})}
        )
    return functions


def _schema(schema: Any) -> Any:
    """Gemini writes types in capitals."""
    if isinstance(schema, list):
        return [*map(_schema, schema)]
    if not isinstance(schema, dict):
        return schema
    return {
        name: _word(value) if name == "type" and isinstance(value, str) else _schema(value)
        for name, value in schema.items()
        if value is not None or name in ("const", "default")
    }


def _word(value: Any) -> str:
    """Python prints a member of an enum as FinishReason.STOP."""
    return keyword(value).rpartition(".")[2]


def _candidate(reply: Json) -> Json:
    candidates = reply.get("candidates")
    return snake_keys(candidates[0] if isinstance(candidates, list) and candidates else reply)


def is_reply(value: Json) -> bool:
    content = _candidate(value).get("content")
    return isinstance(content, dict) and "parts" in content and role_of({"role": "model"} | content) == "assistant"


def as_chat_reply(reply: Json) -> Json:
    candidate = _candidate(reply)
    reason = _word(candidate.get("finish_reason"))
    usage = snake_keys(snake_keys(reply).get("usage_metadata"))
    message = chat_messages({"role": "model"} | candidate["content"])[-1]
    return {
        "choices": [{"message": message, "finish_reason": FINISH_REASONS.get(reason, reason)}],
        "usage": {
            "prompt_tokens": usage.get("prompt_token_count"),
            "completion_tokens": usage.get("candidates_token_count"),
            "total_tokens": usage.get("total_token_count"),
            "prompt_tokens_details": {"cached_tokens": usage.get("cached_content_token_count")},
        },
    }

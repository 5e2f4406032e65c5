"""Replies as compatible servers bend them, put back into OpenAI's shape."""

import re
from typing import Any

from smallfirst.core.messages import Json

# For an error that names no status. Any other is taken as the server's own trouble.
STATUSES = {
    **dict.fromkeys(("invalid_request_error", "context_length_exceeded", "invalid_argument"), 400),
    **dict.fromkeys(("invalid_prompt", "bio_policy", "misalignment_policy_violation", "content_filter"), 400),
    **dict.fromkeys(("authentication_error", "invalid_api_key"), 401),
    **dict.fromkeys(("billing_error", "insufficient_quota"), 402),
    **dict.fromkeys(("permission_error", "data_residency_mismatch"), 403),
    **dict.fromkeys(("model_not_found", "not_found_error"), 404),
    **dict.fromkeys(("rate_limit_error", "rate_limit_exceeded", "resource_exhausted"), 429),
    "request_too_large": 413,
    "overloaded_error": 529,
}
OF_AN_IMAGE = re.compile(r"(\w+_)?image(_\w+)?")  # the Responses API has a dozen codes for one that it cannot use
BAD_GATEWAY = 502


class ErrorReply(Exception):
    """An error that came with HTTP 200."""

    def __init__(self, error: Any) -> None:
        super().__init__()
        self.error: Json = error if isinstance(error, dict) else {"message": error}

    @property
    def status(self) -> int:
        names = [str(self.error.get(key)).casefold() for key in ("code", "status", "status_code", "type")]
        numbers = [int(name) for name in names if len(name) == 3 and name.isdecimal() and 400 <= int(name) < 600]
        named = [STATUSES.get(name, 400) for name in names if name in STATUSES or OF_AN_IMAGE.fullmatch(name)]
        return next(iter([*numbers, *named]), BAD_GATEWAY)


def straightened(reply: Any) -> Any:
    """A whole reply, or one event of a stream. What is in no known shape is left for its reader to refuse."""
    first = reply[0] if isinstance(reply, list) and reply else reply
    if isinstance(first, dict) and first.get("error"):
        raise ErrorReply(first["error"])
    if not isinstance(reply, dict) or not isinstance(reply.get("choices"), list):
        return reply
    return reply | {"choices": [_choice(choice) if isinstance(choice, dict) else choice for choice in reply["choices"]]}


def _choice(choice: Json) -> Json:
    if choice.get("error") or choice.get("finish_reason") == "error":
        raise ErrorReply(choice.get("error") or "the answer broke off")
    for key in ("message", "delta"):
        if isinstance(message := choice.get(key), dict):
            message = message | _texts(message["content"]) if isinstance(message.get("content"), list) else message
            if key == "message" and isinstance(message.get("tool_calls"), list):
                message = message | {"tool_calls": [*map(_with_arguments, message["tool_calls"])]}
            choice = choice | {key: message}
    return choice


def _texts(parts: list[Any]) -> Json:
    thought = [part for part in parts if isinstance(part, dict) and _is_thought(part)]
    texts = {"content": _joined([part for part in parts if part not in thought], "text")}
    further = {"reasoning_content": _joined(thought, "thinking", "text"), "refusal": _joined(parts, "refusal")}
    return texts | {name: text for name, text in further.items() if text}


def _is_thought(part: Json) -> bool:
    return part.get("type") in ("thinking", "reasoning", "redacted_thinking") or part.get("thought") is True


def _joined(parts: Any, *keys: str) -> str:
    texts = []
    for part in parts:
        value = next((part[key] for key in keys if key in part), None) if isinstance(part, dict) else None
        value = part if isinstance(part, str) and "text" in keys else value
        texts.append(_joined(value, "text") if isinstance(value, list) else value if isinstance(value, str) else "")
    return "".join(texts)


def _with_arguments(call: Any) -> Any:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or str(function.get("arguments") or "").strip():
        return call
    return call | {"function": function | {"arguments": "{}"}}

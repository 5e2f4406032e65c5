"""From a server's reply to an output. A signal that is broken is named as a fault, and never passed on."""

from typing import Any

from smallfirst.core.messages import Json
from smallfirst.core.output import FLOOR, ROUNDING, Output, valid_json
from smallfirst.core.thinking import without_thinking

Entry = tuple[str, Any, list[tuple[str, Any]]]  # a token, its log-prob, and the likeliest tokens with theirs

STANDARD_TIERS = ("", "auto", "default", "standard")
BARE_ZEROS = 8  # a true answer may be certain for this many tokens, on a server that lists no alternatives


class Malformed(ValueError):
    """A reply that is not in the API's shape."""


def output_of(reply: Any, logprobs: bool, wants_json: bool = False) -> Output:
    """`reply` is a chat completion, a completion or a transcription. `logprobs` says whether they were asked for."""
    try:
        choice = reply["choices"][0] if "choices" in reply else {**reply, "finish_reason": "stop"}
        message = choice["message"] if "message" in choice else {"content": choice["text"]}
        output = Output(
            text=_text(message.get("content") or message.get("refusal") or ""),
            tool_calls=[{**call} for call in message.get("tool_calls") or ()] or None,
            finish_reason=_text(choice.get("finish_reason") or "") or None,
        )
        output.version = reply["model"] if isinstance(reply.get("model"), str) else None
        tier = reply.get("service_tier")
        output.service_tier = tier[:40] if isinstance(tier, str) and tier not in STANDARD_TIERS else None
        output.cues = [*map(_cue, reply.get("segments") or ())] or None
        _add_usage(output, reply.get("usage") or {})
        output.thought |= bool(_thought_in(message)) or without_thinking(output.text or "") != output.text
    except (LookupError, TypeError, AttributeError, ValueError):
        raise Malformed from None
    output.other_choices = [output_of({"choices": [other]}, False) for other in reply.get("choices", ())[1:]]
    if message.get("refusal") or output.finish_reason == "content_filter":
        output.fault = "refusal"
    elif output.thought and output.finish_reason == "length" and not without_thinking(output.text or "").strip():
        output.fault = "thinking"
    elif (wants_json or output.tool_calls) and not valid_json(output.text, output.tool_calls):
        output.fault = "json"
    elif logprobs:
        try:
            output.fault = _add_signals(output, _entries(choice.get("logprobs")), message)
        except (LookupError, TypeError, AttributeError, ValueError):
            output.fault = "invalid"
    return output


def _cue(segment: Json) -> Json:
    return {"start": float(segment["start"]), "end": float(segment["end"]), "text": _text(segment["text"]).strip()}


def _add_usage(output: Output, usage: Json) -> None:
    """Cached tokens are a part of the input's, and thinking is a part of the output's, as they are billed."""
    read = _count(usage.get("prompt_tokens", usage.get("input_tokens")))
    written = _count(usage.get("completion_tokens", usage.get("output_tokens")))
    # Gemini shows its thinking only in the total.
    billed = None if read is None or not (total := _count(usage.get("total_tokens"))) else total - read
    hidden = written is not None and billed is not None and billed > written
    output.input_tokens = read
    output.output_tokens = billed if hidden else written
    of_input = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    of_output = usage.get("completion_tokens_details") or usage.get("output_tokens_details") or {}
    output.cached_tokens = _count(of_input.get("cached_tokens") or usage.get("prompt_cache_hit_tokens")) or None
    output.cache_write_tokens = _count(of_input.get("cache_write_tokens")) or None
    output.cache_write_1h_tokens = _count(of_input.get("cache_write_1h_tokens")) or None
    output.thinking_tokens = _count(of_output.get("reasoning_tokens")) or None
    output.thought = hidden or bool(output.thinking_tokens)


def _thought_in(message: Json) -> str:
    return str(message.get("reasoning_content") or message.get("reasoning") or "").strip()


def _text(value: Any) -> str:
    """A token that ends inside a character may come as half of a surrogate pair."""
    return str.encode(value, errors="replace").decode()


def _count(value: Any) -> int | None:
    return value if isinstance(value, int) and 0 <= value < 2**53 else None


def _entries(given: Any) -> list[Entry]:
    if isinstance(given, dict) and given.get("token_logprobs"):  # the parallel arrays of /completions
        tops = given.get("top_logprobs") or [None] * len(given["tokens"])
        rows = zip(given["tokens"], given["token_logprobs"], tops, strict=True)
        return [(token, value, list((top or {}).items())) for token, value, top in rows]
    return [
        (entry["token"], entry["logprob"], [(top["token"], top["logprob"]) for top in entry.get("top_logprobs") or ()])
        for entry in (given.get("content") if isinstance(given, dict) else given) or ()
    ]


def _add_signals(output: Output, entries: list[Entry], message: Json) -> str | None:
    written = "".join(token for token, _, _ in entries)
    # OpenAI measures only the text beside a tool call. vLLM measures the call too.
    if any(call.get("function", {}).get("name", "\0") not in written for call in output.tool_calls or ()):
        return "tool-call"
    values = [value for _, value, _ in entries]
    if not entries or None in values:
        return "missing"
    if not all(value <= ROUNDING and not isinstance(value, bool) for value in values):
        return "invalid"
    if any(entry[1] == 0 and _two_certain(entry) for entry in entries):
        return "zeros"
    if _speculative(entries):
        return "speculative"
    if _has_reasoning(written.strip(), output, message):
        return "reasoning"
    output.tokens = [_text(token) for token, _, _ in entries]
    output.logprobs = [_floored(value) for value in values]
    others = [_runner_up(entry) for entry in entries]
    output.runner_up_logprobs = None if None in others else [_floored(value) for value in others]
    return "marker" if FLOOR in output.logprobs else None


def _floored(value: Any) -> float:
    return min(max(float(value), FLOOR), 0.0)


def _runner_up(entry: Entry) -> float | None:
    token, value, top = entry
    # Two tokens can print alike, so the chosen one is known by its value too.
    others = [
        other for text, other in top if (text, other) != (token, value) and other is not None and other <= ROUNDING
    ]
    return max(others, default=None)


def _two_certain(entry: Entry) -> bool:
    return sum(value == 0 for _, value in entry[2]) > 1


def _speculative(entries: list[Entry]) -> bool:
    """A true 0.0 comes with its alternatives. A drafted token has none."""
    bare = [value == 0 and not top for _, value, top in entries[1:]]
    if entries[0][2] and any(bare):
        return True
    return len(bare) >= BARE_ZEROS and all(entry[1] == 0 and _runner_up(entry) is None for entry in entries[1:])


def _has_reasoning(written: str, output: Output, message: Json) -> bool:
    text = (output.text or "").strip()
    if "</think>" in written and "</think>" not in text:
        return True
    thought = _thought_in(message)
    if thought and thought[:40] in written and thought[:40] not in text:
        return True
    return bool(text) and written.endswith(text) and len(written) > len(text) + (0 if thought else 20)

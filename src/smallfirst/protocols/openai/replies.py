"""From a server's reply to an output. A signal that is broken is named as a fault, and never passed on."""

from dataclasses import replace
from typing import Any

from smallfirst.core.messages import Json
from smallfirst.core.output import FLOOR, ROUNDING, Delta, Output, valid_json

Entry = tuple[str, Any, list[tuple[str, Any]]]  # a token, its log-prob, and the likeliest tokens with theirs

BARE_ZEROS = 8  # a true answer may be certain for this many tokens, on a server that lists no alternatives


class Malformed(ValueError):
    """A reply that is not in the API's shape."""


def output_of(reply: Any, logprobs: bool, wants_json: bool = False) -> Output:
    """`reply` is a chat completion, a completion or a transcription. `logprobs` says whether they were asked for."""
    try:
        choice = reply["choices"][0] if "choices" in reply else {**reply, "finish_reason": "stop"}
        message = choice["message"] if "message" in choice else {"content": choice["text"]}
        usage = reply.get("usage") or {}
        output = Output(
            text=_text(message.get("content") or message.get("refusal") or ""),
            tool_calls=[{**call} for call in message.get("tool_calls") or ()] or None,
            finish_reason=_text(choice.get("finish_reason") or "") or None,
            input_tokens=_count(usage.get("prompt_tokens", usage.get("input_tokens"))),
            output_tokens=_count(usage.get("completion_tokens", usage.get("output_tokens"))),
        )
    except (LookupError, TypeError, AttributeError):
        raise Malformed from None
    output.other_choices = [output_of({"choices": [other]}, False) for other in reply.get("choices", ())[1:]]
    if message.get("refusal") or output.finish_reason == "content_filter":
        output.fault = "refusal"
    elif (wants_json or output.tool_calls) and not valid_json(output.text, output.tool_calls):
        output.fault = "json"
    elif logprobs:
        try:
            output.fault = _add_signals(output, _entries(choice.get("logprobs")), message)
        except (LookupError, TypeError, AttributeError, ValueError):
            output.fault = "invalid"
    return output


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
    thought = str(message.get("reasoning_content") or message.get("reasoning") or "").strip()
    if thought and thought[:40] in written and thought[:40] not in text:
        return True
    return bool(text) and written.endswith(text) and len(written) > len(text) + (0 if thought else 20)


class Gathered:
    """The first choice of a server's stream, put together for the recording and the cost."""

    def __init__(self) -> None:
        self.finish_reason: str | None = None
        self._texts: dict[str, list[str]] = {"content": [], "refusal": []}
        self._calls: dict[Any, Json] = {}
        self._usage: Json | None = None

    def add(self, chunk: Json, as_it_came: bool) -> Delta | None:
        """What to pass on, if anything."""
        text = ""
        try:
            self._usage = {**(chunk.get("usage") or {})} or self._usage
            for choice in (choice for choice in chunk.get("choices") or () if not choice.get("index")):
                change = choice.get("delta") or {}
                text += change.get("content") or change.get("refusal") or choice.get("text") or ""
                self._texts["refusal" if change.get("refusal") else "content"].append(text)
                self.finish_reason = choice.get("finish_reason") or self.finish_reason
                for part in change.get("tool_calls") or ():
                    self._add_to_call(part)
        except (AttributeError, TypeError):
            raise Malformed from None
        original = {key: value for key, value in chunk.items() if key != "usage"} if as_it_came else None
        return Delta(text, self.finish_reason, original) if chunk.get("choices") else None

    def _add_to_call(self, part: Json) -> None:
        call = self._calls.setdefault(
            part.get("index"), {"type": "function", "function": {"name": "", "arguments": ""}}
        )
        call |= {"id": part["id"]} if part.get("id") else {}
        for key in call["function"]:
            call["function"][key] += (part.get("function") or {}).get(key) or ""

    def output(self) -> Output:
        message = {key: "".join(texts) for key, texts in self._texts.items()} | {"tool_calls": [*self._calls.values()]}
        reply = {"choices": [{"message": message, "finish_reason": self.finish_reason}], "usage": self._usage}
        return replace(output_of(reply, logprobs=False), reply=reply)

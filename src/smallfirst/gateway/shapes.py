"""Replies and stream events in OpenAI's shapes."""

import time
import uuid
from collections.abc import Iterator
from typing import Any

from smallfirst.core.output import Output
from smallfirst.engines.remote.replies import Json, Malformed, output_of
from smallfirst.gateway.calls import Call

CHAT = "/chat/completions"


def header(call: Call, chunk: bool) -> Json:
    kind = ("chat.completion.chunk" if chunk else "chat.completion") if call.route == CHAT else "text_completion"
    prefix = "chatcmpl" if call.route == CHAT else "cmpl"
    return {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time())}


def usage(output: Output) -> Json | None:
    if output.input_tokens is None or output.output_tokens is None:
        return None
    read, written = output.input_tokens, output.output_tokens
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def wants_logprobs(call: Call) -> bool:
    asked = call.fields.get("logprobs")
    return "logprobs" in call.fields.get("include", ()) or (asked is not None and asked is not False)


def built(call: Call, output: Output) -> Json:
    """The reply for an output that came in no reply, or in another route's."""
    pairs = list(zip(output.tokens or (), output.logprobs or (), strict=False)) if wants_logprobs(call) else []
    entries = [{"token": token, "logprob": value, "bytes": list(token.encode())} for token, value in pairs]
    if call.example.audio:
        return {"text": output.text} | ({"logprobs": entries} if entries else {})
    choice: Json = {"index": 0, "finish_reason": output.finish_reason or "stop", "logprobs": None}
    if call.route == CHAT:
        choice["message"] = {"role": "assistant", "content": output.text, "refusal": None}
        choice["logprobs"] = {"content": [one | {"top_logprobs": []} for one in entries]} if entries else None
    else:
        choice["text"] = output.text
        choice["logprobs"] = {"tokens": output.tokens, "token_logprobs": output.logprobs} if entries else None
    return header(call, chunk=False) | {"choices": [choice], "usage": usage(output)}


def passed_on(call: Call, reply: Json) -> Json:
    """A server's own reply, without the log-probs that only the rule asked for."""
    if call.example.audio:
        return {key: value for key, value in reply.items() if key != "logprobs" or wants_logprobs(call)}
    choices = reply["choices"] if wants_logprobs(call) else [{**one, "logprobs": None} for one in reply["choices"]]
    return header(call, chunk=False) | reply | {"choices": choices}


def delta(call: Call, text: str, finish_reason: str | None = None) -> Json:
    choice = {"delta": {"role": "assistant", "content": text}} if call.route == CHAT else {"text": text}
    return {"choices": [{"index": 0, **choice, "logprobs": None, "finish_reason": finish_reason}]}


def events(call: Call, reply: Json) -> Iterator[Json]:
    """A reply that was held, as a stream."""
    if call.example.audio:
        yield {"type": "transcript.text.delta", "delta": reply["text"]}
        yield reply | {"type": "transcript.text.done"}
        return
    for choice in reply["choices"]:
        own: Json = {key: value for key, value in choice.items() if key != "message"} | {"finish_reason": None}
        if "message" in choice:
            own["delta"] = {key: value for key, value in choice["message"].items() if value is not None}
            if calls := own["delta"].get("tool_calls"):
                own["delta"]["tool_calls"] = [{**one, "index": index} for index, one in enumerate(calls)]
        yield {"choices": [own]}
        ended: Json = {"delta": {}} if "message" in choice else {"text": ""}
        yield {
            "choices": [
                {"index": choice.get("index", 0), **ended, "finish_reason": choice.get("finish_reason") or "stop"}
            ]
        }


class Gathered:
    """The first choice of a server's stream, put together for the recording and the cost."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self.calls: dict[Any, Json] = {}
        self.finish_reason: str | None = None
        self.usage: Json | None = None

    def add(self, chunk: Json) -> None:
        try:
            self.usage = chunk.get("usage") or self.usage
            for choice in (one for one in chunk.get("choices") or () if not one.get("index")):
                change = choice.get("delta") or {}
                self.texts.append("" + (change.get("content") or change.get("refusal") or choice.get("text") or ""))
                self.finish_reason = choice.get("finish_reason") or self.finish_reason
                for part in change.get("tool_calls") or ():
                    function = self.calls.setdefault(part.get("index"), {"name": "", "arguments": ""})
                    for key in function:
                        function[key] += (part.get("function") or {}).get(key) or ""
        except (AttributeError, TypeError):
            raise Malformed from None

    def output(self) -> Output:
        calls = [{"type": "function", "function": function} for function in self.calls.values()]
        choice = {"message": {"content": "".join(self.texts), "tool_calls": calls}, "finish_reason": self.finish_reason}
        return output_of({"choices": [choice], "usage": self.usage}, logprobs=False)

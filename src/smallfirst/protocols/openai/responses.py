"""From an output to the reply or the stream that a client asked for."""

import time
import uuid
from collections.abc import Iterator

from smallfirst.core.messages import Json
from smallfirst.core.output import Delta, Output
from smallfirst.core.request import Request
from smallfirst.protocols.openai.requests import CHAT, wants_logprobs
from smallfirst.protocols.subtitles import WRITERS


def _is_chat(request: Request) -> bool:
    return bool(request.original and request.original.protocol == CHAT)


def header(request: Request, chunk: bool) -> Json:
    kind = ("chat.completion.chunk" if chunk else "chat.completion") if _is_chat(request) else "text_completion"
    prefix = "chatcmpl" if _is_chat(request) else "cmpl"
    return {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time())}


def usage(output: Output) -> Json | None:
    if output.reply and output.reply.get("usage"):
        return dict(output.reply["usage"])
    read = output.input_tokens
    written = output.output_tokens
    if read is None or written is None:
        return None
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def reply(request: Request, output: Output) -> Json:
    return _passed_on(request, output.reply) if output.reply else _built(request, output)


def _built(request: Request, output: Output) -> Json:
    """The reply for an output that came in no reply, or in another route's."""
    pairs = list(zip(output.tokens or (), output.logprobs or (), strict=False)) if wants_logprobs(request) else []
    entries = [{"token": token, "logprob": value, "bytes": list(token.encode())} for token, value in pairs]
    if request.audio:
        return _transcription(request, output) | ({"logprobs": entries} if entries else {})
    finish_reason = output.finish_reason or ("tool_calls" if output.tool_calls else "stop")
    choice: Json = {"index": 0, "finish_reason": finish_reason}
    if _is_chat(request):
        choice["message"] = {"role": "assistant", "content": output.text, "refusal": None}
        choice["message"] |= {"tool_calls": output.tool_calls} if output.tool_calls else {}
        choice["logprobs"] = {"content": [entry | {"top_logprobs": []} for entry in entries]} if entries else None
    else:
        choice["text"] = output.text
        choice["logprobs"] = {"tokens": output.tokens, "token_logprobs": output.logprobs} if entries else None
    return header(request, chunk=False) | {"choices": [choice], "usage": usage(output)}


def _transcription(request: Request, output: Output) -> Json:
    asked = request.settings.get("response_format")
    if output.cues is not None and (write := WRITERS.get(f".{asked}")):
        return {"text": write(output.cues)}
    timed = output.cues is not None and asked == "verbose_json"
    return {"text": output.text} | ({"segments": output.cues} if timed else {})


def _passed_on(request: Request, given: Json) -> Json:
    """A server's own reply, without the log-probs that only the rule asked for."""
    if request.audio:
        return {key: value for key, value in given.items() if key != "logprobs" or wants_logprobs(request)}
    choices = [choice if wants_logprobs(request) else {**choice, "logprobs": None} for choice in given["choices"]]
    return header(request, chunk=False) | given | {"choices": choices}


def event(request: Request, delta: Delta) -> Json:
    if delta.original:
        return delta.original
    choice = {"delta": {"role": "assistant", "content": delta.text}} if _is_chat(request) else {"text": delta.text}
    return {"choices": [{"index": 0, **choice, "logprobs": None, "finish_reason": delta.finish_reason}]}


def events(request: Request, held: Json) -> Iterator[Json]:
    """A reply that was held, as a stream."""
    if request.audio:
        yield {"type": "transcript.text.delta", "delta": held["text"]}
        yield held | {"type": "transcript.text.done"}
        return
    for choice in held["choices"]:
        content: Json = {key: value for key, value in choice.items() if key != "message"} | {"finish_reason": None}
        if "message" in choice:
            content["delta"] = {key: value for key, value in choice["message"].items() if value is not None}
            if calls := content["delta"].get("tool_calls"):
                content["delta"]["tool_calls"] = [{**call, "index": index} for index, call in enumerate(calls)]
        yield {"choices": [content]}
        ending: Json = {"delta": {}} if "message" in choice else {"text": ""}
        ending |= {"index": choice.get("index", 0), "finish_reason": choice.get("finish_reason") or "stop"}
        yield {"choices": [ending]}

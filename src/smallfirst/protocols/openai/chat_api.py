"""Chat completions, completions and transcriptions, from an output to what a client asked for."""

import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from smallfirst.core.messages import Json
from smallfirst.core.output import Delta, Output
from smallfirst.core.request import Request
from smallfirst.protocols.openai.chat_requests import CHAT, Route, read_request, wants_logprobs
from smallfirst.protocols.openai.chat_streams import ChatStreamReader
from smallfirst.protocols.openai.dialects import straightened
from smallfirst.protocols.protocol import ApiError, Protocol, StreamReader, StreamWriter
from smallfirst.protocols.subtitle_formats import WRITERS

KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Chat(Protocol):
    names_events = False
    shares_replies = True
    route: Route

    def __init__(self, route: Route) -> None:
        self.route = route

    def read_request(self, body: Json, headers: Mapping[str, str]) -> Request:
        return read_request(self.route, body)

    def write_request(self, chat: Json, own: Json | None) -> Json:
        return chat

    def as_chat_reply(self, reply: Any) -> Any:
        return straightened(reply)

    def write_reply(self, request: Request, output: Output, model: str) -> Json:
        return _reply(request, output) | {"model": model}

    def gathering(self) -> StreamReader:
        return ChatStreamReader()

    def streaming(self, request: Request, model: str) -> StreamWriter:
        return _Chunks(request, model)

    def error(self, problem: ApiError) -> Json:
        return error_of(problem)


def error_of(problem: ApiError) -> Json:
    kind = KINDS.get(problem.status, "server_error" if problem.status >= 500 else "invalid_request_error")
    return {"error": {"message": problem.message, "type": kind, "param": problem.param, "code": problem.code}}


class _Chunks(StreamWriter):
    def __init__(self, request: Request, model: str) -> None:
        super().__init__(request, model)
        self._head = ({} if request.audio else _header(request, chunk=True)) | {"model": model}
        self._sent = 0  # characters
        self._as_it_came = False

    def piece(self, delta: Delta) -> Iterator[Json]:
        self._as_it_came |= bool(delta.original)
        self._sent += len(delta.text)
        if delta.original:
            yield delta.original | self._head
        elif delta.text:
            said = {"role": "assistant", "content": delta.text}
            choice = {"delta": said} if _is_chat(self.request) else {"text": delta.text}
            yield {"choices": [{"index": 0, **choice, "logprobs": None, "finish_reason": None}]} | self._head

    def rest(self, output: Output, cost: float | None) -> Iterator[Json]:
        if not self._as_it_came:
            unsent = replace(output, text=(output.text or "")[self._sent :], reply=None) if self._sent else output
            yield from (event | self._head for event in _events(self.request, _reply(self.request, unsent)))
        original = self.request.original
        if original and original.wants_usage and (usage := _usage(output)):
            yield {"choices": [], "usage": usage} | ({} if cost is None else {"smallfirst_cost": cost}) | self._head

    def failure(self, problem: ApiError) -> Json:
        return error_of(problem)


def _is_chat(request: Request) -> bool:
    return bool(request.original and request.original.protocol == CHAT)


def _header(request: Request, chunk: bool) -> Json:
    kind = ("chat.completion.chunk" if chunk else "chat.completion") if _is_chat(request) else "text_completion"
    prefix = "chatcmpl" if _is_chat(request) else "cmpl"
    return {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time())}


def _usage(output: Output) -> Json | None:
    if output.reply and output.reply.get("usage"):
        return dict(output.reply["usage"])
    read = output.input_tokens
    written = output.output_tokens
    if read is None or written is None:
        return None
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _reply(request: Request, output: Output) -> Json:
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
    return _header(request, chunk=False) | {"choices": [choice], "usage": _usage(output)}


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
    return _header(request, chunk=False) | given | {"choices": choices}


def _events(request: Request, held: Json) -> Iterator[Json]:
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
        closing = {"content": ""} if choice.get("message", {}).get("content") is not None else {}
        ending: Json = {"delta": closing} if "message" in choice else {"text": ""}
        ending |= {"index": choice.get("index", 0), "finish_reason": choice.get("finish_reason") or "stop"}
        yield {"choices": [ending]}

"""Anthropic's Messages API, as a server and as a client."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from smallfirst.core.messages import Json, parsed_arguments
from smallfirst.core.output import Delta, Output
from smallfirst.core.request import Request
from smallfirst.protocols.anthropic.chat_to_messages import as_messages_request, tool_use
from smallfirst.protocols.anthropic.messages_to_chat import as_chat_reply, as_chat_request, blocks_of
from smallfirst.protocols.known_fields import OF_MESSAGES, unknown_in
from smallfirst.protocols.openai.chat_replies import Malformed
from smallfirst.protocols.openai.chat_requests import BadField, carried
from smallfirst.protocols.openai.dialects import straightened
from smallfirst.protocols.protocol import ApiError, Protocol, StreamReader, StreamWriter, new_id

HEADERS = ("anthropic-version", "anthropic-beta")
STATE = ("container", "mcp_servers", "thread", "compaction")
OF_A_TURN = dict.fromkeys(("role", "content"))
STOP_REASONS = {"length": "max_tokens", "content_filter": "refusal"}
KINDS = {401: "authentication", 403: "permission", 404: "not_found", 429: "rate_limit", 529: "overloaded"}
DELTAS = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}


class Messages(Protocol):
    route = "/messages"
    ping = b'event: ping\ndata: {"type":"ping"}\n\n'

    def read_request(self, body: Json, headers: Mapping[str, str]) -> Request:
        if not body.get("messages"):
            raise BadField("messages", None)
        try:
            lacking = next(_uncarriable(body), None)
            # A limit of 0 only fills the cache.
            chat = as_chat_request(body | {"max_tokens": body.get("max_tokens") or None})
            of_turns = {f"messages.{name}" for turn in body["messages"] for name in unknown_in(turn, OF_A_TURN)}
        except (LookupError, TypeError, AttributeError):
            raise BadField("messages", "a list of messages with role and content, beside well-formed tools") from None
        request = carried(self.route, body, chat, lacking, (*unknown_in(body, OF_MESSAGES), *sorted(of_turns)))
        assert request.original
        versions = {name: headers[name] for name in HEADERS if name in headers}
        return replace(request, original=replace(request.original, headers=versions))

    def write_request(self, chat: Json, own: Json | None) -> Json:
        if own is None:
            return as_messages_request(chat)
        of_input = ("tools", "tool_choice", "response_format", *(("messages",) if "messages" in own else ()))
        ours = as_messages_request(
            {"messages": []} | {key: value for key, value in chat.items() if key not in of_input}
        )
        kept = {name: value for name, value in ours.items() if value and (name != "max_tokens" or own.get(name) != 0)}
        config = (own.get("output_config") or {}) | kept.get("output_config", {})
        return own | kept | ({"output_config": config} if config else {})

    def as_chat_reply(self, reply: Any) -> Any:
        try:
            return as_chat_reply(straightened(reply))
        except (LookupError, TypeError, AttributeError):
            raise Malformed from None

    def write_reply(self, request: Request, output: Output, model: str) -> Json:
        return (output.reply or _message(output)) | {"model": model}

    def gathering(self) -> StreamReader:
        return _MessagesReader()

    def streaming(self, request: Request, model: str) -> StreamWriter:
        return _MessagesWriter(request, model)

    def error(self, problem: ApiError) -> Json:
        return _error(problem)


def _error(problem: ApiError) -> Json:
    kind = KINDS.get(problem.status, "api" if problem.status >= 500 else "invalid_request") + "_error"
    error = {"type": "request_too_large" if problem.status == 413 else kind, "message": problem.message}
    return {"type": "error", "error": error, "request_id": problem.request_id}


def _uncarriable(body: Json) -> Iterator[str]:
    yield from (name for name in STATE if body.get(name) not in (None, []))
    if (body.get("thinking") or {}).get("type", "disabled") != "disabled":
        yield "reasoning"
    if any(tool.get("type") not in (None, "custom") for tool in body.get("tools") or ()):
        yield "built-in tools"
    if body.get("max_tokens") == 0 or body["messages"][-1]["role"] == "assistant":
        yield "prefill"
    for block in (block for message in body["messages"] for block in blocks_of(message["content"])):
        inner = blocks_of(block.get("content")) if block["type"] == "tool_result" else ()
        if "thinking" in block["type"]:
            yield "reasoning"
        elif block["type"] not in ("text", "image", "tool_use", "tool_result"):
            yield "a provider's items"
        elif (block.get("source") or {}).get("type") == "file" or any(part["type"] != "text" for part in inner):
            yield "files"


def _message(output: Output) -> Json:
    text = [{"type": "text", "text": output.text or ""}] if output.text or not output.tool_calls else []
    cached, written = output.cached_tokens or 0, output.cache_write_tokens or 0
    usage = {
        "input_tokens": max((output.input_tokens or 0) - cached - written, 0),
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": written,
        "output_tokens": output.output_tokens or 0,
    }
    return {
        "id": new_id("msg"),
        "type": "message",
        "role": "assistant",
        "content": [*text, *map(tool_use, output.tool_calls or ())],
        "stop_reason": STOP_REASONS.get(output.finish_reason or "", "tool_use" if output.tool_calls else "end_turn"),
        "stop_sequence": None,
        "usage": usage,
    }


class _MessagesReader(StreamReader):
    def __init__(self) -> None:
        self._message: Json = {}
        self._blocks: dict[int, Json] = {}

    def add(self, event: Json, as_it_came: bool) -> Delta | None:
        text = ""
        try:
            match straightened(event).get("type"):
                case "message_start":
                    self._message = dict(event["message"])
                case "content_block_start":
                    self._blocks[event["index"]] = dict(event["content_block"])
                case "content_block_delta" if name := DELTAS.get(event["delta"]["type"]):
                    block = self._blocks[event["index"]]
                    block[name] = block.get(name, "") + event["delta"][name]
                    text = event["delta"].get("text", "")
                case "message_delta":
                    counted = {name: value for name, value in (event.get("usage") or {}).items() if value is not None}
                    self._message |= event["delta"] | {"usage": (self._message.get("usage") or {}) | counted}
                case "message_stop":
                    return None
        except (LookupError, TypeError, AttributeError):
            raise Malformed from None
        return Delta(text, original=event if as_it_came else None)

    def reply(self) -> Json | None:
        blocks = [
            block | {"input": parsed_arguments(block["partial_json"])} if "partial_json" in block else block
            for block in self._blocks.values()
        ]
        return self._message | {"content": blocks} if self._message.get("stop_reason") else None


class _MessagesWriter(StreamWriter):
    _sent: int | None = None  # characters of the first block, once the message has begun
    _as_it_came = False

    def piece(self, delta: Delta) -> Iterator[Json]:
        if event := delta.original:
            self._as_it_came = True
            yield event | {"message": event["message"] | {"model": self.model}} if "message" in event else event
        elif delta.text:
            yield from self._text(delta.text, Output())

    def rest(self, output: Output, cost: float | None) -> Iterator[Json]:
        if not self._as_it_came:
            message = _message(output)
            for index, block in enumerate(message["content"]):
                if block["type"] == "text":
                    yield from self._text(block["text"][self._sent or 0 :], output)
                else:
                    yield from self._opening(output)
                    yield {"type": "content_block_start", "index": index, "content_block": block | {"input": {}}}
                    delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
                    yield {"type": "content_block_delta", "index": index, "delta": delta}
                yield {"type": "content_block_stop", "index": index}
            ending = {name: message[name] for name in ("stop_reason", "stop_sequence")}
            yield {"type": "message_delta", "delta": ending, "usage": message["usage"]}
        yield {"type": "message_stop"} | ({} if cost is None else {"smallfirst_cost": cost})

    def failure(self, problem: ApiError) -> Json:
        return _error(problem)

    def _opening(self, known: Output) -> Iterator[Json]:
        if self._sent is None:
            self._sent = 0
            begun: Json = _message(Output(input_tokens=known.input_tokens)) | {"content": [], "stop_reason": None}
            yield {"type": "message_start", "message": begun | {"model": self.model}}

    def _text(self, text: str, known: Output) -> Iterator[Json]:
        if self._sent is None:
            yield from self._opening(known)
            yield {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}
        self._sent = (self._sent or 0) + len(text)
        if text:
            yield {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}}

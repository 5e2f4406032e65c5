"""OpenAI's Responses API."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

from smallfirst.core.messages import Json
from smallfirst.core.output import Delta, Output
from smallfirst.core.request import Request
from smallfirst.protocols.known_fields import OF_RESPONSES, unknown_in
from smallfirst.protocols.openai.chat_api import error_of
from smallfirst.protocols.openai.chat_replies import Malformed
from smallfirst.protocols.openai.chat_requests import BadField, carried, wants_logprobs
from smallfirst.protocols.openai.chat_to_responses import LOGPROBS, as_responses_request
from smallfirst.protocols.openai.dialects import ErrorReply, straightened
from smallfirst.protocols.openai.responses_to_chat import FINISH_REASONS, as_chat_reply, as_chat_request
from smallfirst.protocols.protocol import ApiError, Protocol, StreamReader, StreamWriter, new_id, plain_content

STATE = ("previous_response_id", "conversation", "background", "prompt")  # which one provider holds
CARRIED_ITEMS = (None, "message", "function_call", "function_call_output", "reasoning")
CARRIED_PARTS = ("input_text", "output_text", "input_image")
ECHOED = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "instructions": None, "metadata": {}}
CLOSING = ("response.completed", "response.incomplete")


class Responses(Protocol):
    route = "/responses"

    def read_request(self, body: Json, headers: Mapping[str, str]) -> Request:
        try:
            lacking = next(_uncarriable(body), None)
            chat = as_chat_request({name: value for name, value in body.items() if name != "prompt"})
            for message in chat["messages"]:
                message |= (
                    {"content": plain_content(message["content"])} if type(message.get("content")) is list else {}
                )
            chat |= {"logprobs": True} if LOGPROBS in (body.get("include") or ()) else {}
            reasons = any(item.get("type") == "reasoning" for item in items_of(body))
        except (LookupError, TypeError, AttributeError):
            raise BadField("input", "a text or a list of items, beside well-formed tools and formats") from None
        if not chat["messages"] and not lacking:
            raise BadField("input", None)
        return carried(
            self.route, body, chat, lacking, unknown_in(body, OF_RESPONSES), "reasoning" if reasons else None
        )

    def write_request(self, chat: Json, own: Json | None) -> Json:
        if own is None:
            return as_responses_request(chat)
        ours = as_responses_request(chat | {"messages": chat["messages"] if "input" not in own else []})
        kept = {name: value for name, value in ours.items() if name not in ("input", "tools", "tool_choice")}
        kept = {name: value for name, value in kept.items() if name != "store" or name in chat}
        if "input" not in own and not any(name in own for name in STATE):
            kept["input"] = ours["input"]
        # Its own `text` and `reasoning` may hold more than a chat has words for.
        merged = {name: own[name] | kept[name] for name in ("text", "reasoning") if own.get(name) and name in kept}
        include = [*(own.get("include") or ()), *kept.get("include", ())]
        unrefused = {name: value for name, value in own.items() if name in chat or name not in ("temperature", "top_p")}
        return unrefused | kept | merged | ({"include": list(dict.fromkeys(include))} if include else {})

    def as_chat_reply(self, reply: Any) -> Any:
        try:
            return straightened(as_chat_reply(straightened(reply)))
        except (LookupError, TypeError, AttributeError):
            raise Malformed from None

    def write_reply(self, request: Request, output: Output, model: str) -> Json:
        return (output.reply or _response(request, output, new_id("resp"))) | {"model": model}

    def gathering(self) -> StreamReader:
        return _ResponsesReader()

    def streaming(self, request: Request, model: str) -> StreamWriter:
        return _ResponsesWriter(request, model)

    def error(self, problem: ApiError) -> Json:
        return error_of(problem)


def items_of(body: Json) -> list[Json]:
    given = body.get("input") or []
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def _uncarriable(body: Json) -> Iterator[str]:
    yield from (name for name in STATE if body.get(name))
    if any(tool.get("type") != "function" for tool in body.get("tools") or ()):
        yield "built-in tools"
    for item in items_of(body):
        if item.get("type") not in CARRIED_ITEMS or not item.keys() - {"id", "type"}:
            yield "a provider's items"
        content = item.get("output") if item.get("type") == "function_call_output" else item.get("content")
        parts = content if isinstance(content, list) and item.get("type") != "reasoning" else ()
        if any(part.get("type") not in CARRIED_PARTS or part.get("file_id") for part in parts):
            yield "files"


def _response(request: Request, output: Output | None, id: str) -> Json:
    """Without an output, the reply as it is while in progress."""
    asked = (request.original and request.original.body) or {}
    response = {"id": id, "object": "response", "created_at": int(time.time()), "status": "in_progress", "output": []}
    response |= {name: default if asked.get(name) is None else asked[name] for name, default in ECHOED.items()}
    response |= {"error": None, "incomplete_details": None, "usage": None}
    if output is None:
        return response
    stopped_by = next((name for name, reason in FINISH_REASONS.items() if reason == output.finish_reason), None)
    return response | {
        "status": "incomplete" if stopped_by else "completed",
        "incomplete_details": {"reason": stopped_by} if stopped_by else None,
        "output": list(_output_items(request, output, id)),
        "usage": _usage(output),
    }


def _message_id(response_id: str) -> str:
    return response_id.replace("resp", "msg", 1)


def _output_items(request: Request, output: Output, id: str) -> Iterator[Json]:
    if output.text or not output.tool_calls:
        pairs = zip(output.tokens or (), output.logprobs or (), strict=False) if wants_logprobs(request) else ()
        entries = [{"token": t, "logprob": value, "bytes": list(t.encode()), "top_logprobs": []} for t, value in pairs]
        part = {"type": "output_text", "text": output.text or "", "annotations": [], "logprobs": entries}
        yield {"type": "message", "id": _message_id(id), "role": "assistant", "status": "completed", "content": [part]}
    for number, call in enumerate(output.tool_calls or ()):
        ids = {"id": f"{id.replace('resp', 'fc', 1)}_{number}", "call_id": call.get("id") or new_id("call")}
        yield {"type": "function_call", **ids, "status": "completed", **call.get("function", {})}


def _usage(output: Output) -> Json | None:
    if output.input_tokens is None or output.output_tokens is None:
        return None
    cache = {"cached_tokens": output.cached_tokens or 0, "cache_write_tokens": output.cache_write_tokens or 0}
    return {
        "input_tokens": output.input_tokens,
        "input_tokens_details": cache,
        "output_tokens": output.output_tokens,
        "output_tokens_details": {"reasoning_tokens": output.thinking_tokens or 0},
        "total_tokens": output.input_tokens + output.output_tokens,
    }


class _ResponsesReader(StreamReader):
    _response: Json | None = None

    def add(self, event: Json, as_it_came: bool) -> Delta | None:
        kind = straightened(event).get("type")
        response = event.get("response") if isinstance(event.get("response"), dict) else None
        if kind in ("error", "response.failed"):
            raise ErrorReply((response or event).get("error") or event)
        if kind in CLOSING:
            self._response = response
            return None
        text = event.get("delta") if kind in ("response.output_text.delta", "response.refusal.delta") else ""
        return Delta(text if isinstance(text, str) else "", original=event if as_it_came else None)

    def reply(self) -> Json | None:
        return self._response


class _ResponsesWriter(StreamWriter):
    def __init__(self, request: Request, model: str) -> None:
        super().__init__(request, model)
        self._id = new_id("resp")
        self._number = -1
        self._items = self._parts = 0  # that the server has opened
        self._sent: int | None = None  # characters of the message, once that is open
        self._as_it_came = False

    def piece(self, delta: Delta) -> Iterator[Json]:
        if event := delta.original:
            self._as_it_came = True
            self._number = event["sequence_number"] if type(event.get("sequence_number")) is int else self._number + 1
            yield self._completed(event)
        elif delta.text:
            yield from self._text(delta.text)

    def _completed(self, event: Json) -> Json:
        """llama.cpp leaves out the places of its items and parts, without which the SDK's stream helper fails."""
        if event.get("type") == "response.output_item.added":
            self._items += 1
            self._parts = 0
        self._parts += event.get("type") == "response.content_part.added"
        known: Json = {"sequence_number": self._number}
        if self._items and ("item" in event or "item_id" in event):
            known["output_index"] = self._items - 1
        if self._parts and "item_id" in event:
            known["content_index"] = self._parts - 1
        if type(event.get("response")) is dict:
            event = event | {"response": {"output": []} | event["response"] | {"model": self.model}}
        return known | event

    def rest(self, output: Output, cost: float | None) -> Iterator[Json]:
        whole = output.reply if self._as_it_came else _response(self.request, output, self._id)
        response: Json = (whole or {}) | {"model": self.model}
        self.whole = response
        for index, item in enumerate(() if self._as_it_came else response["output"]):
            yield from self._message(item) if item["type"] == "message" else self._call(item, index)
            yield self._event("output_item.done", output_index=index, item=item)
        ending = "incomplete" if response.get("status") == "incomplete" else "completed"
        yield self._event(ending, response=response) | ({} if cost is None else {"smallfirst_cost": cost})

    def failure(self, problem: ApiError) -> Json:
        """The SDK raises only where the event also has an `error` object."""
        error = error_of(problem)
        self._number += 1
        return {**error["error"], **error, "type": "error", "sequence_number": self._number}

    def _event(self, kind: str, **fields: Any) -> Json:
        self._number += 1
        return {"type": f"response.{kind}", "sequence_number": self._number, **fields}

    def _opening(self) -> Iterator[Json]:
        if self._number < 0:
            response = _response(self.request, None, self._id) | {"model": self.model}
            yield from (self._event(kind, response=response) for kind in ("created", "in_progress"))

    @property
    def _place(self) -> Json:
        return {"item_id": _message_id(self._id), "output_index": 0, "content_index": 0}

    def _text(self, text: str) -> Iterator[Json]:
        if self._sent is None:
            yield from self._opening()
            item = {"type": "message", "id": _message_id(self._id), "role": "assistant", "status": "in_progress"}
            yield self._event("output_item.added", output_index=0, item=item | {"content": []})
            part = {"type": "output_text", "text": "", "annotations": []}
            yield self._event("content_part.added", **self._place, part=part)
        self._sent = (self._sent or 0) + len(text)
        if text:
            yield self._event("output_text.delta", **self._place, delta=text, logprobs=[])

    def _message(self, item: Json) -> Iterator[Json]:
        [part] = item["content"]
        yield from self._text(part["text"][self._sent or 0 :])
        yield self._event("output_text.done", **self._place, text=part["text"], logprobs=part["logprobs"])
        yield self._event("content_part.done", **self._place, part=part)

    def _call(self, item: Json, index: int) -> Iterator[Json]:
        yield from self._opening()
        place = {"item_id": item["id"], "output_index": index}
        yield self._event(
            "output_item.added", output_index=index, item=item | {"arguments": "", "status": "in_progress"}
        )
        yield self._event("function_call_arguments.delta", **place, delta=item["arguments"])
        yield self._event("function_call_arguments.done", **place, name=item["name"], arguments=item["arguments"])

"""The loopback upstream, speaking Responses and Messages too, and serving the routes that a gateway passes on.

It shares no code with the product. Like the real ones, it refuses the ids of responses and items that it never gave.
Given tools, a model calls the first with its answer, and then repeats the tool's result. Given a schema, it answers
with `{"sum": ...}`.
"""

import asyncio
import json
import re
import sys

from aiohttp import web

from tests.support.upstream import Upstream, answer, doubt, entry, error


def said(content):
    if isinstance(content, str):
        return content
    return " ".join(part.get("text") or said(part.get("content", "")) for part in content or ())


def decided(model, prompt, tools, result, schema):
    """The text, or else the name and the arguments of a call."""
    if result is not None:
        return f"The tool said {result}", None
    as_json = json.dumps({"sum": answer(model, prompt)})
    if tools:
        return None, (tools[0].get("function", tools[0]).get("name"), as_json)
    return as_json if schema else answer(model, prompt), None


def words(text):
    return re.findall(r" ?\S+", text or "")


async def events(request, pairs):
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    for name, event in pairs:
        await asyncio.sleep(0.1 * (name == "ping"))
        await response.write(((f"event: {name}\n" if name else "") + f"data: {json.dumps(event)}\n\n").encode())
    return response


class Providers(Upstream):
    def __init__(self, chaos=0.0, keep=True):
        super().__init__(chaos, keep)
        self.responses = {}
        self.passed = []
        self.usage = {}  # more of what Messages reports

    def signature(self, request):
        """Further fields of a tool call."""
        return {}

    def app(self):
        app = super().app()
        app.router.add_post("/v1/responses", self.response)
        app.router.add_post("/v1/messages", self.message)
        app.router.add_post("/v1/traces", self.spans)
        app.router.add_route("*", "/{path:.*}", self.anything)
        return app

    async def spans(self, request):
        await request.read()
        return web.Response()

    async def noted(self, request):
        body = await request.json()
        if self.keep:
            self.requests.append(body | {"route": request.path, "headers": request.headers})
        return body

    async def reply(self, request, body, model, prompt, fault):
        if fault or not (body.get("tools") or body.get("response_format")):
            return await super().reply(request, body, model, prompt, fault)
        result = said(body["messages"][-1]["content"]) if body["messages"][-1]["role"] == "tool" else None
        prompt = said(next(turn for turn in reversed(body["messages"]) if turn["role"] == "user")["content"])
        text, call = decided(model, prompt, body.get("tools"), result, body.get("response_format"))
        message = {"role": "assistant", "content": text}
        if call:
            function = {"name": call[0], "arguments": call[1]}
            message["tool_calls"] = [
                {"index": 0, "id": "call_1", "type": "function", "function": function} | self.signature(request)
            ]
        choice = {"index": 0, "finish_reason": "tool_calls" if call else "stop"}
        if body.get("logprobs"):
            tokens = words(text) or ["add"]
            choice["logprobs"] = {"content": [entry(t, -0.01 if n else -doubt(prompt)) for n, t in enumerate(tokens)]}
        head = {"id": "r", "created": 1, "model": model}
        head["usage"] = {"prompt_tokens": 9, "completion_tokens": 3, "total_tokens": 12}
        if not body.get("stream"):
            return web.json_response(head | {"object": "chat.completion", "choices": [choice | {"message": message}]})
        chunk = head | {"object": "chat.completion.chunk", "choices": [choice | {"delta": message}]}
        return await events(request, [(None, chunk)])

    async def response(self, request):
        body = await self.noted(request)
        items = [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
        previous = body.get("previous_response_id")
        if previous and previous not in self.responses:
            return error(404, f"Previous response with id '{previous}' not found.")
        if any(not item.get("id", "_up").split("_")[1].startswith("up") for item in items):
            return error(404, "Item not found.")
        items = self.responses.get(previous, {}).get("items", []) + items
        model = body["model"]
        prompt = said(next(item for item in reversed(items) if item.get("role") == "user")["content"])
        if f"{model}:429" in prompt:
            return error(429, "Slow down.", **{"retry-after": "7", "x-request-id": "req_7"})
        result = said(items[-1]["output"]) if items[-1].get("type") == "function_call_output" else None
        functions = [tool for tool in body.get("tools") or () if tool.get("type") == "function"]
        text, call = decided(model, prompt, functions, result, (body.get("text") or {}).get("format"))
        id = f"resp_up{len(self.responses)}"
        item = {"id": "msg_up", "status": "completed"}
        if call:
            item |= {"type": "function_call", "call_id": "call_up", "name": call[0], "arguments": call[1]}
        else:
            part = {"type": "output_text", "text": text, "annotations": []}
            if "message.output_text.logprobs" in (body.get("include") or ()):
                part["logprobs"] = [entry(t, -0.01 if n else -doubt(prompt)) for n, t in enumerate(words(text))]
            item |= {"type": "message", "role": "assistant", "content": [part]}
        usage = {"input_tokens": len(prompt), "output_tokens": 3, "total_tokens": len(prompt) + 3}
        usage |= {"input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0}}
        usage |= {"output_tokens_details": {"reasoning_tokens": 0}}
        whole = {"id": id, "object": "response", "created_at": 1, "model": model, "status": "completed", "usage": usage}
        whole |= {"output": [item], "tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
        whole |= {"service_tier": body.get("service_tier", self.tier)}
        if self.keep:
            self.responses[id] = {"items": [*items, item], "whole": whole}
        if not body.get("stream"):
            return web.json_response(whole)
        place = {"output_index": 0, "item_id": item["id"]}
        steps = [("created", {"response": whole | {"output": [], "status": "in_progress"}})]
        steps += [("output_item.added", place | {"item": item | ({"arguments": ""} if call else {"content": []})})]
        if call:
            steps += [("function_call_arguments.delta", place | {"delta": call[1]})]
        else:
            place |= {"content_index": 0}
            steps += [("content_part.added", place | {"part": part | {"text": ""}})]
            steps += [("output_text.delta", place | {"delta": word, "logprobs": []}) for word in words(text)]
        steps += [("output_item.done", place | {"item": item}), ("completed", {"response": whole})]
        numbered = ({"type": f"response.{kind}", "sequence_number": n, **more} for n, (kind, more) in enumerate(steps))
        return await events(request, ((event["type"], event) for event in numbered))

    async def message(self, request):
        body = await self.noted(request)
        model, last = body["model"], body["messages"][-1]["content"]
        prompt = said(last)
        if "temperature" in body or "max_tokens" not in body or f"{model}:529" in prompt:
            status, kind = (529, "overloaded_error") if ":529" in prompt else (400, "invalid_request_error")
            headers = {"request-id": "req_9", "retry-after": "3", "x-should-retry": "false"}
            return web.json_response(
                {"type": "error", "error": {"type": kind, "message": "No."}}, status=status, headers=headers
            )
        result = prompt if isinstance(last, list) and last[0]["type"] == "tool_result" else None
        text, call = decided(model, prompt, body.get("tools"), result, (body.get("output_config") or {}).get("format"))
        block = {"type": "text", "text": text}
        deltas = [{"type": "text_delta", "text": word} for word in words(text)]
        if call:
            block = {"type": "tool_use", "id": "toolu_up", "name": call[0], "input": json.loads(call[1])}
            deltas = [{"type": "input_json_delta", "partial_json": word} for word in words(call[1])]
        usage = {"input_tokens": 10, "cache_read_input_tokens": 100, "output_tokens": 3} | self.usage
        ending = {"stop_reason": "tool_use" if call else "end_turn", "stop_sequence": None}
        head = {"id": "msg_up", "type": "message", "role": "assistant", "model": model, "usage": usage}
        if not body.get("stream"):
            return web.json_response(head | ending | {"content": [block]})
        steps = [
            {"type": "message_start", "message": head | {"content": [], "usage": usage | {"output_tokens": 0}}},
            *[{"type": "ping", "from": "upstream"}] * 2 * (f"{model}:pings" in prompt),
            {
                "type": "content_block_start",
                "index": 0,
                "content_block": block | ({"input": {}} if call else {"text": ""}),
            },
            *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": ending, "usage": {"output_tokens": 3}},
            {"type": "message_stop"},
        ]
        return await events(
            request, ((step["type"], step) for step in steps[: 3 if f"{model}:cut" in prompt else None])
        )

    async def anything(self, request):
        self.passed.append({"line": f"{request.method} {request.raw_path}", "headers": request.headers})
        self.passed[-1]["body"] = await request.read()
        if request.path == "/v1/messages/count_tokens":
            return web.json_response({"input_tokens": 41})
        if request.path == "/v1/embeddings":
            data = [{"object": "embedding", "index": 0, "embedding": [0.5, 0.25]}]
            return web.json_response(
                {"object": "list", "data": data}, headers={"x-request-id": "req_e", "set-cookie": "a=b"}
            )
        if request.path == "/v1/audio/speech":
            return web.Response(body=bytes(range(256)) * 4096, content_type="audio/mpeg")
        if (id := request.path.removeprefix("/v1/responses/")) != request.path:
            return (
                web.json_response(self.responses[id]["whole"]) if id in self.responses else error(404, "No such one.")
            )
        return web.json_response({"object": "list", "data": []})


if __name__ == "__main__":
    upstream = Providers(float(sys.argv[1]), keep=False)
    print(upstream.url, flush=True)
    web.run_app(upstream.app(), sock=upstream.socket, handler_cancellation=True, print=None, shutdown_timeout=0.1)

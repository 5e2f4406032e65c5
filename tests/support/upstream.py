"""An instant OpenAI-compatible server on loopback, with faults on request.

Its models add up the numbers in a prompt. `small` doubts, and errs on, some of the sums. A prompt that holds
`MODEL:FAULT`, such as `small:null`, gets that fault from that model, and so does every prompt to `MODEL+FAULT`.
"""

import asyncio
import gzip
import json
import random
import re
import socket
import threading
import time
import zlib

from aiohttp import web

CHAOS = ("429", "500", "stall", "broken", "cut", "garbage")
THOUGHT = 300  # tokens, under the fault `thinks`


def doubt(prompt):
    return zlib.crc32(prompt.encode()) / 2**32


def answer(model, prompt):
    if model == "checker":
        asked, given = (json.loads(text) for text in re.findall(r"^(?:Request|Answer): (.*)$", prompt, re.MULTILINE))
        return "Yes" if given == answer("large", asked) else "No"
    total = sum(map(int, re.findall(r"(?<![\w:])\d+", prompt)))
    return f"It is {total + (model == 'small' and doubt(prompt) > 0.75)}"


def entry(token, logprob, alternatives=True):
    top = [{"token": token, "logprob": logprob}, {"token": "?", "logprob": logprob - 3}] if alternatives else []
    return {"token": token, "logprob": logprob, "bytes": None, "top_logprobs": top}


def choice(model, prompt, fault, body):
    text = {"json": '{"sum": 1}', "long": "word " * 20 + "end"}.get(fault) or answer(model, prompt)
    whole, unsure = re.findall(r" ?\S+", text), -doubt(prompt) * (model == "small")
    limit = body.get("max_tokens") or body.get("max_completion_tokens")
    tokens = whole[: limit and max(limit - THOUGHT * (fault == "thinks"), 0)]
    text = "".join(tokens)
    content = [entry(token, -0.01 if at else unsure) for at, token in enumerate(tokens)]
    found = {
        "index": 0,
        "message": {"role": "assistant", "content": text},
        "finish_reason": "stop" if tokens == whole else "length",
    }
    call = {"id": "c", "type": "function", "function": {"name": "add", "arguments": json.dumps({"sum": text})}}
    match fault:
        case "null-top":
            content = [one | {"top_logprobs": None} for one in content]
        case "certain":
            content = [entry(token, 0.0) for token in tokens]
        case "zeros":
            content = [entry(token, 0.0, alternatives=False) for token in tokens]
        case "parts":
            thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
            found["message"]["content"] = [thought, *({"type": "text", "text": token} for token in tokens)]
        case "broke-off":
            found |= {"finish_reason": "error", "error": {"code": 503, "message": "Too busy."}}
        case "speculative":
            content[1:] = [entry(token, 0.0, alternatives=False) for token in tokens[1:]]
        case "marker" | "lowest" | "logits" | "nan":
            content[-1]["logprob"] = {"marker": -9999.0, "lowest": -3.4e38, "logits": 12.5, "nan": float("nan")}[fault]
        case "reasoning":
            found["message"]["reasoning_content"] = "Hm."
            content = [entry("Hm.", -0.1), *content]
        case "think":
            content = [entry("<think>", -0.1), entry("</think>", -0.1), *content]
        case "tool" | "measured-tool" | "unparsed-tool" | "bare-tool":
            call["function"]["arguments"] *= fault != "bare-tool"
            call["function"]["arguments"] += "}" * (fault == "unparsed-tool")
            found |= {"message": {"role": "assistant", "content": None, "tool_calls": [call]}}
            found["finish_reason"], content = "tool_calls", None if fault == "tool" else [entry("add", -0.01)]
        case "refusal":
            found["message"] |= {"content": None, "refusal": "No."}
        case "filtered":
            found["finish_reason"] = "content_filter"
        case "length":
            found["finish_reason"] = "length"
    logprobs = {"null": None, "null-list": {"content": None}, "empty": {"content": []}}.get(fault, {"content": content})
    return found | ({"logprobs": logprobs} if body.get("logprobs") and fault != "absent" else {}), len(tokens)


def sampled(model, prompt, index):
    """Where `small` errs its samples are mostly right, and where it nearly errs they differ."""
    total = answer("large", prompt) + ("" if doubt(prompt) < 0.6 or (doubt(prompt) > 0.9) else f"{index}")
    return {"index": index, "message": {"role": "assistant", "content": total}, "finish_reason": "stop"}


def legacy(found):
    content = (found.get("logprobs") or {}).get("content")
    arrays = content and {
        "tokens": [one["token"] for one in content],
        "token_logprobs": [one["logprob"] for one in content],
        "top_logprobs": [{top["token"]: top["logprob"] for top in one["top_logprobs"]} for one in content],
    }
    return {
        "index": 0,
        "text": found["message"]["content"],
        "logprobs": arrays,
        "finish_reason": found["finish_reason"],
    }


def error(status, message, **headers):
    return web.json_response({"error": {"message": message, "code": status}}, status=status, headers=headers)


class Upstream:
    """`chaos` is the share of requests that get a random fault. With `keep`, `requests` holds each one."""

    def __init__(self, chaos=0.0, keep=True):
        self.chaos, self.keep, self.random = chaos, keep, random.Random(0)
        self.requests, self.active, self.most_active, self.cancelled = [], 0, 0, 0
        self.tier = None  # of the account, for a request that names none
        self.gather = 0  # how many requests with the fault `gather` wait for each other
        self.socket = socket.create_server(("127.0.0.1", 0), backlog=2048)
        self.url = f"http://127.0.0.1:{self.socket.getsockname()[1]}/v1"

    def app(self):
        app = web.Application(client_max_size=2**25)
        app.router.add_post("/v1/{route:chat/completions|completions|audio/transcriptions}", self.handle)
        app.router.add_post("/openai/deployments/{name}/{route:chat/completions}", self.handle)
        return app

    def __enter__(self):
        self.loop = asyncio.new_event_loop()
        self.runner = web.AppRunner(self.app(), handler_cancellation=True, shutdown_timeout=0.1)
        self.loop.run_until_complete(self.runner.setup())
        self.loop.run_until_complete(web.SockSite(self.runner, self.socket).start())
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self.runner.cleanup(), self.loop).result()
        self.loop.call_soon_threadsafe(self.loop.stop)

    def asked(self, model):
        return [body for body in self.requests if body["model"].partition("+")[0] == model]

    async def handle(self, request):
        if request.match_info["route"].startswith("audio"):
            form = await request.post()
            body = {**form, "prompt": form["file"].file.read().decode(), "logprobs": "include[]" in form}
        else:
            body = await request.json()
        prompt = body.get("prompt") or str(body["messages"][-1]["content"])
        model, _, fault = body["model"].partition("+")
        fault = fault or next(iter(re.findall(rf"{re.escape(model)}:([\w-]+)", prompt)), None)
        fault = self.random.choice(CHAOS) if self.random.random() < self.chaos else fault
        if self.keep:
            seen = {"key": request.headers.get("authorization"), "time": time.monotonic()}
            self.requests.append(body | seen | {"headers": request.headers, "query": request.query_string})
        began = time.monotonic()
        self.active += 1
        self.most_active = max(self.most_active, self.active)
        try:
            while fault == "gather" and self.most_active < self.gather and time.monotonic() < began + 20:
                await asyncio.sleep(0.01)
            await asyncio.sleep({"stall": 3600, "slow": 0.2, "hosted": 0.1, "long-wait": 0.8}.get(fault, 0))
            return self.refusal(request, body, fault) or await self.reply(request, body, model, prompt, fault)
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        finally:
            self.active -= 1

    def refusal(self, request, body, fault):
        if fault in ("400", "401", "402", "404", "429", "500"):
            said = f"No: {request.headers.get('authorization')} {body.get('messages')}"
            return error(int(fault), said, **{"retry-after": "7"} if fault == "429" else {"x-should-retry": "false"})
        if fault == "busy" and len(self.requests) == 1:
            return error(429, "Slow down.", **{"retry-after": "1"})
        if fault == "inner-error":
            return web.json_response({"error": {"code": 503, "message": "Too busy."}})
        if fault in ("strict", "thinks") and "max_tokens" in body:
            return error(400, "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.")
        if fault in ("strict", "thinks") and (names := sorted({"logprobs", "temperature"} & set(body))):
            return error(400, f"Unsupported parameter: '{names[0]}'.")
        if fault == "blip" and len(self.requests) == 1:
            return error(400, "Something went wrong with logprobs and temperature.")
        if fault in ("huge", "huge-error"):
            packed = gzip.compress(b'{"padding": "' + b"0" * 2**21 + b'"}')
            return web.Response(
                body=packed, status=200 if fault == "huge" else 500, headers={"content-encoding": "gzip"}
            )
        return web.Response(text="<html>") if fault == "garbage" else None

    async def reply(self, request, body, model, prompt, fault):
        found, written = choice(model, prompt, fault, body)
        usage = {"prompt_tokens": len(prompt), "completion_tokens": written, "total_tokens": len(prompt) + written}
        usage["total_tokens"] += min(THOUGHT, body.get("max_completion_tokens", THOUGHT)) * (fault == "thinks")
        head = {"id": "r", "created": 1, "model": f"{model}-2026", "served_by": "upstream"}
        head |= {"service_tier": tier} if (tier := body.get("service_tier", self.tier)) else {}
        if "file" in body:
            return web.json_response(
                {"text": found["message"]["content"], "logprobs": found.get("logprobs", {}).get("content")}
            )
        if not body.get("stream") and fault not in ("broken", "cut"):
            choices = [found]
            if body.get("temperature") == 0.7 and not fault:
                choices = [sampled(model, prompt, index) for index in range(1 if "one" in model else body.get("n", 1))]
                usage["completion_tokens"] *= len(choices)
            whole = {
                "choices": [legacy(one) if "prompt" in body else one for one in choices],
                "object": "chat.completion",
            }
            return web.json_response(head | whole | ({} if fault == "no-usage" else {"usage": usage}))
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)

        async def send(delta, finish_reason=None):
            own = {"text": delta.get("content", "")} if "prompt" in body else {"delta": delta}
            event = head | {"choices": [{"index": 0, **own, "finish_reason": finish_reason}]}
            await response.write(f"data: {json.dumps(event)}\n\n".encode())

        for at, token in enumerate(re.findall(r" ?\S+", found["message"]["content"] or "")):
            if at and fault in ("broken", "cut"):
                if fault == "broken":
                    request.transport.abort()
                return response
            await asyncio.sleep(3600 * (at and fault == "hang"))
            await send({"content": token})
        for call in found["message"].get("tool_calls", ()):
            await send({"tool_calls": [call | {"index": 0}]})
        await send({}, found["finish_reason"])
        if body.get("stream_options"):
            await response.write(f"data: {json.dumps(head | {'choices': [], 'usage': usage})}\n\n".encode())
        await response.write(b"data: [DONE]\n\n")
        return response

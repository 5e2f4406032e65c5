"""A provider on loopback, with OpenAI's and Anthropic's routes, a list of models, a judge and its own bill."""

import json
import re
from collections import Counter

from aiohttp import web

from tests.support.logs import litellm_call
from tests.support.upstream import Upstream, error

GPT, MINI, CLAUDE, HAIKU = "gpt-4o", "gpt-4o-mini", "claude-sonnet-4-5", "claude-3-haiku-20240307"
PRICES = {GPT: (2.5, 10), MINI: (0.15, 0.6), CLAUDE: (3, 15), HAIKU: (0.25, 1.25)}  # as listed, for a million tokens


def text_of(content):
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content or ())


def tokens_of(body, answer):
    texts = [text_of(body.get("system")), *(text_of(message.get("content")) for message in body["messages"])]
    tools = json.dumps(body["tools"]) if body.get("tools") else ""
    return (sum(map(len, texts)) + len(tools)) // 4, len(
        answer if isinstance(answer, str) else json.dumps(answer)
    ) // 4 + 1


def cost_of(body, answer):
    (read, written), (per_read, per_written) = tokens_of(body, answer), PRICES[body["model"]]
    return (read * per_read + written * per_written) / 1e6


def chat_reply(body, answer):
    """An answer is a text, or a list of calls with a name and arguments."""
    message = {"role": "assistant", "content": answer}
    if not isinstance(answer, str):
        functions = ({"name": call["name"], "arguments": json.dumps(call["arguments"])} for call in answer)
        calls = [{"id": f"call_{at}", "type": "function", "function": one} for at, one in enumerate(functions)]
        message |= {"content": None, "tool_calls": calls}
    read, written = tokens_of(body, answer)
    choice = {"index": 0, "message": message, "finish_reason": "stop" if isinstance(answer, str) else "tool_calls"}
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return {"id": "r", "object": "chat.completion", "model": body["model"], "choices": [choice], "usage": usage}


def logged(number, body, answer):
    reply = chat_reply(body, answer)
    settings = {name: value for name, value in body.items() if name not in ("model", "messages")}
    fields = {"response": reply, "model_parameters": settings, **reply["usage"]}
    return litellm_call(number, body["messages"], "", body["model"], cost_of(body, answer), **fields)


class Hosted(Upstream):
    """`answer(model, text)` answers the last message. A judge prefers the higher `quality(request, answer)`."""

    def __init__(self, answer, quality=None, models=(GPT, MINI), noticeable=0):
        super().__init__()
        self.answer, self.quality, self.models = answer, quality, models
        self.noticeable = noticeable
        self.bill, self.calls = Counter(), Counter()

    def app(self):
        async def listed(_):
            return web.json_response({"data": [{"id": name} for name in self.models]})

        app = super().app()
        app.router.add_get("/v1/models", listed)
        app.router.add_post("/v1/messages", self.handle)
        return app

    def _verdict(self, prompt):
        asked, *answers = map(json.loads, re.findall(r"^(?:Request|Answer .): (.*)$", prompt, re.MULTILINE))
        first, second = (self.quality(asked, answer) for answer in answers)
        return "tie" if abs(first - second) <= self.noticeable else "AB"[second > first]

    async def handle(self, request):
        body = await request.json()
        if (model := body["model"]) not in self.models:
            return error(404, f"There is no {model} here.")
        prompt = text_of(body["messages"][-1]["content"])
        judges = prompt.startswith("Two assistants")
        answer = self._verdict(prompt) if judges else self.answer(model, prompt)
        self.calls["judge" if judges else model] += 1
        self.bill["judge" if judges else model] += cost_of(body, answer)
        if not request.path.endswith("/messages"):
            return web.json_response(chat_reply(body, answer))
        usage = dict(zip(("input_tokens", "output_tokens"), tokens_of(body, answer), strict=True))
        reply = {"id": "m", "type": "message", "role": "assistant", "model": model, "stop_reason": "end_turn"}
        return web.json_response(reply | {"content": [{"type": "text", "text": answer}], "usage": usage})


def environment(openai, anthropic=None):
    """Which points every model at these servers."""
    address = (anthropic or openai).url.removesuffix("/v1")
    keys = dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), "unused")
    return keys | {"OPENAI_BASE_URL": openai.url, "ANTHROPIC_BASE_URL": address}


def request_for(model, system, text, **more):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": text}]
    return {"model": model, "messages": messages, "temperature": 0, **more}

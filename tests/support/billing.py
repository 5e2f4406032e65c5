"""An upstream that keeps its own bill, and a judge."""

import json
import re
import time
from collections import Counter

from aiohttp import web

from tests.support.serving import write_config
from tests.support.upstream import Upstream, answer, error

PRICES = {"small": 100, "large": 1000, "judge": 50, "another": 300, "embedder": 10}  # output costs twice as much
TIERS = {"flex": 0.5, "priority": 2}


def config_with_a_judge(path, url):
    others = "".join(
        f'[models.{name}]\nmodel = "openai:{name}"\nbase_url = "{url}"\n'
        f"prices = {{ per_million_input_tokens = {price}, per_million_output_tokens = {2 * price} }}\n"
        for name, price in PRICES.items()
        if name not in ("small", "large")
    )
    path.write_text(write_config(path, url).read_text() + others)
    return path


class Billing(Upstream):
    """Bills each call that it begins: a broken stream as far as it came, and any other in whole."""

    def __init__(self):
        super().__init__()
        self.bill = Counter()
        self.judged = Counter()
        self.latest = 0.0

    def app(self):
        async def embed(request):
            body = await request.json()
            self.charge(body, len(body["input"]), 0)
            data = [{"index": 0, "embedding": [0.5] * 50_000}]
            return web.json_response({"data": data, "usage": {"prompt_tokens": len(body["input"])}})

        app = super().app()
        app.router.add_post("/v1/embeddings", embed)
        return app

    def charge(self, body, read, written):
        self.latest = time.monotonic()
        factor = TIERS.get(body.get("service_tier"), 1)
        self.bill[body["model"]] += (read + 2 * written) * PRICES[body["model"]] * factor / 1e6

    async def handle(self, request):
        body = await request.json()
        model, prompt = body["model"], body["messages"][-1]["content"]
        if model == "judge":
            return self.verdict(body, prompt)
        fault = next(iter(re.findall(rf"{model}:(\w+)", prompt)), None)
        if fault not in ("429", "500"):
            self.charge(body, len(prompt), 1 if fault in ("broken", "cut", "hang") else 3)
        return await super().handle(request)

    def verdict(self, body, prompt):
        self.judged[prompt] += 1
        asked, *answers = map(json.loads, re.findall(r"^(?:Request|Answer .): (.*)$", prompt, re.MULTILINE))
        right = [given == answer("large", asked) for given in answers]
        self.charge(body, len(prompt) // 4, 1)
        choice = {"message": {"content": "tie" if right[0] == right[1] else "AB"[right[1]]}, "finish_reason": "stop"}
        usage = {"prompt_tokens": len(prompt) // 4, "completion_tokens": 1}
        return web.json_response({"choices": [choice], "usage": usage})


class Changeable(Billing):
    """Its large model can go down, answer otherwise, or take a new version's name."""

    def __init__(self):
        super().__init__()
        self.is_down = False
        self.rewrite = None  # of the large model's answer
        self.version = "2026"

    async def handle(self, request):
        is_large = (await request.json())["model"] == "large"
        if is_large and self.is_down:
            return error(500, "Down.")
        reply = await super().handle(request)
        if is_large and reply.status == 200 and isinstance(reply, web.Response):
            body = json.loads(reply.text) | {"model": f"large-{self.version}"}
            message = body["choices"][0]["message"]
            message["content"] = self.rewrite(message["content"]) if self.rewrite else message["content"]
            return web.json_response(body)
        return reply

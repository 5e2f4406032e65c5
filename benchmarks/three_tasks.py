"""One gateway, three tasks: how well their requests are told apart, and whether each keeps its promise."""

import datetime
import random
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from aiohttp import web

import smallfirst as sf
from benchmarks.common import arguments, hardware, markdown, parser
from benchmarks.students import MODELS
from smallfirst.task.answer_types import label_key
from tests.support.helpers import chat, read_lines, write_lines
from tests.support.serving import serving
from tests.support.upstream import Upstream

PRICES = {"gemini-1.5-flash": 0.13, "gpt-4o-mini-2024-07-18": 0.26, "claude-3-5-sonnet-20241022": 6}
# Each one's system prompt, its models with the last one last, and the rows to fit on and to send.
TASKS = {
    "banking77_deepseek": (
        "Today is {:%Y-%m-%d}. Name the customer's intent.",
        [MODELS["banking77_deepseek"]],
        2000,
        2000,
    ),
    "headlines": (
        "You read news on gold. It is {:%A, %d %B %Y}. Say where its price goes.",
        [MODELS["headlines"]],
        2000,
        2000,
    ),
    "gsm8k_models": ("Solve the problem, and give only the number.\nDate: {:%b %d, %Y %H:%M}", list(PRICES), 800, 519),
}


class Recorded(Upstream):
    def __init__(self):
        super().__init__()
        self.answers = {}  # by text and model

    async def handle(self, request):
        body = await request.json()
        message = {"role": "assistant", "content": self.answers[body["messages"][-1]["content"]][body["model"]]}
        usage = {"prompt_tokens": 50, "completion_tokens": 3}
        return web.json_response({"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage})


def main():
    given = arguments(parser(__doc__))
    draw = random.Random(0)
    traffic, served = [], []
    with Recorded() as server, tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for task, (system, models, fitted, sent) in TASKS.items():
            lines = draw.sample(read_lines(given.data / "recorded" / f"{task}.jsonl"), fitted + sent)
            names = [*models[:-1], "large"]
            requests = []
            for row, line in enumerate(lines):
                texts = (line["outputs"][model]["text"] or "none" for model in models)
                server.answers[line["prompt"]] = dict(zip(names, texts, strict=True))
                when = datetime.datetime(2026, 1, 1) + datetime.timedelta(hours=row * 2.1)
                requests.append([{"role": "system", "content": system.format(when)}, *chat(line["prompt"])])
            config = folder / f"{task}.toml"
            config.write_text(
                "".join(
                    f'[models."{name}"]\nmodel = "openai:{name}"\nbase_url = "{server.url}"\nlogprobs = false\n'
                    f"prices.per_million_input_tokens = {PRICES.get(model, 6)}\n"
                    for name, model in zip(names, models, strict=True)
                )
            )
            rows = write_lines(folder / "rows.jsonl", [{"messages": messages} for messages in requests[:fitted]])
            sf.fit(sf.record(rows, names, folder / task, config=config, metric="exact"), models=names).save(
                folder / f"{task}.cascade"
            )
            served.append(folder / f"{task}.cascade")
            traffic += [(task, messages) for messages in requests[fitted:]]
        draw.shuffle(traffic)
        with serving(*served) as gateway, ThreadPoolExecutor(8) as pool:
            create = gateway.client().chat.completions.with_raw_response.create
            replies = list(pool.map(lambda one: create(model="large", messages=one[1]), traffic))
            status = gateway.get("/status")["tasks"]
    sorted_right, agreeing = Counter(), Counter()
    for (task, messages), reply in zip(traffic, replies, strict=True):
        sorted_right[task] += reply.headers["x-smallfirst-task"] == task
        truth = server.answers[messages[-1]["content"]]["large"]
        agreeing[task] += label_key(reply.parse().choices[0].message.content) == label_key(truth)
    table = [
        [
            task,
            f"{sent:,}",
            f"{sorted_right[task]:,}",
            f"{agreeing[task] / sent:.3f}",
            f"{status[task]['saving']['share']:.0%}",
        ]
        for task, (*_, sent) in TASKS.items()
    ]
    print(hardware(), markdown(["", "requests", "sorted right", "agreement", "saved"], table), sep="\n\n")


if __name__ == "__main__":
    main()
